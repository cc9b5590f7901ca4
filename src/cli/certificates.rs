//! The flags that say where the certificates are.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;

use crate::setup::Sources;

#[derive(clap::Args)]
pub struct StateDir {
    /// Where `hangup setup` keeps the node's CA and what it found
    #[arg(long, env = "HANGUP_STATE_DIR", value_name = "DIR", default_value = "/var/lib/hangup")]
    pub state_dir: PathBuf,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Certificates (none is needed with --auto-trust, or after `hangup setup`)")]
pub struct Certificates {
    /// The kubelet's own serving certificate, with its chain
    #[arg(long, env = "HANGUP_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its key [default: the --tls-cert file]
    #[arg(long, env = "HANGUP_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The CAs of callers' certificates: the ones that the kubelet trusts
    #[arg(long, env = "HANGUP_CLIENT_CA", value_name = "FILE")]
    client_ca: Option<PathBuf>,
    /// A CA that only this node's kubelet trusts
    #[arg(long, env = "HANGUP_NODE_CA_CERT", value_name = "FILE")]
    node_ca_cert: Option<PathBuf>,
    /// Its key [default: the --node-ca-cert file]
    #[arg(long, env = "HANGUP_NODE_CA_KEY", value_name = "FILE")]
    node_ca_key: Option<PathBuf>,
    #[command(flatten)]
    state_dir: StateDir,
}

impl Certificates {
    pub fn sources(&self) -> Sources {
        Sources {
            tls_cert: self.tls_cert.clone(),
            tls_key: self.tls_key.clone(),
            client_ca: self.client_ca.clone(),
            node_ca_cert: self.node_ca_cert.clone(),
            node_ca_key: self.node_ca_key.clone(),
            state_dir: self.state_dir.state_dir.clone(),
        }
    }
}

#[derive(clap::Args)]
pub struct AutoTrust {
    /// On a kubeadm, EKS, GKE or AKS worker, keep a CA of this process in the kubelet's client CA file. It needs
    /// no `hangup setup` and no restart, and leaves any other node stock
    #[arg(long, env = "HANGUP_AUTO_TRUST", value_parser = BoolishValueParser::new())]
    auto_trust: bool,
    /// --auto-trust on another worker: its kubelet's client CA file. You vouch that no apiserver takes this file
    /// as its client CA
    #[arg(long, env = "HANGUP_AUTO_TRUST_FILE", value_name = "FILE")]
    pub auto_trust_file: Option<PathBuf>,
}

impl AutoTrust {
    pub fn is_on(&self) -> bool {
        self.auto_trust || self.auto_trust_file.is_some()
    }
}
