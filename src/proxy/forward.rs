//! The tower stack that each request goes through, and the plain requests at the end of it.

use std::convert::Infallible;
use std::sync::Arc;

use http::header::{CONNECTION, CONTENT_LENGTH};
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, request};
use hyper::body::{Body as _, Incoming};
use rustls::pki_types::UnixTime;
use tower::{Service, ServiceBuilder};

use super::attempt::{self, Attempt};
use super::body::{Body, Refused};
use super::client::Client;
use super::{Proxy, head, splice, upgrade, within};
use crate::identity::Identity;
use crate::model::{Refusal, Target};
use crate::telemetry::audit::Event;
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

async fn respond(proxy: &Proxy, client: &Client, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let upgrade = head::requested_upgrade(&head);
    let last = upgrade.is_some() || client.overflowing || head.method == Method::CONNECT;
    let http1 = head.version != Version::HTTP_2;
    let identity = proxy.identity.identify(&client.presented, UnixTime::now());
    let run = identity.as_ref().ok().and_then(|identity| audit_run(proxy, client, identity, &head));
    let stood_in = identity.as_ref().is_ok_and(|identity| identity.caller.name().is_some());
    let result = match (identity, upgrade) {
        (Err(error), _) => Err(Refused::new(Refusal::Internal, error.to_string())),
        (Ok(identity), Some(protocol)) => {
            upgrade::forward(proxy, client, &identity, protocol, head, body).await
        }
        (Ok(identity), None) => plain(proxy, client, &identity, head, body).await,
    };
    let mut response = result.unwrap_or_else(|refused| refused.into_response(upgrade.is_some()));
    if stood_in && response.status() == StatusCode::UNAUTHORIZED {
        proxy.upstream.doubt();
    }
    if let Some(mut run) = run {
        run.event = Some(Event::Run { status: Some(response.status().as_u16()) });
    }
    // What follows a refused upgrade was meant for a tunnel, and must not be read as a request.
    if http1
        && (last || proxy.draining.is_cancelled())
        && response.status() != StatusCode::SWITCHING_PROTOCOLS
    {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if http1 || !is_error(response.status()) {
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
) -> Option<Attempt<'a>> {
    let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
    let target = (head.method == Method::POST).then(|| Target::parse_run(path, query))??;
    Some(Attempt {
        audit: &proxy.registry.audit,
        about: attempt::about(target, client, identity, &head.headers),
        protocol: "http",
        event: Some(Event::Run { status: None }),
    })
}

async fn plain(
    proxy: &Proxy,
    client: &Client,
    identity: &Identity,
    mut head: request::Parts,
    body: Incoming,
) -> Result<Response<Body>, Refused> {
    client.check_room()?;
    match client.take_spliced_query() {
        Some(query) if splice::has_raw_punctuation(query.as_bytes()) => {
            return Err(Refused::new(
                Refusal::BadRequest,
                "percent-encode the query's quotes, hashes and angle brackets",
            ));
        }
        Some(_) => {
            return Err(Refused::new(
                Refusal::TargetTooLong,
                "only an upgrade may have a URL of over 64 KiB",
            ));
        }
        None => {}
    }
    if head.method == Method::CONNECT {
        return Err(Refused::new(Refusal::BadRequest, "CONNECT is not supported"));
    }
    let permit = proxy
        .requests
        .clone()
        .try_acquire_owned()
        .map_err(|_| Refused::at_limit(Refusal::TooManyRequests))?;
    head::strip_hop_by_hop(&mut head.headers);

    let dial_timeout = proxy.policy.upgrade;
    let slow = head::may_be_slow(&head.uri);
    let answer_timeout = dial_timeout.filter(|_| !slow);
    // On a shared connection each unread log line would pin a whole read buffer. On its own, TCP pushes back.
    let version = if slow { Version::HTTP_11 } else { head.version };
    let bodiless = body.is_end_stream();
    let repeatable = (bodiless && head.method.is_safe()).then(|| head.clone());
    let body = if bodiless { Body::default() } else { Body::relaying(body) };

    let lease = proxy.pool.lease(&proxy.upstream, identity, version);
    let mut lease = within(dial_timeout, lease).await.ok_or_else(Refused::silent)??;
    let mut answer = within(answer_timeout, lease.send(head, body)).await;
    // A pooled connection can turn out to be closed, for instance after a restart of the kubelet.
    if let (Some(Err(_)), Some(head), true) = (&answer, repeatable, lease.reused) {
        let fresh = proxy.pool.dial(&proxy.upstream, identity, version);
        lease = within(dial_timeout, fresh).await.ok_or_else(Refused::silent)??;
        answer = within(answer_timeout, lease.send(head, Body::default())).await;
    }
    let mut response = answer.ok_or_else(Refused::silent)?.map_err(|error| Refused::unreachable(&error))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        return Err(upgrade::unasked());
    }
    head::strip_hop_by_hop(response.headers_mut());
    *response.version_mut() = Version::default();
    // Or a stranger could fill `--max-requests` by never reading its 401s.
    let permit = (!is_error(response.status())).then_some(permit);
    Ok(response.map(|body| Body::relaying(body).holding((lease, permit))))
}

fn is_error(status: StatusCode) -> bool {
    status.is_client_error() || status.is_server_error()
}
