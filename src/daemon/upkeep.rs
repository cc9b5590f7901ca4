//! What the daemon keeps doing besides traffic: following files.

use std::sync::Arc;
use std::time::Duration;

use super::trim::Trimmer;
use crate::admin::endpoint::Status;
use crate::identity::Store;
use crate::setup::{self, Folder};
use crate::telemetry::{Exporter, catalog};

/// How often certificate files are compared with the ones in use.
const HOUSEKEEPING: Duration = Duration::from_secs(1);
/// How often the kubelet is checked when neither the redirect nor a readiness probe does that.
const KUBELET_CHECK: Duration = Duration::from_secs(10);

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
