//! `/metrics`, `/healthz`, `/readyz` and `/rolloutz`, in plain HTTP.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

use super::phase::ProcessPhase;
use super::readiness::Readiness;
use crate::model::{GuardLabel, Obstacle};
use crate::takeover::Guards;
use crate::telemetry::{Exporter, catalog};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD: usize = 16 << 10;
/// Each connection serves one request within this time.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct MetricsServer {
    pub exporter: Exporter,
    pub readiness: Arc<Readiness>,
    pub guards: Arc<Guards>,
}

impl MetricsServer {
    fn metrics(&self) -> String {
        let (phase, redirect) = (self.readiness.phase.borrow().clone(), self.readiness.redirect_active());
        if let Some(proxy) = phase.proxy() {
            proxy.publish();
        }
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
            "/metrics" => (StatusCode::OK, self.metrics()),
            "/healthz" => verdict(self.readiness.healthy().await),
            "/rolloutz" if let ProcessPhase::Stock(Obstacle::Refusal { detail, .. }, _) = phase => {
                (StatusCode::OK, format!("refused: {detail}\n"))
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
}

/// Accepts nothing while `successors`, the number of newer processes that share the port, is above 0.
pub async fn serve(listener: TcpListener, server: MetricsServer, mut successors: watch::Receiver<usize>) {
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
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
        let server = server.clone();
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
}
