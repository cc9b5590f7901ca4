//! Finds the certificate files: those that the operator names, and for the rest what `hangup setup` recorded.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::Context;

use super::{Folder, SetupRecord, StateDir};
use crate::host::kubelet::DEFAULT_PORT;
use crate::host::kubelet::settings::ROTATING_CERTIFICATE;
use crate::identity::Files;
use crate::usage::Usage;

pub const DEFAULT_UPSTREAM: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), DEFAULT_PORT);

/// The files that the operator has named, and the folder in which to look up the others.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Certificates (none is needed with --auto-trust, or after `hangup setup`)")]
pub struct Sources {
    /// The kubelet's own serving certificate, with its chain
    #[arg(long, env = "HANGUP_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// Its key [default: the --tls-cert file]
    #[arg(long, env = "HANGUP_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// The CAs of callers' certificates: the ones that the kubelet trusts
    #[arg(long, env = "HANGUP_CLIENT_CA", value_name = "FILE")]
    pub client_ca: Option<PathBuf>,
    /// A CA that only this node's kubelet trusts
    #[arg(long, env = "HANGUP_NODE_CA_CERT", value_name = "FILE")]
    pub node_ca_cert: Option<PathBuf>,
    /// Its key [default: the --node-ca-cert file]
    #[arg(long, env = "HANGUP_NODE_CA_KEY", value_name = "FILE")]
    pub node_ca_key: Option<PathBuf>,
    #[command(flatten)]
    pub state_dir: StateDir,
}

#[derive(clap::Args)]
pub struct KubeletConfig {
    /// The kubelet's configuration file [default: that of the running kubelet]
    #[arg(long, env = "HANGUP_KUBELET_CONFIG", value_name = "FILE")]
    pub kubelet_config: Option<PathBuf>,
}

pub struct Located {
    pub files: Files,
    /// Absent when the flags name every file.
    pub setup: Option<(Folder, SetupRecord)>,
    /// The serving certificate is one that the kubelet writes, so its absence is no mistake.
    pub kubelet_writes_serving: bool,
}

impl Sources {
    pub fn locate(&self) -> anyhow::Result<Located> {
        let missing = self.not_given();
        let setup = if missing.is_empty() { None } else { Some(self.recorded(&missing.join(", "))?) };
        let recorded = setup.as_ref().map(|(folder, state)| folder.files(state)).unwrap_or_default();
        let pick = |given: &Option<PathBuf>, or: &Option<PathBuf>, recorded| {
            given.clone().or(or.clone()).unwrap_or(recorded)
        };
        let files = Files {
            tls_cert: pick(&self.tls_cert, &None, recorded.tls_cert),
            tls_key: pick(&self.tls_key, &self.tls_cert, recorded.tls_key),
            client_ca: pick(&self.client_ca, &None, recorded.client_ca),
            node_ca_cert: pick(&self.node_ca_cert, &None, recorded.node_ca_cert),
            node_ca_key: pick(&self.node_ca_key, &self.node_ca_cert, recorded.node_ca_key),
        };
        let kubelet_writes_serving = [&self.tls_cert, &self.tls_key]
            .into_iter()
            .flatten()
            .all(|path| path.ends_with(ROTATING_CERTIFICATE));
        Ok(Located { files, setup, kubelet_writes_serving })
    }

    /// Whether some file is not named, and `hangup setup` has not run.
    pub fn lack_setup(&self) -> anyhow::Result<bool> {
        Ok(!self.not_given().is_empty() && Folder::new(&self.state_dir)?.state()?.is_none())
    }

    fn not_given(&self) -> Vec<&'static str> {
        let needed = [
            ("--tls-cert", &self.tls_cert),
            ("--client-ca", &self.client_ca),
            ("--node-ca-cert", &self.node_ca_cert),
        ];
        needed.iter().filter(|(_, given)| given.is_none()).map(|(flag, _)| *flag).collect()
    }

    fn recorded(&self, missing: &str) -> anyhow::Result<(Folder, SetupRecord)> {
        let folder = Folder::new(&self.state_dir)?;
        let state = folder.state().with_context(|| format!("{missing}: not given"))?.ok_or_else(|| {
            Usage(format!(
                "{missing}: not given, and `hangup setup` has not prepared {}; on a worker, --auto-trust needs neither",
                folder.path().display()
            ))
        })?;
        Ok((folder, state))
    }
}

impl Located {
    pub fn upstream(&self) -> SocketAddr {
        self.setup.as_ref().map_or(DEFAULT_UPSTREAM, |(_, state)| state.upstream)
    }
}
