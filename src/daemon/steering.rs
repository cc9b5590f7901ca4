//! Keeps the redirect on for as long as traffic sent to us would work.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::broadcast::Receiver;
use tokio_util::task::AbortOnDropHandle;

use super::phase::until_draining;
use super::readiness::Readiness;
use crate::model::StandDownCause;
use crate::proxy::Proxy;
use crate::redirect::{Heartbeat, Redirect};
use crate::telemetry::catalog;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

/// Returns the redirect, turned off, once we drain.
pub async fn hold(mut redirect: Redirect, readiness: Arc<Readiness>, proxy: Arc<Proxy>) -> Redirect {
    // The heartbeat runs on the data plane, so it stops if the threads that move bytes hang.
    let _beating = AbortOnDropHandle::new(readiness.data_plane.spawn(beat(redirect.heartbeat.clone())));
    let (mut last, mut phase) = (None, readiness.phase.clone());
    let (mut callers, mut works) = (proxy.authenticated(), Err("starting".to_owned()));
    loop {
        let draining = until_draining(phase.clone());
        let check = async {
            if last.is_some() {
                let _ = tokio::time::timeout(CHECK_INTERVAL, phase.changed()).await;
            }
            readiness.works().await
        };
        tokio::select! {
            result = check => works = result,
            () = draining => works = Err("draining".into()),
            () = until_standing_changes(&mut redirect, &mut callers) => {}
        }
        let state =
            works.clone().and_then(|()| redirect.turn_on().map_err(|error| format!("--redirect: {error}")));
        if state.is_err() {
            redirect.turn_off();
        }
        let down = redirect.stood_down();
        for cause in StandDownCause::ALL {
            let holds = down.is_some_and(|down| down.cause == *cause);
            catalog::REDIRECT_STOOD_DOWN.gauge([cause.label()]).set(u8::from(holds));
        }
        let state = state.and(down.map_or(Ok(()), |down| Err(down.why())));
        // Also while we do not steer, since the table of a dead 0.2.0 resets a draining one's connections.
        let _ = redirect.remove_dead_tables();
        if last.as_ref() != Some(&state) {
            match &state {
                Ok(()) => tracing::info!("the redirect is on"),
                // A successor may well be steering, so the warning would be untrue.
                Err(_) if phase.borrow().is_draining() => {}
                Err(why) => {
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
    }
}

async fn until_standing_changes(redirect: &mut Redirect, callers: &mut Receiver<(SocketAddr, SocketAddr)>) {
    let (before, mut reviews) = (redirect.stood_down(), tokio::time::interval(REVIEW_INTERVAL));
    while redirect.stood_down() == before {
        tokio::select! {
            _ = reviews.tick() => redirect.review(),
            Ok((caller, node)) = callers.recv() => redirect.authenticated(caller, node),
        }
    }
}

async fn beat(heartbeat: Arc<Heartbeat>) {
    loop {
        // The next check finds out what is wrong, and says so.
        let _ = heartbeat.send();
        tokio::time::sleep(Heartbeat::INTERVAL).await;
    }
}
