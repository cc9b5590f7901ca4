//! Prepares a node: a CA of its own, and a kubelet that trusts it.

pub mod authority;
mod edit;
pub mod files;
pub mod firewall;
mod locate;
pub mod managed;
mod state;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};

pub use authority::expiry;
pub use locate::{DEFAULT_UPSTREAM, KubeletConfig, Located, Sources};
pub use state::{Folder, SetupRecord, StateDir};

use crate::host::kubelet::config_file;
use crate::host::kubelet::settings::{KubeletSettings, Setting, SettingSource};
use edit::Edit;

/// The command after which the kubelet uses a changed configuration.
pub const RESTART: &str = "systemctl restart kubelet";

/// The kubelet is restarted only if it then finds its bundle.
pub const APPLY_AND_RESTART: &str = "hangup setup --apply && systemctl restart kubelet";
const KUBEADM_CA: &str = "/etc/kubernetes/pki/ca.crt";

/// One change that points the kubelet at another client CA file.
pub enum Change {
    File(Edit),
    /// A flag overrides every file, and we do not edit units or scripts.
    Flag {
        from: String,
        to: String,
    },
}

/// Makes or refreshes what is in `folder`, and touches nothing outside it.
///
/// `cluster_ca` stands in for the record of the kubelet's earlier file.
pub fn prepare(
    kubelet: &KubeletSettings,
    folder: &Folder,
    cluster_ca: Option<&Path>,
    renew: bool,
) -> anyhow::Result<SetupRecord> {
    let current = kubelet.client_ca()?;
    let earlier = folder.state()?;
    let mut as_written_in = earlier.as_ref().map(|state| state.as_written_in.clone()).unwrap_or_default();
    let (client_ca, as_written) = match (cluster_ca, &earlier) {
        (Some(_), _) if !folder.is_bundle(&current.path) => bail!(
            "--cluster-ca: the kubelet reads {}, so that is the cluster's CA; leave the flag out",
            current.path.display()
        ),
        (None, _) if !folder.is_bundle(&current.path) => {
            if let SettingSource::File(file) = &current.source {
                as_written_in.insert(file.clone(), current.as_written.clone());
            }
            (current.path.clone(), current.as_written.clone())
        }
        (Some(path), _) => {
            let path = std::path::absolute(path).context("--cluster-ca")?;
            ensure!(!folder.is_bundle(&path), "--cluster-ca: that is the bundle itself");
            as_written_in.clear();
            (path.clone(), path.to_str().context("--cluster-ca: the path is not UTF-8")?.into())
        }
        (None, Some(state)) => (state.client_ca.clone(), state.client_ca_as_written.clone()),
        (None, None) => return Err(record_is_gone(folder)),
    };
    authority::read_certificates(&client_ca)?;
    // No two CAs share a name, so that a verifier never has to choose between them.
    let new_name = || files::new_id().map(|id| format!("hangup node CA {id}"));
    let node_ca_name = earlier.map_or_else(new_name, |state| Ok(state.node_ca_name))?;
    let ((tls_cert, tls_key), upstream) = (kubelet.serving.clone(), kubelet.upstream);
    let state = SetupRecord {
        version: state::VERSION,
        client_ca,
        client_ca_as_written: as_written,
        tls_cert,
        tls_key,
        upstream,
        node_ca_name,
        as_written_in,
    };
    folder.create()?;
    authority::ensure(folder, &state.node_ca_name, renew)?;
    refresh_bundle(folder, &state)?;
    folder.save(&state)?;
    Ok(state)
}

/// The change that makes the kubelet read the bundle, unless it does already.
pub fn adoption(kubelet: &KubeletSettings, folder: &Folder) -> anyhow::Result<Option<Change>> {
    let (current, bundle) = (kubelet.client_ca()?, folder.bundle());
    let to = bundle.to_str().context("--state-dir: the path is not UTF-8")?;
    Ok(match &current.source {
        _ if folder.is_bundle(&current.path) => None,
        SettingSource::File(file) => Some(Change::File(Edit::of_client_ca(file, to)?)),
        SettingSource::Flag => Some(Change::Flag { from: current.as_written.clone(), to: to.into() }),
    })
}

/// The changes back, in every file that names the bundle. One that is overridden today may count tomorrow.
pub fn reversal(kubelet: &KubeletSettings, folder: &Folder) -> anyhow::Result<Vec<Change>> {
    let state = folder.state()?;
    let earlier = |file: Option<&PathBuf>| {
        let state = state.as_ref().ok_or_else(|| record_is_gone(folder))?;
        let as_written =
            file.and_then(|file| state.as_written_in.get(file)).unwrap_or(&state.client_ca_as_written);
        let path = if file.is_some() { kubelet.base.join(as_written) } else { state.client_ca.clone() };
        ensure!(
            path.exists(),
            "the kubelet's earlier CA file, {}, is gone; run `hangup setup --cluster-ca FILE` with its new place",
            path.display()
        );
        Ok(as_written.clone())
    };
    // The drop-ins of a kubelet that is not running are known only from our record.
    let recorded = state.iter().flat_map(|state| state.as_written_in.keys()).filter(|file| file.exists());
    let mut changes = Vec::new();
    for file in BTreeSet::from_iter(kubelet.files.iter().chain(recorded)) {
        let document = config_file::load(file)?;
        let named = document.pointer(config_file::CLIENT_CA).and_then(|value| value.as_str());
        if named.is_some_and(|named| folder.is_bundle(&kubelet.base.join(named))) {
            changes.push(Change::File(Edit::of_client_ca(file, &earlier(Some(file))?)?));
        }
    }
    if let Ok(Setting { source: SettingSource::Flag, path, as_written }) = kubelet.client_ca()
        && folder.is_bundle(path)
    {
        changes.push(Change::Flag { from: as_written.clone(), to: earlier(None)? });
    }
    Ok(changes)
}

/// The way back for a kubelet that names the bundle, once the state directory has been removed.
pub fn recovery_advice() -> String {
    let usual = if Path::new(KUBEADM_CA).exists() { KUBEADM_CA } else { "FILE" };
    format!(
        "on the node, run `hangup setup --cluster-ca {usual}`, naming the file that the kubelet read before"
    )
}

fn record_is_gone(folder: &Folder) -> anyhow::Error {
    anyhow!(
        "the kubelet's configuration names the bundle, but {} is gone; do not restart the kubelet yet; {}",
        folder.state_file().display(),
        recovery_advice()
    )
}

/// Whether the bundle holds the cluster's CA as it is now, and the node's.
pub fn bundle_is_current(folder: &Folder, state: &SetupRecord) -> anyhow::Result<bool> {
    Ok(holds(&folder.bundle(), &bundle(folder, state)?))
}

/// Returns whether it had to be rewritten. A running kubelet reads it again by itself.
pub fn refresh_bundle(folder: &Folder, state: &SetupRecord) -> anyhow::Result<bool> {
    let wanted = bundle(folder, state)?;
    let stale = !holds(&folder.bundle(), &wanted);
    if stale {
        files::replace_private(&folder.bundle(), &wanted)?;
    }
    Ok(stale)
}

fn bundle(folder: &Folder, state: &SetupRecord) -> anyhow::Result<Vec<u8>> {
    let [cluster, node] =
        [&state.client_ca, &folder.node_ca_cert()].map(|path| authority::read_certificates(path));
    Ok([cluster?, node?].concat())
}

fn holds(path: &Path, text: &[u8]) -> bool {
    crate::file::read(path).is_ok_and(|found| found == text)
}
