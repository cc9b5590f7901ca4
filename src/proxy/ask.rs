//! Sends one request that is not an upgrade to the kubelet, over the pool.

use std::error::Error as _;

use http::header::EXPECT;
use http::{Response, Version, request};
use hyper::body::{Body as _, Incoming};

use super::body::{Body, ProxyError};
use super::client::Client;
use super::lapse::LapseRetry;
use super::pool::PoolLease;
use super::raw_target::target;
use super::{Proxy, head, within};
use crate::identity::Identity;
use crate::model::Refusal;

/// A body is not kept, so only a request without one can be asked again.
pub async fn ask(
    proxy: &Proxy,
    client: &Client,
    identity: &Identity,
    head: request::Parts,
    body: Incoming,
) -> Result<(Response<Incoming>, PoolLease), ProxyError> {
    if !body.is_end_stream() {
        return ask_once(proxy, identity, head, Body::relaying(body)).await;
    }
    let mut answer = ask_once(proxy, identity, head.clone(), Body::default()).await?;
    let mut retry = LapseRetry::default();
    while let Some(identity) = retry.after(answer.0.status(), proxy, client, identity).await {
        answer = ask_once(proxy, &identity, head.clone(), Body::default()).await?;
    }
    Ok(answer)
}

pub async fn ask_once(
    proxy: &Proxy,
    identity: &Identity,
    mut head: request::Parts,
    body: Body,
) -> Result<(Response<Incoming>, PoolLease), ProxyError> {
    head::strip_hop_by_hop(&mut head.headers);
    // Over HTTP/2 the kubelet never refuses an expectation, and our leg may be HTTP/1.1.
    if head.version == Version::HTTP_2 {
        head.headers.remove(EXPECT);
    }
    let slow = head::may_be_slow(&target::path_and_query(&head).0);
    let bodiless = body.is_end_stream();
    let dial_timeout = proxy.settings.answer;
    // With a body it may be the client that is slow.
    let answer_timeout = dial_timeout.filter(|_| !slow && bodiless);
    // On a shared connection each unread log line would pin a whole read buffer. HTTP/1.1 pushes back by TCP.
    let multiplexed = head.version == Version::HTTP_2 && !slow;
    let repeatable = (bodiless && head.method.is_safe()).then(|| head.clone());

    let lease = proxy.pool.lease(&proxy.upstream, identity, &head, multiplexed);
    let mut lease = within(dial_timeout, lease).await.ok_or_else(ProxyError::silent)??;
    let mut answer = within(answer_timeout, lease.send(head, body)).await;
    // A pooled connection can turn out to be closed, for instance after a restart of the kubelet.
    if let (Some(Err(error)), Some(head), true) = (&answer, repeatable, lease.reused)
        && !is_the_clients_fault(error)
    {
        let fresh = proxy.pool.dial(&proxy.upstream, identity, &head, multiplexed);
        lease = within(dial_timeout, fresh).await.ok_or_else(ProxyError::silent)??;
        answer = within(answer_timeout, lease.send(head, Body::default())).await;
    }
    match answer.ok_or_else(ProxyError::silent)? {
        Ok(response) => Ok((response, lease)),
        Err(error) if is_the_clients_fault(&error) => {
            Err(ProxyError::new(Refusal::BadRequest, "the request is malformed or was cut short"))
        }
        Err(error) => Err(ProxyError::unreachable(&error)),
    }
}

/// Anyone can send a broken body, or a request that the kubelet resets, so neither may raise an alert.
fn is_the_clients_fault(error: &hyper::Error) -> bool {
    let reset = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    let broken_body = error.source().is_some_and(|cause| cause.is::<hyper::Error>());
    broken_body
        || reset.is_some_and(|reset| {
            reset.is_reset() && (!reset.is_remote() || reset.reason() == Some(h2::Reason::PROTOCOL_ERROR))
        })
}
