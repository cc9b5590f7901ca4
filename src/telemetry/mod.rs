//! Metrics, logs and the audit line.

pub mod audit;
pub mod catalog;
pub mod log;
mod metric;
mod spool;

pub use audit::Audit;
pub use metric::{Exporter, Family, Metric};
pub use spool::Spool;
