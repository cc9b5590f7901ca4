//! A run for the terminal.

use comfy_table::{Table, presets};

use super::{gauge_cell, latency_cell};
use crate::load::record::Run;
use crate::model::text::escaped;

pub fn table(run: &Run) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["SCENARIO", "VERDICT", "FDS", "GOROUTINES", "P50/P99 MS", "DETAIL"]);
    for outcome in &run.scenarios {
        table.add_row([
            escaped(&outcome.name),
            outcome.verdict.label().into(),
            gauge_cell(outcome.fds),
            gauge_cell(outcome.goroutines),
            latency_cell(outcome.latency.as_ref()),
            escaped(&outcome.detail),
        ]);
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    let warning = run.cleanup_error.as_deref().map(|error| format!("Cleanup failed: {}\n", escaped(error)));
    format!("{}\n{}", table.trim_fmt(), warning.unwrap_or_default())
}
