//! Whether the process is alive, would serve traffic, and gets that traffic.

use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};

use super::phase::{PhaseWatch, ProcessPhase};

const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
/// However often we are asked, the kubelet is asked no more often than this.
const READINESS_CACHE: Duration = Duration::from_millis(500);
const READINESS_POLL: Duration = Duration::from_millis(50);

pub struct Readiness {
    pub phase: PhaseWatch,
    /// The runtime that moves bytes, which is not the one that answers probes.
    pub data_plane: Handle,
    /// Why the redirect is off, if it is. Absent without `--redirect`.
    pub redirect: watch::Sender<Option<Result<(), String>>>,
    last_check: Mutex<Option<(Instant, Result<(), String>)>>,
}

impl Readiness {
    pub fn new(phase: PhaseWatch, data_plane: Handle, redirects: bool) -> Self {
        let redirect = watch::Sender::new(redirects.then(|| Err("the redirect is not on yet".into())));
        Self { phase, data_plane, redirect, last_check: Mutex::default() }
    }

    pub fn redirect_active(&self) -> Option<bool> {
        self.redirect.borrow().as_ref().map(Result::is_ok)
    }

    /// Whether the threads that move bytes are running.
    pub async fn healthy(&self) -> Result<(), String> {
        let heartbeat = timeout(HEARTBEAT_TIMEOUT, self.data_plane.spawn(async {})).await;
        heartbeat.ok().and_then(Result::ok).ok_or_else(|| "the proxy's threads do not answer".into())
    }

    /// Whether the node is protected, so that a predecessor may go.
    pub async fn ready(&self) -> Result<(), String> {
        self.works().await?;
        self.redirect.borrow().clone().unwrap_or(Ok(()))
    }

    pub async fn until_it_works(&self) {
        while self.works().await.is_err() {
            tokio::time::sleep(READINESS_POLL).await;
        }
    }

    /// Whether traffic sent to this process would work.
    pub async fn works(&self) -> Result<(), String> {
        let proxy = match &*self.phase.borrow() {
            ProcessPhase::Starting => return Err("starting".into()),
            ProcessPhase::Stock(obstacle, _) => return Err(obstacle.detail().into()),
            ProcessPhase::Ready(proxy) => proxy.clone(),
            ProcessPhase::Draining(_) => return Err("draining".into()),
        };
        self.healthy().await?;
        let mut last = self.last_check.lock().await;
        if let Some((_, result)) = last.as_ref().filter(|(at, _)| at.elapsed() < READINESS_CACHE) {
            return result.clone();
        }
        let result = proxy.check_upstream().await;
        *last = Some((Instant::now(), result.clone()));
        result
    }
}
