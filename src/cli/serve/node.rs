//! The parts of `hangup serve` that look after the node rather than the traffic.

use std::thread;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::mpsc;

use super::flags::{Switch, unless_zero};
use crate::cli::node::{ALL_CHECKS, DEFAULT_MIN_AGE, Places, checks};
use crate::model::{Unguarded, duration};
use crate::node::backstop::Backstop;
use crate::node::{self, Check};
use crate::session::Policy;

/// How long a backstop that only counts waits, when --blind-stall-timeout is off.
const COUNTING_GRACE: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
#[group(id = "node")]
pub struct Args {
    /// Destroy the kubelet's socket for an ended session once the runtime has read nothing from it for
    /// --blind-stall-timeout. Needs NET_ADMIN
    #[arg(long, env = "HANGUP_BACKSTOP", default_value = "on")]
    backstop: Switch,
    /// Audit the node this often, read-only, and export hangup_node_* gauges (0 = off)
    #[arg(long, env = "HANGUP_NODE_AUDIT_INTERVAL", value_name = "DURATION", default_value = "0", value_parser = duration::parse)]
    node_audit_interval: Duration,
    /// The audit ignores what has shown a sign of life more recently than this
    #[arg(long, env = "HANGUP_NODE_AUDIT_MIN_AGE", value_name = "DURATION", default_value = DEFAULT_MIN_AGE, value_parser = duration::parse)]
    node_audit_min_age: Duration,
    /// The audit's checks
    #[arg(long, env = "HANGUP_NODE_AUDIT_CHECKS", value_name = "LIST", value_delimiter = ',', default_value = ALL_CHECKS, value_parser = checks())]
    node_audit_checks: Vec<Check>,
    #[command(flatten)]
    places: Places,
}

/// Both jobs block, so each gets a thread, which ends with the process.
pub fn start(args: &Args, policy: &Policy, ended: mpsc::Receiver<Unguarded>) -> anyhow::Result<()> {
    let destroys = args.backstop == Switch::On && !policy.observe && policy.blind_stall.is_some();
    let backstop = Backstop::new(policy.blind_stall.unwrap_or(COUNTING_GRACE), destroys);
    spawn("backstop", move || backstop.run(ended))?;
    if let Some(interval) = unless_zero(args.node_audit_interval) {
        let config = args.places.config(args.node_audit_checks.clone(), args.node_audit_min_age);
        spawn("node-audit", move || node::periodic::run(&config, interval))?;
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
