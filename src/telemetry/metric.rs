//! How a metric is declared.

use metrics::{Counter, Gauge, Histogram, Label};

#[derive(Clone, Copy)]
pub enum Shape {
    Counter,
    Gauge,
    Histogram(&'static [f64]),
}

/// A label's name and every value that it can take. Where none is listed, series appear as they are set.
pub type LabelSet = (&'static str, &'static [&'static str]);

/// A metric of any number of labels.
pub struct MetricFamily {
    pub name: &'static str,
    pub help: &'static str,
    pub labels: &'static [LabelSet],
    pub shape: Shape,
}

/// A metric with `N` labels. Its values are `'static`, which keeps peers' text out of them.
pub struct Metric<const N: usize>(pub MetricFamily);

impl<const N: usize> Metric<N> {
    pub const fn new(
        shape: Shape,
        name: &'static str,
        labels: &'static [LabelSet; N],
        help: &'static str,
    ) -> Self {
        Self(MetricFamily { name, help, labels, shape })
    }

    pub fn counter(&self, values: [&'static str; N]) -> Counter {
        metrics::counter!(self.0.name, self.0.labelled(&values))
    }

    pub fn gauge(&self, values: [&'static str; N]) -> Gauge {
        metrics::gauge!(self.0.name, self.0.labelled(&values))
    }

    pub fn histogram(&self, values: [&'static str; N]) -> Histogram {
        metrics::histogram!(self.0.name, self.0.labelled(&values))
    }
}

impl MetricFamily {
    /// Gives the exporter the help text, and starts no series.
    pub fn describe(&self) {
        match self.shape {
            Shape::Counter => metrics::describe_counter!(self.name, self.help),
            Shape::Gauge => metrics::describe_gauge!(self.name, self.help),
            Shape::Histogram(_) => metrics::describe_histogram!(self.name, self.help),
        }
    }

    /// Describes the metric and starts every series at zero, so that the first event shows in a rate.
    pub fn register(&self) {
        self.describe();
        let mut series = vec![Vec::new()];
        for (_, values) in self.labels {
            series = series
                .iter()
                .flat_map(|row| values.iter().map(|value| [&row[..], &[*value]].concat()))
                .collect();
        }
        for labels in series.iter().map(|values| self.labelled(values)) {
            match self.shape {
                Shape::Counter => drop(metrics::counter!(self.name, labels)),
                Shape::Gauge => drop(metrics::gauge!(self.name, labels)),
                Shape::Histogram(_) => drop(metrics::histogram!(self.name, labels)),
            }
        }
    }

    fn labelled(&self, values: &[&'static str]) -> Vec<Label> {
        self.labels
            .iter()
            .zip(values)
            .map(|((name, _), value)| Label::from_static_parts(name, value))
            .collect()
    }
}
