//! The parts of `hangup serve` that look after the node rather than the traffic.

use tokio::sync::mpsc;

use crate::model::Unguarded;
use crate::session::Policy;

#[derive(clap::Args)]
#[group(id = "node")]
pub struct Args {}

/// Runs on the control runtime, which moves no bytes.
pub fn start(_: &Args, _: &Policy, _: mpsc::Receiver<Unguarded>) -> anyhow::Result<()> {
    Ok(())
}
