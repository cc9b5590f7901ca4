//! Requests that are not upgrades: health, metrics, logs and the like.

use std::sync::Arc;

use http::{Method, Response, StatusCode, Version, request};
use hyper::body::{Body as _, Incoming};

use super::ask::ask;
use super::body::{Body, ProxyError};
use super::client::Client;
use super::followed_log::FollowedLog;
use super::{Proxy, head, upgrade_request};
use crate::identity::Identity;
use crate::model::Refusal;

pub async fn forward(
    proxy: &Arc<Proxy>,
    client: &Arc<Client>,
    identity: &Identity,
    mut head: request::Parts,
    body: Incoming,
) -> Result<Response<Body>, ProxyError> {
    if head.method == Method::CONNECT {
        return Err(ProxyError::new(Refusal::BadRequest, "CONNECT is not supported"));
    }
    let full = || ProxyError::at_limit(Refusal::TooManyRequests);
    let take_permit = || proxy.requests.clone().try_acquire_owned().ok();
    let (harmless, mut log) = (head.method.is_safe(), None);
    let answer = async {
        log = FollowedLog::prepare(proxy, client, identity, &mut head, body.is_end_stream()).await;
        ask(proxy, client, identity, head, body).await
    };
    let (permit, (mut response, lease)) = if client.slot.is_proven() {
        (Some(take_permit().ok_or_else(full)?), answer.await?)
    } else {
        // An unauthenticated client can keep the kubelet waiting for a body, so it gets no permit meanwhile.
        let waiting = proxy.unproven_requests.take();
        let answer = tokio::select! {
            answer = answer => answer?,
            () = waiting.shed() => return Err(full()),
        };
        match take_permit() {
            None if harmless && answer.0.status().is_success() => return Err(full()),
            permit => (permit, answer),
        }
    };
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        return Err(upgrade_request::unasked());
    }
    head::strip_hop_by_hop(response.headers_mut());
    *response.version_mut() = Version::default();
    // Otherwise anyone could fill `--max-requests` by never reading its 401s and redirects.
    let permit = permit.filter(|_| response.status().is_success());
    let response = match log.filter(|_| response.status() == StatusCode::OK) {
        Some(log) => log.start(response, lease),
        None => response.map(|body| Body::relaying(body).holding(lease)),
    };
    Ok(response.map(|body| body.holding(permit)))
}
