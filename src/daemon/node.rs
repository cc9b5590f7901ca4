//! The daemon's jobs that look after the node rather than the traffic.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::watch;

use super::config::Config;
use super::spawn_thread;
use crate::admin::client;
use crate::audit::backstop::Backstop;
use crate::audit::{AuditConfig, periodic};

pub struct NodeJobs {
    /// Whether the kubelet's stranded sockets are swept.
    pub backstop: bool,
    pub audit: AuditConfig,
    pub audit_interval: Option<Duration>,
}

/// Each job blocks, so each gets a thread. Returns why the backstop cannot work, as of its last sweep.
pub fn start(
    config: &Config,
    jobs: &NodeJobs,
    kubelet: SocketAddr,
) -> anyhow::Result<watch::Receiver<Option<String>>> {
    let (sender, obstacle) = watch::channel(None);
    if let Some(timeout) = config.settings().blind_stall.filter(|_| jobs.backstop) {
        let backstop = Backstop::new(kubelet, timeout, config.observe);
        spawn_thread("backstop", move || backstop.run(|why| drop(sender.send_replace(why))))?;
    }
    if let Some(interval) = jobs.audit_interval {
        let (node, socket) = (jobs.audit.clone(), config.admin_socket.clone());
        spawn_thread("node-audit", move || periodic::run(&node, interval, &|| client::streams(&socket)))?;
    }
    Ok(obstacle)
}
