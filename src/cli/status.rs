//! `hangup status`.

use std::process::ExitCode;

use anyhow::Context;

use super::sessions::Lister;
use super::{Output, exit_code, print, table};
use crate::admin::{client, protocol};
use crate::fleet::summary::Summary;

pub const COLUMNS: [&str; 6] = ["PROTECTED", "VERSION", "GUARD", "MODE", "SESSIONS", "WHY-NOT"];

#[derive(clap::Args)]
#[group(id = "status")]
pub struct Args {
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    #[command(flatten)]
    lister: Lister,
}

/// Exits 0 if every process answers, whatever it says.
pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let processes = client::processes(&args.lister.admin_socket.path()?)?;
    let sessions = args.lister.list()?;
    let summary = Summary::new(&processes.found, sessions.found.len()).context("no process answered")?;
    print(&match args.output {
        Output::Table => table::render(COLUMNS, [row(&summary)]),
        Output::Json => protocol::encode(summary)?,
    })?;
    // A process that hangs fails both questions, and is named once.
    Ok(exit_code(if processes.failures.is_empty() { &sessions.failures } else { &processes.failures }))
}

pub fn row(summary: &Summary) -> [String; COLUMNS.len()] {
    [
        if summary.protected { "yes" } else { "no" }.into(),
        summary.release.clone(),
        summary.guard.clone(),
        if summary.observes { "observe" } else { "enforce" }.into(),
        summary.sessions.to_string(),
        summary.why_not.clone().unwrap_or_default(),
    ]
}
