//! How a metric is declared.

use metrics::{Counter, Gauge, Histogram, Label};

#[derive(Clone, Copy)]
enum Shape {
    Counter,
    Gauge,
    Histogram(&'static [f64]),
}

/// A label's name and every value that it can take. Where none is listed, series appear as they are set.
type Labels<const N: usize> = [(&'static str, &'static [&'static str]); N];

/// A metric with `N` labels. Its values are `'static`, which keeps peers' text out of them.
pub struct Metric<const N: usize> {
    pub name: &'static str,
    pub help: &'static str,
    labels: Labels<N>,
    shape: Shape,
}

impl<const N: usize> Metric<N> {
    pub const fn new_counter(name: &'static str, labels: Labels<N>, help: &'static str) -> Self {
        Self { name, help, labels, shape: Shape::Counter }
    }

    pub const fn new_gauge(name: &'static str, labels: Labels<N>, help: &'static str) -> Self {
        Self { name, help, labels, shape: Shape::Gauge }
    }

    pub const fn new_histogram(
        name: &'static str,
        labels: Labels<N>,
        buckets: &'static [f64],
        help: &'static str,
    ) -> Self {
        Self { name, help, labels, shape: Shape::Histogram(buckets) }
    }

    pub fn counter(&self, values: [&'static str; N]) -> Counter {
        metrics::counter!(self.name, self.labelled(&values))
    }

    pub fn gauge(&self, values: [&'static str; N]) -> Gauge {
        metrics::gauge!(self.name, self.labelled(&values))
    }

    pub fn histogram(&self, values: [&'static str; N]) -> Histogram {
        metrics::histogram!(self.name, self.labelled(&values))
    }

    fn labelled(&self, values: &[&'static str]) -> Vec<Label> {
        self.labels
            .iter()
            .zip(values)
            .map(|((name, _), value)| Label::from_static_parts(name, value))
            .collect()
    }
}

/// A [`Metric`] of any number of labels.
pub trait MetricFamily: Sync {
    /// Gives the exporter the help text, and starts no series.
    fn describe(&self);

    /// Describes the metric and starts every series at zero, so that the first event shows in a rate.
    fn register(&self);

    fn buckets(&self) -> Option<(&'static str, &'static [f64])>;

    #[cfg(test)]
    fn description(&self) -> Description<'_>;
}

/// What the manual says of a metric.
#[cfg(test)]
pub struct Description<'a> {
    pub name: &'a str,
    pub kind: &'a str,
    pub labels: &'a [(&'a str, &'a [&'a str])],
    pub help: &'a str,
}

impl<const N: usize> MetricFamily for Metric<N> {
    fn describe(&self) {
        match self.shape {
            Shape::Counter => metrics::describe_counter!(self.name, self.help),
            Shape::Gauge => metrics::describe_gauge!(self.name, self.help),
            Shape::Histogram(_) => metrics::describe_histogram!(self.name, self.help),
        }
    }

    fn register(&self) {
        self.describe();
        let mut series = vec![[""; N]];
        for (index, (_, values)) in self.labels.iter().enumerate() {
            let with = |mut row: [&'static str; N], value| {
                row[index] = value;
                row
            };
            series = series.iter().flat_map(|row| values.iter().map(|value| with(*row, value))).collect();
        }
        for values in series {
            match self.shape {
                Shape::Counter => drop(self.counter(values)),
                Shape::Gauge => drop(self.gauge(values)),
                Shape::Histogram(_) => drop(self.histogram(values)),
            }
        }
    }

    fn buckets(&self) -> Option<(&'static str, &'static [f64])> {
        match self.shape {
            Shape::Histogram(buckets) => Some((self.name, buckets)),
            Shape::Counter | Shape::Gauge => None,
        }
    }

    #[cfg(test)]
    fn description(&self) -> Description<'_> {
        let kind = match self.shape {
            Shape::Counter => "counter",
            Shape::Gauge => "gauge",
            Shape::Histogram(_) => "histogram",
        };
        Description { name: self.name, kind, labels: &self.labels, help: self.help }
    }
}
