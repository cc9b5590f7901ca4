//! A bar on a terminal, and plain lines anywhere else. All of it goes to stderr.

use std::io::Write;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

#[derive(Clone)]
pub struct LoadProgress(Option<ProgressBar>);

impl LoadProgress {
    pub const SILENT: Self = Self(None);

    pub fn on_stderr() -> Self {
        let style = ProgressStyle::with_template(
            "{prefix:>15.bold} [{bar:28}] {percent:>3}% {elapsed:>3} {wide_msg}",
        );
        let bar = ProgressBar::new(1);
        bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> "));
        Self(Some(bar))
    }

    /// Starts a phase of `steps` steps.
    pub fn begin(&self, name: String, steps: u64) {
        if let Some(bar) = &self.0 {
            bar.reset();
            bar.set_length(steps);
            bar.set_prefix(name);
            bar.set_message("");
            bar.enable_steady_tick(Duration::from_millis(250));
        }
    }

    pub fn advance(&self, steps: u64) {
        self.0.iter().for_each(|bar| bar.inc(steps));
    }

    pub fn status(&self, text: String) {
        if let Some(bar) = &self.0 {
            bar.set_message(text);
        }
    }

    /// Prints a line above the bar, where it stays.
    pub fn note(&self, line: &str) {
        if let Some(bar) = &self.0 {
            // A closed stderr must not stop the cleanup.
            let _ = bar.suspend(|| writeln!(std::io::stderr(), "{line}"));
        }
    }

    pub fn clear(&self) {
        self.0.iter().for_each(ProgressBar::finish_and_clear);
    }
}
