//! The tower stack that each request goes through.

use std::convert::Infallible;
use std::sync::Arc;

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, request};
use hyper::body::Incoming;
use rustls::pki_types::UnixTime;
use tower::{Service, ServiceBuilder};

use super::audit_line::{self, AuditOnDrop};
use super::body::{Body, ProxyError};
use super::capacity::Proof;
use super::client::Client;
use super::raw_target::target;
use super::{Proxy, head, plain, upgrade};
use crate::identity::Identity;
use crate::model::{Refusal, Target};
use crate::telemetry::audit::AuditEvent;
use crate::telemetry::catalog;

pub fn service(
    proxy: Arc<Proxy>,
    client: Arc<Client>,
) -> impl Service<Request<Incoming>, Response = Response<Body>, Error = Infallible, Future: Send> + Clone + Send
{
    let count = |response: Response<Body>| {
        catalog::REQUESTS.counter([catalog::status_class(response.status().as_u16())]).increment(1);
        response
    };
    ServiceBuilder::new().map_response(count).service_fn(move |request| {
        let (proxy, client) = (proxy.clone(), client.clone());
        let in_flight = client.begin_request();
        async move { Ok(respond(&proxy, &client, request).await.map(|body| body.holding(in_flight))) }
    })
}

async fn respond(proxy: &Arc<Proxy>, client: &Arc<Client>, request: Request<Incoming>) -> Response<Body> {
    let (mut head, body) = request.into_parts();
    target::receive(&mut head);
    let upgrade = head::requested_upgrade(&head);
    // These requests are the last on their connection. Bytes after a refused upgrade were meant for a tunnel,
    // and `raw_target` cannot find the next head after a chunked body.
    let last = head.headers.contains_key(UPGRADE)
        || head.headers.contains_key(TRANSFER_ENCODING)
        || head.method == Method::CONNECT;
    // Go's server answers `OPTIONS *` for anyone.
    let needs_a_right = head.method != Method::OPTIONS;
    let http1 = head.version != Version::HTTP_2;
    let identity = proxy.identity.identify(&client.presented, UnixTime::now());
    let run = identity.as_ref().ok().and_then(|identity| audit_run(proxy, client, identity, &head));
    let stood_in = identity.as_ref().is_ok_and(|identity| identity.caller.name().is_some());
    let result = match (identity, upgrade) {
        (Err(error), _) => Err(ProxyError::new(Refusal::Internal, error.to_string())),
        (Ok(_), _) if head::has_other_encoding(&head.headers) => {
            Err(ProxyError::new(Refusal::BadRequest, "the only transfer encoding is chunked"))
        }
        (Ok(identity), Some(protocol)) => {
            upgrade::forward(proxy, client, &identity, protocol, head, body).await
        }
        (Ok(identity), None) => plain::forward(proxy, client, &identity, head, body).await,
    };
    let mut response = result.unwrap_or_else(|refused| refused.into_response(upgrade.is_some()));
    if stood_in && response.status() == StatusCode::UNAUTHORIZED {
        proxy.upstream.doubt();
    }
    if needs_a_right && response.status().is_success() {
        client.slot.prove(Proof::Granted);
    }
    if let Some(mut run) = run {
        run.event = Some(AuditEvent::Run { status: Some(response.status().as_u16()) });
    }
    if http1 && (last || proxy.sends_clients_away()) && response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if http1 || !(400..600).contains(&response.status().as_u16()) {
        return response;
    }
    match proxy.unread_errors.clone().try_acquire_owned() {
        Ok(permit) => response.map(|body| body.holding(permit)),
        Err(_) => {
            response.headers_mut().remove(CONTENT_LENGTH);
            response.map(|_| Body::default())
        }
    }
}

/// `/run` executes a command with no upgrade, and so with no session to record it.
fn audit_run<'a>(
    proxy: &'a Proxy,
    client: &Client,
    identity: &Identity,
    head: &request::Parts,
) -> Option<AuditOnDrop<'a>> {
    let (path, query) = target::path_and_query(head);
    let target = (head.method == Method::POST).then(|| Target::parse_run(&path, &query))??;
    Some(AuditOnDrop {
        audit: &proxy.registry.audit,
        about: audit_line::about(target, client, identity, &head.headers),
        protocol: "http",
        event: Some(AuditEvent::Run { status: None }),
    })
}
