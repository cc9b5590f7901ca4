//! The flags that `node` and `serve` share: where things are on this node.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::audit::{AuditConfig, Check};
use crate::host::cri::RuntimeConfig;
use crate::host::kubelet;
use crate::model::duration;
use crate::model::flag_values::unless_zero;

pub const DEFAULT_MIN_AGE: &str = "10m";
pub const ALL_CHECKS: &str = "sockets,network,pods";

#[derive(clap::Args)]
pub struct Places {
    /// The runtime's CRI socket [default: the running kubelet's]
    #[arg(long, env = "HANGUP_RUNTIME_ENDPOINT", value_name = "SOCKET", value_parser = endpoint)]
    runtime_endpoint: Option<PathBuf>,
    /// How long the runtime may take to answer before the audit is unknown
    #[arg(long, env = "HANGUP_RUNTIME_TIMEOUT", value_name = "DURATION", default_value = "10s", value_parser = timeout)]
    runtime_timeout: Duration,
    /// The directory with CNI's networks/ and results/
    #[arg(long, env = "HANGUP_CNI_DIR", value_name = "DIR", default_value = "/var/lib/cni")]
    cni_dir: PathBuf,
    /// The kubelet's --root-dir
    #[arg(long, env = "HANGUP_KUBELET_DIR", value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// The port on which the kubelet listens
    #[arg(long, env = "HANGUP_KUBELET_PORT", value_name = "PORT", default_value_t = kubelet::DEFAULT_PORT)]
    kubelet_port: u16,
    /// With which to list this node's pods [default: the kubelet's own, or our service account]
    #[arg(long, env = "HANGUP_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// This node's name in the cluster [default: the kubelet's --hostname-override, or the host name]
    #[arg(long, env = "HANGUP_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
}

impl Places {
    pub fn config(&self, checks: Vec<Check>, min_age: Duration) -> AuditConfig {
        AuditConfig {
            checks,
            min_age,
            stall_timeout: None,
            cni_bin_dirs: Vec::new(),
            runtime: RuntimeConfig {
                endpoint: self.runtime_endpoint.clone(),
                timeout: self.runtime_timeout,
                kubelet_port: self.kubelet_port,
            },
            cni_dir: self.cni_dir.clone(),
            kubelet_dir: self.kubelet_dir.clone(),
            kubeconfig: self.kubeconfig.clone(),
            node_name: self.node_name.clone().filter(|name| !name.is_empty()),
        }
    }
}

pub fn checks() -> impl TypedValueParser<Value = Check> {
    PossibleValuesParser::new(Check::ALL.iter().map(|check| check.label()))
        .try_map(|name| Check::ALL.iter().copied().find(|check| check.label() == name).ok_or("no such check"))
}

/// A path, or the URL that the kubelet and crictl take.
fn endpoint(text: &str) -> Result<PathBuf, &'static str> {
    match text.strip_prefix("unix://").unwrap_or(text) {
        path if path.is_empty() || path.contains("://") => Err("write the path of a Unix socket"),
        path => Ok(path.into()),
    }
}

fn timeout(text: &str) -> Result<Duration, String> {
    unless_zero(duration::parse(text)?).ok_or_else(|| "it cannot be zero".into())
}
