//! Metrics, logs and the audit line.

mod abnormal;
pub mod audit;
pub mod catalog;
mod exporter;
pub mod log;
mod metric;
mod spool;

pub use audit::Audit;
pub use exporter::Exporter;
pub use metric::{LabelSet, Metric, MetricFamily, Shape};
pub use spool::Spool;
