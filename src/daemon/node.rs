//! The daemon's jobs that look after the node rather than the traffic.

use std::net::SocketAddr;
use std::thread;

use anyhow::Context;
use tokio::sync::watch;

use super::config::{Config, NodeAudit};
use crate::admin::client;
use crate::audit::backstop::Backstop;
use crate::audit::periodic;

/// Each job blocks, so each gets a thread. Returns why the backstop cannot work, as of its last sweep.
pub fn start(config: &Config, kubelet: SocketAddr) -> anyhow::Result<watch::Receiver<Option<String>>> {
    let (sender, obstacle) = watch::channel(None);
    if let Some(timeout) = config.policy.blind_stall.filter(|_| config.backstop) {
        let backstop = Backstop::new(kubelet, timeout, config.policy.observe);
        spawn("backstop", move || backstop.run(|why| drop(sender.send_replace(why))))?;
    }
    let socket = config.admin_socket.clone();
    if let Some(NodeAudit { interval, config }) = config.node_audit.clone() {
        spawn("node-audit", move || {
            periodic::run(&config, interval, &|| client::streams(socket.as_deref()))
        })?;
    }
    Ok(obstacle)
}

fn spawn(name: &str, job: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
    thread::Builder::new()
        .name(name.into())
        .spawn(job)
        .map(drop)
        .with_context(|| format!("cannot start the {name} thread"))
}
