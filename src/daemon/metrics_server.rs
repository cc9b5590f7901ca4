//! `/metrics`, `/healthz`, `/readyz` and `/rolloutz`, in plain HTTP.

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, watch};

use super::phase::ProcessPhase;
use super::readiness::Readiness;
use super::shared_gauges;
use crate::admin::neighbours;
use crate::admin::protocol::{self, Session};
use crate::admin::socket::SocketSlot;
use crate::model::{GuardLabel, Obstacle};
use crate::session::Registry;
use crate::takeover::Guards;
use crate::telemetry::{Exporter, catalog};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD: usize = 16 << 10;
/// Each connection serves one request within this time.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an answer waits for the node's other processes.
const NEIGHBOUR_PATIENCE: Duration = Duration::from_secs(2);

pub struct MetricsServer {
    pub exporter: Exporter,
    pub readiness: Arc<Readiness>,
    pub guards: Arc<Guards>,
    pub registry: Arc<Registry>,
    /// The lock keeps a crowd of scrapes from each holding a list of the other processes' sessions.
    pub admin_socket: Mutex<Option<PathBuf>>,
}

impl MetricsServer {
    async fn ask_neighbours(&self, request: protocol::Request) -> Vec<Option<protocol::Response>> {
        match &*self.admin_socket.lock().await {
            Some(path) => neighbours::ask(path, &request, NEIGHBOUR_PATIENCE).await,
            None => Vec::new(),
        }
    }

    async fn sessions_of_neighbours(&self) -> Vec<Session> {
        let sessions = |answer| match answer {
            Some(protocol::Response::Sessions(sessions)) => sessions,
            _ => Vec::new(),
        };
        self.ask_neighbours(protocol::Request::Sessions).await.into_iter().flat_map(sessions).collect()
    }

    /// A refused node must not stop a rollout. But to pass beside a process that is not refused would remove that one.
    async fn pass_refused(&self, detail: &str) -> (StatusCode, String) {
        let stands_aside = |answer: &Option<protocol::Response>| match answer {
            Some(protocol::Response::Status(process)) => process.draining || process.refused.is_some(),
            _ => false,
        };
        if self.ask_neighbours(protocol::Request::Status).await.iter().all(stands_aside) {
            return (StatusCode::OK, format!("refused: {detail}\n"));
        }
        (StatusCode::SERVICE_UNAVAILABLE, format!("refused, unlike another hangup on this node: {detail}\n"))
    }

    async fn metrics(&self) -> String {
        let others = self.sessions_of_neighbours().await;
        let (phase, redirect) = (self.readiness.phase.borrow().clone(), self.readiness.redirect_active());
        phase.proxy().map_or_else(|| self.registry.publish(), |proxy| proxy.publish());
        shared_gauges::add(&others, &self.registry, phase.is_draining());
        let guard = self.guards.of_node().label;
        for label in GuardLabel::ALL {
            catalog::GUARD.gauge([label.label()]).set(u8::from(*label == guard));
        }
        catalog::REDIRECT_ENABLED.gauge([]).set(u8::from(redirect.is_some()));
        catalog::REDIRECT_ACTIVE.gauge([]).set(u8::from(redirect == Some(true)));
        catalog::DRAINING.gauge([]).set(u8::from(phase.is_draining()));
        catalog::TASKS.gauge([]).set(self.readiness.data_plane.metrics().num_alive_tasks() as f64);
        self.exporter.render()
    }

    async fn respond(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let verdict = |result: Result<(), String>| match result {
            Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
        };
        let phase = self.readiness.phase.borrow().clone();
        let (status, text) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
            }
            "/metrics" => (StatusCode::OK, self.metrics().await),
            "/healthz" => verdict(self.readiness.healthy().await),
            "/rolloutz" if let ProcessPhase::Stock(Obstacle::Refusal { detail, .. }, _) = phase => {
                self.pass_refused(&detail).await
            }
            "/readyz" | "/rolloutz" => verdict(self.readiness.ready().await),
            _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz, /readyz or /rolloutz\n".into()),
        };
        let mut response = Response::new(Full::from(text));
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
        response
    }

    async fn answer<S, A>(self: &Arc<Self>, accepted: io::Result<(S, A)>, permit: OwnedSemaphorePermit)
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let Ok((stream, _)) = accepted else {
            // Out of descriptors, most likely.
            return tokio::time::sleep(Duration::from_millis(50)).await;
        };
        let server = self.clone();
        tokio::spawn(async move {
            let _permit = permit;
            let service = hyper::service::service_fn(|request| async {
                Ok::<_, Infallible>(server.respond(request).await)
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(MAX_HEAD)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
        });
    }

    /// Accepts nothing while `successors`, the number of newer processes that answer on the port, is above 0.
    pub async fn serve_port(self: Arc<Self>, listener: TcpListener, mut successors: watch::Receiver<usize>) {
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = connections.clone().acquire_owned().await {
            let ours = *successors.borrow_and_update() == 0;
            tokio::select! {
                biased;
                _ = successors.changed() => {}
                accepted = listener.accept(), if ours => self.answer(accepted, permit).await,
            }
        }
    }

    pub async fn serve_probes(self: Arc<Self>, (_slot, listener): (SocketSlot, UnixListener)) {
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = connections.clone().acquire_owned().await {
            self.answer(listener.accept().await, permit).await;
        }
    }
}
