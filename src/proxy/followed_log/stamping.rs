//! Learns whether the kubelet writes a timestamp only at the start of a line.
//!
//! Before 1.25.4 it writes one before each 16 KiB of a long line too, where it cannot be told from the log's text.
//! A kubelet does not say its version cheaply, so we look for what only a later one does.

use std::sync::atomic::Ordering;

use http::header::{AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};

use crate::identity::Identity;
use crate::proxy::Proxy;
use crate::proxy::ask::ask_once;
use crate::proxy::body::Body;

/// A few lines, served by default from 1.27.
const LATER_ROUTE: &str = "/metrics/slis";
/// From 1.32, what a caller with no right to that route is told.
const LATER_REFUSAL: &str = "subresource(s)=";
const MAX_ANSWER: usize = 16 << 10;

/// Asks as the caller, until the answer is yes.
pub async fn is_once_a_line(proxy: &Proxy, identity: &Identity, callers: &HeaderMap) -> bool {
    if proxy.stamps_once_a_line.load(Ordering::Relaxed) {
        return true;
    }
    let (mut head, ()) = Request::new(()).into_parts();
    head.uri = Uri::from_static(LATER_ROUTE);
    head.headers.insert(USER_AGENT, HeaderValue::from_static("hangup"));
    head.headers.extend(callers.get(AUTHORIZATION).map(|token| (AUTHORIZATION, token.clone())));
    let Ok((response, _lease)) = ask_once(proxy, identity, head, Body::default()).await else { return false };
    let status = response.status();
    let text = Limited::new(response.into_body(), MAX_ANSWER).collect().await.unwrap_or_default().to_bytes();
    let later = status == StatusCode::OK
        || (status == StatusCode::FORBIDDEN && String::from_utf8_lossy(&text).contains(LATER_REFUSAL));
    proxy.stamps_once_a_line.fetch_or(later, Ordering::Relaxed);
    later
}
