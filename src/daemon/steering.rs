//! Keeps the redirect on for as long as traffic sent to us would work.

use std::sync::Arc;

use tokio::runtime::Handle;

use crate::admin::endpoint::Status;
use crate::redirect::{RENEWAL_INTERVAL, Redirect};

/// Renews the redirect while traffic sent to us would work, until we drain.
pub async fn hold(mut redirect: Redirect, status: Arc<Status>, _data_plane: Handle) -> Redirect {
    let mut last = None;
    loop {
        let checked = status.draining.run_until_cancelled(status.works()).await;
        let state = checked.unwrap_or_else(|| Err("draining".into()));
        let state = state.and_then(|()| redirect.renew().map_err(|error| format!("--redirect: {error}")));
        if last.as_ref() != Some(&state) {
            match &state {
                Ok(()) => tracing::info!("the redirect is on"),
                Err(why) => {
                    // If this fails, the lease runs out.
                    let _ = redirect.suspend();
                    tracing::warn!(why, "the redirect is off; new connections go straight to the kubelet");
                }
            }
            status.set_redirect(state.clone());
        }
        if status.draining.is_cancelled() && state.is_err() {
            return redirect;
        }
        last = Some(state);
        status.draining.run_until_cancelled(tokio::time::sleep(RENEWAL_INTERVAL)).await;
    }
}
