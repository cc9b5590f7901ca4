//! What `hangup setup` keeps on a node, and where.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::files;
use crate::identity::Files;

/// Fields may be added within a version, each with a default.
pub(super) const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetupRecord {
    pub(super) version: u32,
    /// The file that the kubelet read before it was given the bundle.
    pub client_ca: PathBuf,
    /// That path as the kubelet's configuration spelled it, for `--undo`.
    pub client_ca_as_written: String,
    pub tls_cert: PathBuf,
    pub tls_key: PathBuf,
    pub upstream: SocketAddr,
    pub node_ca_name: String,
    /// What each configuration file said before it named the bundle. A drop-in and the main file may differ.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub as_written_in: BTreeMap<PathBuf, String>,
}

impl SetupRecord {
    fn parse(text: &str) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct VersionOnly {
            version: u32,
        }
        let VersionOnly { version } = serde_json::from_str(text)?;
        ensure!(version == VERSION, "it is of version {version}, and this hangup reads version {VERSION}");
        Ok(serde_json::from_str(text)?)
    }
}

#[derive(Clone, clap::Args)]
pub struct StateDir {
    /// Where `hangup setup` keeps the node's CA and what it found
    #[arg(long, env = "HANGUP_STATE_DIR", value_name = "DIR", default_value = "/var/lib/hangup")]
    pub state_dir: PathBuf,
}

#[derive(Clone)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn new(flag: &StateDir) -> anyhow::Result<Self> {
        std::path::absolute(&flag.state_dir).map(Self).context("--state-dir")
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn state_file(&self) -> PathBuf {
        self.0.join("setup.json")
    }

    pub fn node_ca_cert(&self) -> PathBuf {
        self.0.join("node-ca.crt")
    }

    pub fn node_ca_key(&self) -> PathBuf {
        self.0.join("node-ca.key")
    }

    /// The cluster's CA and the node's, for this kubelet alone.
    pub fn bundle(&self) -> PathBuf {
        self.0.join("kubelet-client-ca.crt")
    }

    pub fn is_bundle(&self, path: &Path) -> bool {
        let resolved = |path: &Path| fs::canonicalize(path).ok();
        path == self.bundle() || resolved(path).is_some_and(|path| Some(path) == resolved(&self.bundle()))
    }

    /// The certificates that `serve` uses. Callers are checked against the very file that the kubelet reads.
    pub fn files(&self, state: &SetupRecord) -> Files {
        Files {
            tls_cert: state.tls_cert.clone(),
            tls_key: state.tls_key.clone(),
            client_ca: self.bundle(),
            node_ca_cert: self.node_ca_cert(),
            node_ca_key: self.node_ca_key(),
        }
    }

    /// `None` on a node that has not been set up.
    pub fn state(&self) -> anyhow::Result<Option<SetupRecord>> {
        let path = self.state_file();
        match files::read(&path) {
            Err(error) if files::is_missing(&error) => Ok(None),
            text => {
                SetupRecord::parse(&text?).map(Some).with_context(|| format!("cannot use {}", path.display()))
            }
        }
    }

    pub(super) fn save(&self, state: &SetupRecord) -> anyhow::Result<()> {
        files::replace_private(&self.state_file(), (serde_json::to_string_pretty(state)? + "\n").as_bytes())
    }

    /// Whoever can write here decides whom the kubelet trusts.
    pub(super) fn create(&self) -> anyhow::Result<()> {
        let shown = self.0.display();
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        let found = created
            .and_then(|()| fs::metadata(&self.0))
            .with_context(|| format!("--state-dir: cannot create {shown}"))?;
        let ours = found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0;
        ensure!(ours, "--state-dir: other users can write to {shown}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("fixtures/setup-v1.json");

    #[test]
    fn reads_and_writes_version_1() {
        let state = SetupRecord::parse(VERSION_1).unwrap();
        assert_eq!(state.client_ca, Path::new("/etc/kubernetes/pki/ca.crt"));
        assert_eq!(state.upstream.port(), 10250);
        assert_eq!(serde_json::to_string_pretty(&state).unwrap() + "\n", VERSION_1);
    }

    #[test]
    fn refuses_a_later_version_by_name() {
        let error = SetupRecord::parse(r#"{"version": 2}"#).unwrap_err().to_string();
        assert!(error.contains("version 2"), "{error}");
    }
}
