//! Prepares a node: a CA of its own, and a kubelet that trusts it.

pub mod authority;
pub mod config;
pub mod files;
pub mod firewall;
pub mod kubelet;
mod locate;
pub mod process;
mod state;

use std::path::Path;

use anyhow::{Context, bail, ensure};

pub use authority::expiry;
pub use locate::{DEFAULT_UPSTREAM, Located, Sources};
pub use state::{Folder, State};

use config::Edit;
use kubelet::{Kubelet, Source};

/// The link that a kubelet with `serverTLSBootstrap` keeps pointing at its newest certificate and key.
pub const ROTATING_CERTIFICATE: &str = "kubelet-server-current.pem";

/// The command after which the kubelet uses a changed configuration.
pub const RESTART: &str = "systemctl restart kubelet";

/// What stands between the kubelet's configuration and a given client CA file.
pub enum Change {
    None,
    File(Edit),
    /// A flag overrides every file, and we do not edit units or scripts.
    Flag {
        from: String,
        to: String,
    },
}

/// Makes or refreshes what is in `folder`, and touches nothing outside it.
pub fn prepare(kubelet: &Kubelet, folder: &Folder, renew: bool) -> anyhow::Result<State> {
    let current = kubelet.client_ca()?;
    let earlier = folder.state()?;
    let (client_ca, client_ca_as_written) = match &earlier {
        _ if !folder.is_bundle(&current.path) => (current.path.clone(), current.as_written.clone()),
        Some(state) => (state.client_ca.clone(), state.client_ca_as_written.clone()),
        None => bail!(
            "the kubelet reads {}, but {} is gone; point the kubelet at the cluster's CA again",
            folder.bundle().display(),
            folder.state_file().display()
        ),
    };
    authority::read_certificates(&client_ca)?;
    let node_ca_name = earlier.map_or_else(authority::new_name, |state| Ok(state.node_ca_name))?;
    let (tls_cert, tls_key) = kubelet.serving.clone();
    let state =
        State::new(client_ca, client_ca_as_written, (tls_cert, tls_key), kubelet.upstream, node_ca_name);
    folder.create()?;
    authority::ensure(folder, &state.node_ca_name, renew)?;
    refresh_bundle(folder, &state)?;
    folder.save(&state)?;
    Ok(state)
}

/// The change that makes the kubelet read the bundle.
pub fn adoption(kubelet: &Kubelet, folder: &Folder) -> anyhow::Result<Change> {
    if folder.is_bundle(&kubelet.client_ca()?.path) {
        return Ok(Change::None);
    }
    change(kubelet, folder.bundle().to_str().context("--state-dir: the path is not UTF-8")?)
}

/// The change back. Whatever else has been edited since stays as it is.
pub fn reversal(kubelet: &Kubelet, folder: &Folder) -> anyhow::Result<Change> {
    if !folder.is_bundle(&kubelet.client_ca()?.path) {
        return Ok(Change::None);
    }
    let state = folder.state()?.with_context(|| {
        format!(
            "{} is gone, and with it the name of the kubelet's earlier CA file",
            folder.state_file().display()
        )
    })?;
    ensure!(
        state.client_ca.exists(),
        "the kubelet's earlier CA file, {}, is gone",
        state.client_ca.display()
    );
    change(kubelet, &state.client_ca_as_written)
}

/// Whether the bundle holds the cluster's CA as it is now, and the node's.
pub fn bundle_is_current(folder: &Folder, state: &State) -> anyhow::Result<bool> {
    Ok(holds(&folder.bundle(), &bundle(folder, state)?))
}

/// Returns whether it had to be rewritten. A running kubelet reads it again by itself.
pub fn refresh_bundle(folder: &Folder, state: &State) -> anyhow::Result<bool> {
    let wanted = bundle(folder, state)?;
    let stale = !holds(&folder.bundle(), &wanted);
    if stale {
        files::replace_private(&folder.bundle(), wanted.as_bytes())?;
    }
    Ok(stale)
}

/// Whether the node's CA has found its way into the cluster's file, which others read.
pub fn node_ca_is_shared(folder: &Folder, state: &State) -> anyhow::Result<bool> {
    authority::overlap(&state.client_ca, &folder.node_ca_cert())
}

fn bundle(folder: &Folder, state: &State) -> anyhow::Result<String> {
    let [cluster, node] =
        [&state.client_ca, &folder.node_ca_cert()].map(|path| authority::read_certificates(path));
    Ok(format!("{}\n{}\n", cluster?.trim(), node?.trim()))
}

fn holds(path: &Path, text: &str) -> bool {
    files::read(path).is_ok_and(|found| found == text)
}

fn change(kubelet: &Kubelet, to: &str) -> anyhow::Result<Change> {
    let current = kubelet.client_ca()?;
    Ok(match &current.source {
        Source::File(file) => Change::File(Edit::of_client_ca(file, to)?),
        Source::Flag => Change::Flag { from: current.as_written.clone(), to: to.into() },
    })
}
