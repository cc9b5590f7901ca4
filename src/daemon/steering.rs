//! Keeps the redirect on for as long as traffic sent to us would work.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use crate::admin::endpoint::Status;
use crate::redirect::{Heartbeat, Redirect};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Returns the redirect, turned off, once we drain.
pub async fn hold(mut redirect: Redirect, status: Arc<Status>, data_plane: Handle) -> Redirect {
    // It beats where bytes are moved, so it stops exactly when they do.
    let _beating = AbortOnDropHandle::new(data_plane.spawn(beat(redirect.heartbeat())));
    let (mut last, mut trust) = (None, status.watch_trust());
    loop {
        let checked = status.draining.run_until_cancelled(status.works()).await;
        let state = checked.unwrap_or_else(|| Err("draining".into()));
        let state = state.and_then(|()| redirect.turn_on().map_err(|error| format!("--redirect: {error}")));
        if last.as_ref() != Some(&state) {
            match &state {
                Ok(()) => tracing::info!("the redirect is on"),
                Err(why) => {
                    redirect.turn_off();
                    tracing::warn!(why, "the redirect is off; new connections go straight to the kubelet");
                }
            }
            status.set_redirect(state.clone());
        }
        if status.draining.is_cancelled() && state.is_err() {
            return redirect;
        }
        last = Some(state);
        status.draining.run_until_cancelled(tokio::time::timeout(CHECK_INTERVAL, trust.changed())).await;
    }
}

async fn beat(heartbeat: Arc<Heartbeat>) {
    loop {
        // The next check finds out what is wrong, and says so.
        let _ = heartbeat.send();
        tokio::time::sleep(Heartbeat::INTERVAL).await;
    }
}
