//! Renders every metric for Prometheus.

use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

use super::{MetricFamily, Shape, catalog};

#[derive(Clone)]
pub struct Exporter(PrometheusHandle);

impl Exporter {
    /// Call this once in a process. Without an exporter, metrics cost nothing and go nowhere.
    pub fn install() -> Result<Self, BuildError> {
        let mut builder = PrometheusBuilder::new();
        for family in catalog::ALWAYS {
            if let Shape::Histogram(buckets) = family.shape {
                builder = builder.set_buckets_for_metric(Matcher::Full(family.name.into()), buckets)?;
            }
        }
        let handle = builder.install_recorder()?;
        catalog::ALWAYS.iter().for_each(|family| family.register());
        catalog::BUILD_INFO.gauge([env!("CARGO_PKG_VERSION")]).set(1);
        Ok(Self(handle))
    }

    /// Folds histogram samples into their buckets. Unscraped, they would pile up.
    pub fn upkeep(&self) {
        self.0.run_upkeep();
    }

    pub fn render(&self) -> String {
        let process = metrics_process::collector::collect();
        for (metric, value) in [
            (&catalog::OPEN_FDS, process.open_fds),
            (&catalog::MAX_FDS, process.max_fds),
            (&catalog::RESIDENT_MEMORY, process.resident_memory_bytes),
            (&catalog::START_TIME, process.start_time_seconds),
        ] {
            if let Some(value) = value {
                metric.gauge([]).set(value as f64);
            }
        }
        let mut text = self.0.render();
        if let Some(seconds) = process.cpu_seconds_total {
            let MetricFamily { name, help, .. } = &catalog::CPU_SECONDS.0;
            text += &format!("# HELP {name} {help}\n# TYPE {name} counter\n{name} {seconds}\n");
        }
        text
    }
}
