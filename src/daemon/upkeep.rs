//! What the daemon keeps doing besides traffic: following files.

use std::sync::Arc;
use std::time::Duration;

use super::malloc_trim::Trimmer;
use super::readiness::Readiness;
use crate::blocking::spawn_thread;
use crate::identity::Store;
use crate::setup::{self, Folder};
use crate::telemetry::{Exporter, catalog};

/// How often certificate files are compared with the ones in use.
const HOUSEKEEPING: Duration = Duration::from_secs(1);
/// How often the kubelet is checked when neither the redirect nor a readiness probe does that.
const KUBELET_CHECK: Duration = Duration::from_secs(10);

/// How the bundle of `hangup setup` stands to the cluster's CA.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Bundle {
    Current,
    Stale,
    /// The chart does not mount the cluster's CA by default: on a control plane node, its key lies beside it.
    Unwatched,
}

pub fn start(identity: Arc<Store>, exporter: Exporter, folder: Option<Folder>) -> anyhow::Result<()> {
    tokio::spawn(keep_house(exporter));
    // A read can hang on a dead mount, and signals and probes must be answered meanwhile.
    spawn_thread("certificates", move || {
        let mut bundle = Bundle::Current;
        loop {
            std::thread::sleep(HOUSEKEEPING);
            if let Some(folder) = &folder {
                bundle = follow_cluster_ca(folder, bundle);
            }
            identity.reload();
        }
    })
}

async fn keep_house(exporter: Exporter) {
    let mut trimmer = Trimmer::default();
    loop {
        tokio::time::sleep(HOUSEKEEPING).await;
        exporter.upkeep();
        trimmer.trim_if_due();
    }
}

/// Each check also brings our TLS settings in step with the kubelet's.
pub async fn follow_kubelet(readiness: Arc<Readiness>) {
    loop {
        tokio::time::sleep(KUBELET_CHECK).await;
        let _ = readiness.works().await;
    }
}

/// Keeps the kubelet's bundle in step with the cluster's CA, and says so once when it cannot.
fn follow_cluster_ca(folder: &Folder, before: Bundle) -> Bundle {
    let followed = folder.state().and_then(|state| match state {
        Some(state) if !state.client_ca.exists() => Ok(Bundle::Unwatched),
        Some(state) if setup::refresh_bundle(folder, &state)? => {
            tracing::info!("rewrote the kubelet's client CA bundle after a change of CA");
            Ok(Bundle::Current)
        }
        Some(_) | None => Ok(Bundle::Current),
    });
    let now = *followed.as_ref().unwrap_or(&Bundle::Stale);
    match followed {
        _ if now == before => {}
        Ok(Bundle::Unwatched) => tracing::warn!(
            "the cluster's CA file is out of view; run `hangup setup` on this node whenever that CA changes"
        ),
        Err(error) => {
            tracing::warn!(error = format!("{error:#}"), "the kubelet's client CA bundle may be stale")
        }
        Ok(Bundle::Current | Bundle::Stale) => {}
    }
    catalog::BUNDLE_STALE.gauge([]).set(u8::from(now == Bundle::Stale));
    catalog::BUNDLE_UNWATCHED.gauge([]).set(u8::from(now == Bundle::Unwatched));
    now
}
