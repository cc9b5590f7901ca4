//! Runs as people read them: a table, a plot and a page.
//!
//! A saved run may come from anyone, so all its text is escaped on the way out.

mod html;
mod plot;
mod table;

pub use html::page;
pub use plot::fds as fd_plot;
pub use table::table;

use super::record::{Gauge, Latency};

fn gauge_cell(gauge: Option<Gauge>) -> String {
    gauge.map_or("-".into(), |gauge| format!("{} → {}", gauge.before, gauge.after))
}

fn latency_cell(latency: Option<&Latency>) -> String {
    latency.map_or("-".into(), |latency| format!("{} / {}", millis(latency.p50_ms), millis(latency.p99_ms)))
}

/// About three significant digits.
fn millis(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}

/// For the text and the quoted attributes of HTML and SVG.
fn markup(text: &str) -> String {
    let text = crate::model::text::escaped(text);
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
