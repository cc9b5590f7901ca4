//! `hangup status`.

use std::process::ExitCode;

use anyhow::Context;

use super::sessions::Lister;
use super::{OutputFormat, exit_code, print, table};
use crate::admin::{client, protocol};
use crate::fleet::summary::NodeSummary;

pub const COLUMNS: [&str; 6] = ["PROTECTED", "VERSION", "GUARD", "MODE", "SESSIONS", "WHY-NOT"];

#[derive(clap::Args)]
#[group(id = "status")]
pub struct StatusArgs {
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    #[command(flatten)]
    lister: Lister,
}

/// Exits 0 if every process answers, whatever it says.
pub fn run(args: &StatusArgs) -> anyhow::Result<ExitCode> {
    let processes = client::processes(&args.lister.admin_socket.path()?)?;
    let sessions = args.lister.list()?;
    let summary = NodeSummary::new(&processes.found, sessions.found.len()).context("no process answered")?;
    print(&match args.output {
        OutputFormat::Table => table::render(COLUMNS, [row(&summary)]),
        OutputFormat::Json => protocol::encode(summary)?,
    })?;
    // A process that hangs fails both questions, and is named once.
    Ok(exit_code(if processes.failures.is_empty() { &sessions.failures } else { &processes.failures }))
}

pub fn row(summary: &NodeSummary) -> [String; COLUMNS.len()] {
    [
        if summary.protected { "yes" } else { "no" }.into(),
        summary.release.clone(),
        summary.guard.clone(),
        if summary.observes { "observe" } else { "enforce" }.into(),
        summary.sessions.to_string(),
        summary.why_not.clone().unwrap_or_default(),
    ]
}
