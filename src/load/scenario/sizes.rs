//! The numbers that the user has set. Each scenario fills in the rest.

use std::time::Duration;

use crate::load::size;
use crate::model::duration;

const MAX_DURATION: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Default, clap::Args)]
#[command(next_help_heading = "Sizes (each scenario has its own defaults; --dry-run shows them)")]
pub struct Sizes {
    /// How many sessions, except in churn and soak
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    pub sessions: Option<u64>,
    /// Sessions a second in churn and soak, keys a second in echo
    #[arg(long, value_name = "N", value_parser = rate)]
    pub rate: Option<f64>,
    /// How long churn, soak, hold and frozen-client last
    #[arg(long, value_name = "D", value_parser = span)]
    pub duration: Option<Duration>,
    /// How much each session moves, such as 20MB or 1GiB
    #[arg(long, value_name = "BYTES", value_parser = size::parse)]
    pub size: Option<u64>,
    /// How much slow-download reads in a second; slower-download reads a fifth of that
    #[arg(long, value_name = "BYTES", value_parser = size::parse)]
    pub read_rate: Option<u64>,
    /// How many keys each session of echo types
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=10_000_000))]
    pub keystrokes: Option<u64>,
    /// How long the kubelet may keep a finished session before that is a leak [default: 15s to 1m; with --pod, 1m to 7m]
    #[arg(long, value_name = "D", value_parser = span)]
    pub settle: Option<Duration>,
    /// The timeout that idle-pings expects [default: hangup's or the kubelet's, if at most 30s, or 5m with --pod]
    #[arg(long, value_name = "D", value_parser = span)]
    pub idle_timeout: Option<Duration>,
    /// A port on which the pod accepts connections and never reads, for blocked-forward. The run's own pod opens one
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub deaf_port: Option<u16>,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate| (0.01..=10_000.0).contains(rate))
        .ok_or("write a number from 0.01 to 10000")
}

pub fn span(text: &str) -> Result<Duration, String> {
    let span = duration::parse(text)?;
    if !(Duration::from_millis(1)..=MAX_DURATION).contains(&span) {
        return Err("it must lie between 1ms and 24h".into());
    }
    Ok(span)
}
