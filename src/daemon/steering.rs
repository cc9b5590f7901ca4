//! Keeps the redirect on for as long as traffic sent to us would work.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use super::phase::until_draining;
use super::readiness::Readiness;
use crate::proxy::Proxy;
use crate::redirect::{Heartbeat, Redirect};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Returns the redirect, turned off, once we drain.
pub async fn hold(mut redirect: Redirect, readiness: Arc<Readiness>, proxy: Arc<Proxy>) -> Redirect {
    // The heartbeat runs on the data plane, so it stops if the threads that move bytes hang.
    let _beating = AbortOnDropHandle::new(readiness.data_plane.spawn(beat(redirect.heartbeat.clone())));
    let (mut last, mut phase) = (None, readiness.phase.clone());
    loop {
        let state = tokio::select! {
            state = readiness.works() => state,
            () = until_draining(phase.clone()) => Err("draining".into()),
        };
        let state = state.and_then(|()| redirect.turn_on().map_err(|error| format!("--redirect: {error}")));
        // Also while we do not steer, since the table of a dead 0.2.0 resets a draining one's connections.
        let _ = redirect.remove_dead_tables();
        if last.as_ref() != Some(&state) {
            match &state {
                Ok(()) => tracing::info!("the redirect is on"),
                // A successor may well be steering, so the warning would be untrue.
                Err(_) if phase.borrow().is_draining() => redirect.turn_off(),
                Err(why) => {
                    redirect.turn_off();
                    tracing::warn!(why, "the redirect is off; new connections go straight to the kubelet");
                }
            }
            proxy.set_bypassed(state.is_err());
            readiness.redirect.send_replace(Some(state.clone()));
        }
        if phase.borrow().is_draining() && state.is_err() {
            return redirect;
        }
        last = Some(state);
        let _ = tokio::time::timeout(CHECK_INTERVAL, phase.changed()).await;
    }
}

async fn beat(heartbeat: Arc<Heartbeat>) {
    loop {
        // The next check finds out what is wrong, and says so.
        let _ = heartbeat.send();
        tokio::time::sleep(Heartbeat::INTERVAL).await;
    }
}
