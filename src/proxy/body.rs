//! The one body type of both legs, and the answers that we give ourselves.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response, StatusCode};
use hyper::body::{Frame, Incoming, SizeHint};
use serde_json::json;
use tokio::sync::mpsc;

use crate::model::{Refusal, text};
use crate::telemetry::catalog;

#[derive(Default)]
pub struct Body {
    source: BodySource,
    /// Permits and leases that last as long as the request, and so are dropped with the body.
    guards: Vec<Box<dyn Send + Sync>>,
}

#[derive(Default)]
enum BodySource {
    #[default]
    Empty,
    Text(Bytes),
    Peer(Incoming),
    Task(mpsc::Receiver<Bytes>),
    Failed(BodyError),
}

type BodyError = Box<dyn Error + Send + Sync>;

impl Body {
    pub fn relaying(incoming: Incoming) -> Self {
        Self { source: BodySource::Peer(incoming), guards: Vec::new() }
    }

    /// An empty piece ends the body. If the sender goes without one, as in a panic, the body fails.
    pub fn fed_by(pieces: mpsc::Receiver<Bytes>) -> Self {
        Self { source: BodySource::Task(pieces), guards: Vec::new() }
    }

    pub fn holding(mut self, guard: impl Send + Sync + 'static) -> Self {
        self.guards.push(Box::new(guard));
        self
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Self {
            source: if bytes.is_empty() { BodySource::Empty } else { BodySource::Text(bytes) },
            guards: Vec::new(),
        }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let error = match &mut self.source {
            BodySource::Peer(incoming) => match ready!(Pin::new(incoming).poll_frame(cx)).transpose() {
                Ok(frame) => return Poll::Ready(frame.map(Ok)),
                Err(error) => error.into(),
            },
            BodySource::Task(pieces) => match ready!(pieces.poll_recv(cx)) {
                Some(piece) => return Poll::Ready((!piece.is_empty()).then(|| Ok(Frame::data(piece)))),
                None => "the body was cut".into(),
            },
            source => {
                return Poll::Ready(match std::mem::take(source) {
                    BodySource::Text(text) => Some(Ok(Frame::data(text))),
                    BodySource::Failed(error) => Some(Err(error)),
                    BodySource::Empty | BodySource::Peer(_) | BodySource::Task(_) => None,
                });
            }
        };
        // hyper drops what it has buffered when a body fails, so give it a turn to flush first.
        self.source = BodySource::Failed(error);
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            BodySource::Empty => true,
            BodySource::Peer(incoming) => incoming.is_end_stream(),
            BodySource::Text(_) | BodySource::Task(_) | BodySource::Failed(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            BodySource::Empty => SizeHint::with_exact(0),
            BodySource::Text(text) => SizeHint::with_exact(text.len() as u64),
            BodySource::Peer(incoming) => incoming.size_hint(),
            BodySource::Task(_) | BodySource::Failed(_) => SizeHint::default(),
        }
    }
}

/// A request that we answer ourselves, and why.
#[derive(Debug, thiserror::Error)]
#[error("{detail}")]
pub struct ProxyError {
    pub cause: Refusal,
    detail: String,
    /// No connection to the kubelet came about, so it has not seen the request.
    dialing: bool,
}

impl ProxyError {
    pub fn new(cause: Refusal, detail: impl Into<String>) -> Self {
        Self { cause, detail: detail.into(), dialing: false }
    }

    /// The cause's label is also the name of the flag that sets the limit.
    pub fn at_limit(cause: Refusal) -> Self {
        Self::new(cause, format!("this node is at its limit (--{})", cause.label().replace('_', "-")))
    }

    pub fn unreachable(error: &(dyn Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |&error| error.source());
        let causes: Vec<String> = causes.map(in_the_words_of_go).collect();
        Self::new(
            Refusal::KubeletUnreachable,
            format!("cannot reach the kubelet: {}", text::printable(&causes.join(": "))),
        )
    }

    /// Clients repeat a request after a 500 that starts with `error dialing backend`, which is what an apiserver
    /// says when it cannot connect to a kubelet.
    pub fn while_dialing(self) -> Self {
        Self { dialing: true, ..self }
    }

    pub fn status(&self) -> u16 {
        if self.dialing { 500 } else { self.cause.status() }
    }

    pub fn silent() -> Self {
        Self::new(Refusal::KubeletSilent, "the kubelet did not answer in time (--upgrade-timeout)")
    }

    /// An upgrade is refused with a Status: client-go would read plain text as YAML, and show the user nothing.
    pub fn into_response(self, upgrade: bool) -> Response<Body> {
        catalog::REFUSALS.counter([self.cause.label()]).increment(1);
        tracing::debug!(cause = self.cause.label(), detail = self.detail, "refused a request");
        let prefix = if self.dialing { "error dialing backend: " } else { "" };
        let (code, message) = (self.status(), format!("{prefix}hangup: {}", self.detail));
        let (content_type, text) = if upgrade {
            let status = json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message, "code": code});
            ("application/json", status.to_string())
        } else {
            ("text/plain; charset=utf-8", message)
        };
        let mut response = Response::new(Body::from(Bytes::from(text + "\n")));
        let status = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

/// Clients decide whether to try again by looking for Go's texts, such as `connection refused`, in that case.
fn in_the_words_of_go(error: &(dyn Error + 'static)) -> String {
    let cut_short =
        |error: &hyper::Error| error.is_incomplete_message() || error.is_canceled() || error.is_closed();
    match error.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::UnexpectedEof => "unexpected EOF".into(),
        Some(error) if error.raw_os_error().is_some() => error.to_string().to_lowercase(),
        None if error.downcast_ref().is_some_and(cut_short) => "unexpected EOF".into(),
        Some(_) | None => error.to_string(),
    }
}
