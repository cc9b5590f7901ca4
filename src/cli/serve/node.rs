//! The flags of `hangup serve` that concern the node rather than the traffic.

use std::time::Duration;

use crate::audit::{AuditConfig, Check};
use crate::cli::node::{ALL_CHECKS, DEFAULT_MIN_AGE, Places, checks};
use crate::cli::values::OnOff;
use crate::model::duration;

#[derive(clap::Args)]
pub struct ServeNodeArgs {
    /// Once a minute, destroy the kubelet's blocked sockets that have had no client and no reader for
    /// --blind-stall-timeout. Needs NET_ADMIN
    #[arg(long, env = "HANGUP_BACKSTOP", default_value = "on")]
    pub backstop: OnOff,
    /// Audit the node this often, read-only, and export hangup_node_* gauges (0 = off)
    #[arg(long, env = "HANGUP_NODE_AUDIT_INTERVAL", value_name = "DURATION", default_value = "0", value_parser = duration::parse)]
    pub node_audit_interval: Duration,
    /// The audit ignores what has shown a sign of life more recently than this
    #[arg(long, env = "HANGUP_NODE_AUDIT_MIN_AGE", value_name = "DURATION", default_value = DEFAULT_MIN_AGE, value_parser = duration::parse)]
    node_audit_min_age: Duration,
    /// The audit's checks
    #[arg(long, env = "HANGUP_NODE_AUDIT_CHECKS", value_name = "LIST", value_delimiter = ',', default_value = ALL_CHECKS, value_parser = checks())]
    node_audit_checks: Vec<Check>,
    #[command(flatten)]
    places: Places,
}

impl ServeNodeArgs {
    pub fn config(&self) -> AuditConfig {
        self.places.config(self.node_audit_checks.clone(), self.node_audit_min_age)
    }
}
