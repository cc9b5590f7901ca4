//! Turns an upgrade to WebSocket v5 or the port-forward tunnel into one to SPDY, and its 101 back.
//!
//! The method, the path, the query and every credential stay, so the kubelet authorizes the same request.

use http::header::{
    CONNECTION, CONTENT_LENGTH, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_KEY,
    SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, request};

use super::head::{self, STREAM_PROTOCOL};
use crate::model::{Kind, Protocol, Target, Translation};
use crate::wire::dialect::{Dialect, PORT_FORWARD, TUNNEL_PREFIX, V4, V5};
use crate::wire::websocket;

/// A request that we can translate.
pub struct TranslationPlan {
    kind: Kind,
    /// The client's subprotocol, and the SPDY one that carries the same.
    outer: String,
    inner: &'static str,
    accept: String,
}

/// `None` for a request that Kubernetes would not translate either. An error says why this one is relayed.
pub fn plan(
    kind: Kind,
    head: &request::Parts,
    query: &str,
    enabled: bool,
) -> Option<Result<TranslationPlan, Translation>> {
    let (outer, inner) = match kind {
        // Version 5 adds only the close signal, which SPDY has of its own.
        Kind::Exec | Kind::Attach => (V5.to_owned(), V4),
        Kind::PortForward => (format!("{TUNNEL_PREFIX}{PORT_FORWARD}"), PORT_FORWARD),
        Kind::Other => return None,
    };
    let headers = &head.headers;
    // The kubelet reads only the first line of offers.
    headers.get(SEC_WEBSOCKET_PROTOCOL)?.to_str().ok()?.split(',').find(|offer| offer.trim() == outer)?;
    let usual = head.method == Method::GET
        && headers.get(SEC_WEBSOCKET_VERSION).is_some_and(|version| version == "13")
        && Target::has_plain_flags(query);
    Some(match headers.get(SEC_WEBSOCKET_KEY).filter(|key| usual && !key.is_empty()) {
        _ if !enabled => Err(Translation::Off),
        _ if head::has_token_in_subprotocol(headers) => Err(Translation::Token),
        Some(key) => Ok(TranslationPlan { kind, outer, inner, accept: websocket::accept(key.as_bytes()) }),
        None => Err(Translation::Unusual),
    })
}

impl TranslationPlan {
    pub fn request(&self, original: &request::Parts) -> request::Parts {
        let mut head = original.clone();
        for name in
            [SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_EXTENSIONS]
        {
            head.headers.remove(name);
        }
        head.headers.insert(UPGRADE, HeaderValue::from_static("SPDY/3.1"));
        head.headers.insert(STREAM_PROTOCOL, HeaderValue::from_static(self.inner));
        head
    }

    /// The client's 101, and what it settles on. `None` if the kubelet's names another protocol than ours.
    pub fn response(&self, kubelets: &HeaderMap) -> Option<(Response<()>, Dialect)> {
        if head::subprotocol(Protocol::Spdy, kubelets) != Some(self.inner) {
            return None;
        }
        let response = Response::builder()
            .status(StatusCode::SWITCHING_PROTOCOLS)
            .header(UPGRADE, "websocket")
            .header(CONNECTION, "Upgrade")
            .header(SEC_WEBSOCKET_ACCEPT, &self.accept)
            .header(SEC_WEBSOCKET_PROTOCOL, &self.outer);
        let dialect = Dialect { translated: true, ..Dialect::negotiated(self.kind, true, &self.outer) };
        Some((response.body(()).ok()?, dialect))
    }
}

/// Whether this answer may be a runtime's refusal of SPDY, and not the kubelet's of the request.
/// No command has started in either case, so asking again is safe.
pub fn may_refuse_spdy<B>(response: &Response<B>) -> bool {
    let headers = response.headers();
    // The kubelet explains its own 403 in a body. A runtime lists the protocols that it would have taken.
    let explained =
        headers.contains_key(TRANSFER_ENCODING) || headers.get(CONTENT_LENGTH).is_some_and(|len| len != "0");
    match response.status() {
        StatusCode::BAD_REQUEST | StatusCode::METHOD_NOT_ALLOWED | StatusCode::UPGRADE_REQUIRED => true,
        StatusCode::FORBIDDEN => !explained || headers.contains_key("x-accepted-stream-protocol-versions"),
        _ => false,
    }
}
