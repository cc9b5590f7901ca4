//! Says what is wrong with a node, and how to put it right. It changes nothing.

mod finding;
mod traffic;
mod trust;

use std::net::SocketAddr;
use std::path::PathBuf;

pub use finding::{Finding, Verdict};

use crate::setup::kubelet::Kubelet;
use crate::setup::{DEFAULT_UPSTREAM, Sources};

/// What the operator has named. The rest is looked for on the node.
pub struct Config {
    pub upstream: Option<SocketAddr>,
    pub kubelet_config: Option<PathBuf>,
    pub admin_socket: Option<PathBuf>,
    pub certificates: Sources,
}

pub fn examine(config: &Config) -> anyhow::Result<Vec<Finding>> {
    let (kubelet, located) = (Kubelet::find(config.kubelet_config.as_deref()), config.certificates.locate());
    let upstream = match &located {
        Ok(located) => located.upstream(config.upstream),
        Err(_) => config
            .upstream
            .or(kubelet.as_ref().ok().map(|kubelet| kubelet.upstream))
            .unwrap_or(DEFAULT_UPSTREAM),
    };
    let mut findings = trust::check(&located, &kubelet, upstream)?;
    let minor = kubelet.ok().and_then(|kubelet| kubelet.minor_version());
    findings.extend(traffic::check(config.admin_socket.as_deref(), upstream, minor));
    Ok(findings)
}
