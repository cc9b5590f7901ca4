//! The daemon's jobs that look after the node rather than the traffic.

use std::thread;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::mpsc;

use super::config::{Config, NodeAudit};
use crate::model::Unguarded;
use crate::node::backstop::Backstop;
use crate::node::periodic;

/// How long a backstop that only counts waits, when --blind-stall-timeout is off.
const COUNTING_GRACE: Duration = Duration::from_secs(300);

/// Both jobs block, so each gets a thread, which ends with the process.
pub fn start(config: &Config, ended: mpsc::Receiver<Unguarded>) -> anyhow::Result<()> {
    let policy = &config.policy;
    let destroys = config.backstop && !policy.observe && policy.blind_stall.is_some();
    let backstop = Backstop::new(policy.blind_stall.unwrap_or(COUNTING_GRACE), destroys);
    spawn("backstop", move || backstop.run(ended))?;
    if let Some(NodeAudit { interval, config }) = config.node_audit.clone() {
        spawn("node-audit", move || periodic::run(&config, interval))?;
    }
    Ok(())
}

fn spawn(name: &str, job: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
    thread::Builder::new()
        .name(name.into())
        .spawn(job)
        .map(drop)
        .with_context(|| format!("cannot start the {name} thread"))
}
