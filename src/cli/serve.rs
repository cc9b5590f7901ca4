//! `hangup serve`. The flags that concern the traffic are in `daemon::Config`.

use std::process::ExitCode;
use std::time::Duration;

use crate::audit::Check;
use crate::cli::node::{ALL_CHECKS, DEFAULT_MIN_AGE, Places, checks};
use crate::daemon::{self, NodeJobs};
use crate::model::duration;
use crate::model::flag_values::{OnOff, Timeout};

#[derive(clap::Args)]
#[group(id = "serve")]
pub struct ServeArgs {
    #[command(flatten)]
    config: daemon::Config,
    #[command(flatten, next_help_heading = "Node")]
    node: ServeNodeArgs,
}

#[derive(clap::Args)]
struct ServeNodeArgs {
    /// Once a minute, destroy the kubelet's blocked sockets that have had no client and no reader for
    /// --blind-stall-timeout. Needs NET_ADMIN
    #[arg(long, env = "HANGUP_BACKSTOP", default_value = "on")]
    backstop: OnOff,
    /// Audit the node this often, read-only, and export hangup_node_* gauges (0 = off)
    #[arg(long, env = "HANGUP_NODE_AUDIT_INTERVAL", value_name = "DURATION", default_value = "0")]
    node_audit_interval: Timeout,
    /// The audit ignores what has shown a sign of life more recently than this
    #[arg(long, env = "HANGUP_NODE_AUDIT_MIN_AGE", value_name = "DURATION", default_value = DEFAULT_MIN_AGE, value_parser = duration::parse)]
    node_audit_min_age: Duration,
    /// The audit's checks
    #[arg(long, env = "HANGUP_NODE_AUDIT_CHECKS", value_name = "LIST", value_delimiter = ',', default_value = ALL_CHECKS, value_parser = checks())]
    node_audit_checks: Vec<Check>,
    #[command(flatten)]
    places: Places,
}

pub fn run(ServeArgs { config, node }: &ServeArgs) -> anyhow::Result<ExitCode> {
    let jobs = NodeJobs {
        backstop: node.backstop == OnOff::On,
        audit: node.places.config(node.node_audit_checks.clone(), node.node_audit_min_age),
        audit_interval: node.node_audit_interval.0,
    };
    daemon::run(config, &jobs).map(|()| ExitCode::SUCCESS)
}
