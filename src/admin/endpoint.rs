//! `/metrics`, `/healthz`, `/readyz` and `/rolloutz`, in plain HTTP.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::protocol::Refused;
use crate::model::{GuardLabel, Obstacle, StockCause};
use crate::proxy::Proxy;
use crate::session::Policy;
use crate::takeover::Guards;
use crate::telemetry::{Exporter, catalog};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD: usize = 16 << 10;
/// Each connection serves one request within this time.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
/// However often we are asked, the kubelet is asked no more often than this.
const READINESS_CACHE: Duration = Duration::from_millis(500);

/// The process as seen from outside.
pub struct Status {
    exporter: Exporter,
    /// The runtime that moves bytes, which is not the one that answers here.
    data_plane: Handle,
    /// Set once the certificates are there.
    pub proxy: OnceLock<Arc<Proxy>>,
    pub(super) guards: Arc<Guards>,
    /// Why the backstop cannot free stranded sockets, as of its last sweep.
    pub backstop_obstacle: Arc<std::sync::Mutex<Option<String>>>,
    pub(super) translating: bool,
    pub(super) observing: bool,
    trust: watch::Sender<Trust>,
    pub draining: CancellationToken,
    /// Why the redirect is off, if it is. Absent without `--redirect`.
    redirect: watch::Sender<Option<Result<(), String>>>,
    /// How many newer processes answer on our metrics port.
    successors: watch::Sender<usize>,
    last_check: Mutex<Option<(Instant, Result<(), String>)>>,
}

#[derive(Default)]
pub struct Trust {
    /// How the kubelet comes to trust us: `auto`, `setup` or `flags`.
    way: Option<&'static str>,
    obstacle: Option<Obstacle>,
}

/// While this lives, the metrics port is left to another process.
pub(super) struct Yielding<'a>(&'a Status);

impl Drop for Yielding<'_> {
    fn drop(&mut self) {
        self.0.successors.send_modify(|count| *count -= 1);
    }
}

impl Status {
    pub fn new(exporter: Exporter, data_plane: Handle, policy: &Policy, guards: Arc<Guards>) -> Arc<Self> {
        catalog::OBSERVING.gauge([]).set(u8::from(policy.observe));
        let (proxy, trust, draining, redirect, successors, last_check) = Default::default();
        Arc::new(Self {
            exporter,
            data_plane,
            proxy,
            guards,
            backstop_obstacle: Arc::default(),
            translating: policy.translate,
            observing: policy.observe,
            trust,
            draining,
            redirect,
            successors,
            last_check,
        })
    }

    pub fn set_trust(&self, way: &'static str, obstacle: Option<Obstacle>) {
        for cause in StockCause::ALL {
            let holds = obstacle.as_ref().and_then(Obstacle::cause) == Some(*cause);
            catalog::REFUSED.gauge([cause.label()]).set(u8::from(holds));
        }
        self.trust.send_if_modified(|trust| {
            let changed = trust.obstacle != obstacle;
            match obstacle.as_ref().filter(|_| changed) {
                Some(Obstacle::Refusal { detail, fix, .. }) => {
                    tracing::warn!(why = detail, fix, "leaving this node stock")
                }
                Some(Obstacle::Fault(why)) => tracing::warn!(why, "not ready"),
                None => {}
            }
            *trust = Trust { way: Some(way), obstacle };
            changed
        });
    }

    /// Wakes whenever an obstacle to trust comes or goes.
    pub fn watch_trust(&self) -> watch::Receiver<Trust> {
        self.trust.subscribe()
    }

