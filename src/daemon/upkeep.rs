//! What the daemon keeps doing besides traffic: following files.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::trim::Trimmer;
use crate::admin::endpoint::Status;
use crate::identity::{Files, Store};
use crate::setup::{self, Folder, Located};
use crate::telemetry::{Exporter, catalog};

/// How often certificate files are compared with the ones in use.
const HOUSEKEEPING: Duration = Duration::from_secs(1);
/// How often the kubelet is checked when neither the redirect nor a readiness probe does that.
const KUBELET_CHECK: Duration = Duration::from_secs(10);

/// `None` while the kubelet has yet to write its serving certificate.
pub fn load_identity(located: &Located) -> anyhow::Result<Option<Store>> {
    let files = &located.files;
    match Store::from_files(files.clone()) {
        Err(error) if located.kubelet_writes_serving && error.serving_certificate_is_missing() => {
            let others = [
                ("--client-ca", &files.client_ca),
                ("--node-ca-cert", &files.node_ca_cert),
                ("--node-ca-key", &files.node_ca_key),
            ];
            for (flag, path) in others {
                File::open(path).with_context(|| format!("{flag}: cannot read {}", path.display()))?;
            }
            Ok(None)
        }
        result => Ok(Some(result?)),
    }
}

/// Outlasts every error, since the kubelet may be caught between writing a certificate and its key.
pub async fn await_identity(files: &Files) -> Store {
    let mut last = None;
    loop {
        match Store::from_files(files.clone()) {
            Ok(store) => return store,
            Err(error) if last.as_ref() != Some(&error) => {
                tracing::warn!(%error, "waiting for the kubelet's serving certificate");
                last = Some(error);
            }
            Err(_) => {}
        }
        tokio::time::sleep(HOUSEKEEPING / 4).await;
    }
}

pub async fn keep_house(identity: Arc<Store>, exporter: Exporter, folder: Option<Folder>) {
    let mut stale = false;
    let mut trimmer = Trimmer::default();
    loop {
        tokio::time::sleep(HOUSEKEEPING).await;
        if let Some(folder) = &folder {
            stale = !follow_cluster_ca(folder, stale);
            catalog::BUNDLE_STALE.gauge([]).set(u8::from(stale));
        }
        identity.reload();
        exporter.upkeep();
        trimmer.trim_if_due();
    }
}

/// Each check also brings our TLS settings in step with the kubelet's.
pub async fn follow_kubelet(status: Arc<Status>) {
    loop {
        tokio::time::sleep(KUBELET_CHECK).await;
        let _ = status.works().await;
    }
}

/// Keeps the kubelet's bundle in step with the cluster's CA. Returns false if it cannot.
fn follow_cluster_ca(folder: &Folder, warned: bool) -> bool {
    let result = folder.state().and_then(|state| match state {
        Some(state) if state.client_ca.exists() => setup::refresh_bundle(folder, &state),
        // A pod is not shown the cluster's CA by default: on a control plane node, its key lies beside it.
        Some(_) | None => Ok(false),
    });
    match &result {
        Ok(true) => tracing::info!("rewrote the kubelet's client CA bundle after a change of CA"),
        Err(error) if !warned => {
            tracing::warn!(error = format!("{error:#}"), "the kubelet's client CA bundle may be stale")
        }
        Ok(false) | Err(_) => {}
    }
    result.is_ok()
}
