//! Asks the kubelet for an upgrade, on a connection of its own. Only its 101 makes a tunnel.

use std::sync::Arc;
use std::time::Instant;

use http::{Request, Response, StatusCode, Version, request};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;

use super::attempt::{self, Attempt};
use super::body::{Body, Refused};
use super::connection::Client;
use super::splice::Spliced;
use super::upstream::HTTP1;
use super::{Proxy, head, within};
use crate::identity::Identity;
use crate::model::{About, Protocol, Refusal, Target};
use crate::net::Socket;
use crate::session::{Full, Handshake, Record, TlsLeg};
use crate::telemetry::audit::Event;
use crate::telemetry::catalog;
use crate::wire::dialect::Dialect;

type Transport = TokioIo<Spliced<TlsStream<Socket>>>;

/// A session whose kubelet has switched, waiting for our 101 to reach the client.
pub struct Accepted {
    pub client: OnUpgrade,
    pub upstream: TlsLeg,
    pub record: Record,
}

pub async fn forward(
    proxy: &Proxy,
    client: &Client,
    identity: &Identity,
    protocol: Protocol,
    head: request::Parts,
    body: Incoming,
) -> Result<Response<Body>, Refused> {
    let spliced_query = client.take_spliced_query();
    let mut target =
        Target::parse(head.uri.path(), spliced_query.as_deref().or(head.uri.query()).unwrap_or_default());
    if !proxy.registry.audit.commands {
        target.command = Vec::new();
    }
    let about = attempt::about(target, client, identity, &head.headers);
    let refused = |reason, status| Some(Event::Refused { reason, status });
    let mut attempt = Attempt {
        audit: &proxy.registry.audit,
        about: about.clone(),
        protocol: protocol.label(),
        event: refused("client_lost", None),
    };

    let request = Request::from_parts(head, body);
    let asking = ask(proxy, client, identity, about, protocol, request, spliced_query);
    let result = within(proxy.policy.upgrade, asking).await.unwrap_or_else(|| Err(Refused::silent()));
    attempt.event = match &result {
        Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => None,
        Ok(response) => refused("kubelet", Some(response.status().as_u16())),
        Err(ours) => refused(ours.cause.label(), Some(ours.cause.status())),
    };
    result
}

pub fn unasked() -> Refused {
    Refused::new(Refusal::BadUpgrade, "the kubelet switched to a protocol that was not asked for")
}

async fn ask(
    proxy: &Proxy,
    client: &Client,
    identity: &Identity,
    about: Arc<About>,
    protocol: Protocol,
    mut request: Request<Incoming>,
    spliced_query: Option<String>,
) -> Result<Response<Body>, Refused> {
    client.check_room()?;
    let on_upgrade = hyper::upgrade::on(&mut request);
    let (mut head, mut body) = request.into_parts();
    // An empty chunked body is common, and must be read or its end would be taken for the first frame.
    if body.frame().await.is_some() {
        return Err(Refused::new(Refusal::BadRequest, "an upgrade request must have no body"));
    }
    let kind = about.target.kind;
    let admission = proxy.registry.admit(about).map_err(|full| {
        Refused::at_limit(match full {
            Full::Sessions => Refusal::TooManySessions,
            Full::Pod => Refusal::TooManySessionsForPod,
            Full::Buffers => Refusal::TooManyBufferedBytes,
        })
    })?;
    head::strip_framing(&mut head.headers);
    head::address(&mut head, Version::HTTP_11);

    let requested_at = Instant::now();
    let stream = proxy.upstream.connect(&identity.tls, &[HTTP1]).await?;
    let local = stream.get_ref().0.raw().local_addr().ok().and_then(|address| address.as_socket());
    let stream = match spliced_query {
        Some(query) => Spliced::with_query(stream, &head.method, head.uri.path(), &query),
        None => Spliced::new(stream),
    };
    let failed = |error: hyper::Error| Refused::unreachable(&error);
    let mut builder = http1::Builder::new();
    let (mut sender, connection) = builder
        .title_case_headers(true)
        .handshake::<Transport, Body>(TokioIo::new(stream))
        .await
        .map_err(failed)?;
    let connection = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
    let mut response =
        sender.send_request(Request::from_parts(head, Body::default())).await.map_err(failed)?;

    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        catalog::UPGRADES_REFUSED
            .counter([protocol.label(), catalog::status_class(response.status().as_u16())])
            .increment(1);
        head::strip_hop_by_hop(response.headers_mut());
        return Ok(response.map(|body| Body::relaying(body).holding(connection)));
    }
    if head::upgrade_protocol(response.headers()) != Some(protocol) {
        return Err(unasked());
    }
    let upgraded = hyper::upgrade::on(&mut response).await.map_err(failed)?;
    let parts = upgraded
        .downcast::<Transport>()
        .map_err(|_| Refused::new(Refusal::Internal, "lost the kubelet's connection"))?;
    let (stream, early) = parts.io.into_inner().into_parts(&parts.read_buf);
    let (socket, tls) = stream.into_inner();

    let dialect = match head::subprotocol(protocol, response.headers()) {
        Some(name) => Dialect::negotiated(kind, protocol == Protocol::WebSocket, name),
        None => Dialect { protocol, version: None, base64: false },
    };
    let kubelet = proxy.upstream.address;
    let record = Record::open(
        admission,
        Handshake { dialect, local: local.unwrap_or(kubelet), kubelet, requested_at },
    );
    client.accept(Accepted { client: on_upgrade, upstream: TlsLeg::new(socket, tls, early), record });
    Ok(response.map(|_| Body::default()))
}