    pub(super) fn way_of_trust(&self) -> Option<&'static str> {
        self.trust.borrow().way
    }

    pub(super) fn refused(&self) -> Option<Refused> {
        match self.trust.borrow().obstacle.clone()? {
            Obstacle::Refusal { cause, detail, fix } => {
                Some(Refused { cause: cause.label().into(), detail, fix })
            }
            Obstacle::Fault(_) => None,
        }
    }

    pub fn redirect_active(&self) -> Option<bool> {
        self.redirect.borrow().as_ref().map(Result::is_ok)
    }

    pub fn set_redirect(&self, state: Result<(), String>) {
        if let Some(proxy) = self.proxy.get() {
            proxy.set_bypassed(state.is_err());
        }
        self.redirect.send_replace(Some(state));
    }

    pub(super) fn yield_endpoint(&self) -> Yielding<'_> {
        self.successors.send_modify(|count| *count += 1);
        Yielding(self)
    }

    /// Whether the threads that move bytes are running.
    pub async fn healthy(&self) -> Result<(), String> {
        let heartbeat = tokio::time::timeout(HEARTBEAT_TIMEOUT, self.data_plane.spawn(async {})).await;
        heartbeat.ok().and_then(Result::ok).ok_or_else(|| "the proxy's threads do not answer".into())
    }

    /// Whether the node is protected, so that a predecessor may go.
    pub async fn ready(&self) -> Result<(), String> {
        self.works().await?;
        self.redirect.borrow().clone().unwrap_or(Ok(()))
    }

    /// Whether traffic sent to this process would work.
    pub async fn works(&self) -> Result<(), String> {
        if self.draining.is_cancelled() {
            return Err("draining".into());
        }
        if let Some(obstacle) = &self.trust.borrow().obstacle {
            return Err(obstacle.detail().into());
        }
        let proxy = self.proxy.get().ok_or("starting")?;
        self.healthy().await?;
        let mut last = self.last_check.lock().await;
        if let Some((_, result)) = last.as_ref().filter(|(at, _)| at.elapsed() < READINESS_CACHE) {
            return result.clone();
        }
        let result = proxy.check_upstream().await;
        *last = Some((Instant::now(), result.clone()));
        result
    }

    fn metrics(&self) -> String {
        if let Some(proxy) = self.proxy.get() {
            proxy.publish();
        }
        let guard = self.guards.of_node().label;
        for label in GuardLabel::ALL {
            catalog::GUARD.gauge([label.label()]).set(u8::from(*label == guard));
        }
        catalog::REDIRECT_ENABLED.gauge([]).set(u8::from(self.redirect_active().is_some()));
        catalog::REDIRECT_ACTIVE.gauge([]).set(u8::from(self.redirect_active() == Some(true)));
        catalog::DRAINING.gauge([]).set(u8::from(self.draining.is_cancelled()));
        catalog::TASKS.gauge([]).set(self.data_plane.metrics().num_alive_tasks() as f64);
        self.exporter.render()
    }

    async fn respond(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let verdict = |result: Result<(), String>| match result {
            Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
        };
        let (status, text) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
            }
            "/metrics" => (StatusCode::OK, self.metrics()),
            "/healthz" => verdict(self.healthy().await),
            "/readyz" => verdict(self.ready().await),
            "/rolloutz" => match self.refused().filter(|_| !self.draining.is_cancelled()) {
                Some(refused) => (StatusCode::OK, format!("refused: {}\n", refused.detail)),
                None => verdict(self.ready().await),
            },
            _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz, /readyz or /rolloutz\n".into()),
        };
        let mut response = Response::new(Full::from(text));
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
        response
    }
}

pub async fn serve(listener: TcpListener, status: Arc<Status>) {
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut successors = status.successors.subscribe();
    while let Ok(permit) = connections.clone().acquire_owned().await {
        let ours = *successors.borrow_and_update() == 0;
        let accepted = tokio::select! {
            biased;
            _ = successors.changed() => continue,
            accepted = listener.accept(), if ours => accepted,
        };
        let Ok((stream, _)) = accepted else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let status = status.clone();
        tokio::spawn(async move {
            let _permit = permit;
            let service = hyper::service::service_fn(|request| async {
                Ok::<_, Infallible>(status.respond(request).await)
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(MAX_HEAD)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
        });
    }
}
