//! Asks the kubelet for an upgrade, on a connection of its own. Only a 101 makes a tunnel.
//!
//! An upgrade takes three steps: [`admit`] finds room for the session, [`ask`] connects to the kubelet,
//! and [`answer`] passes the reply on to the client. Where the kubelet lets the caller in, the 101 normally comes
//! from the runtime, which [`super::takeover`] has dialled.

use std::sync::Arc;
use std::time::Instant;

use http::{HeaderValue, Request, Response, StatusCode, Version, request};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;

use super::audit_line::{self, AuditOnDrop};
use super::body::{Body, ProxyError};
use super::capacity::Proof;
use super::client::{Accepted, Client};
use super::lapse::LapseRetry;
use super::raw_target::target;
use super::upgrade_request::{Reply, Upgrade, unasked};
use super::{Proxy, head, takeover, translation, within};
use crate::identity::Identity;
use crate::model::{About, Guard, Protocol, Refusal, Target, Translation, deadlines};
use crate::session::{Admission, Full, Handshake, Opened};
use crate::telemetry::audit::AuditEvent;
use crate::telemetry::catalog;

/// No client sends a body with an upgrade, and the kubelet ignores one.
const MAX_BODY: usize = 16 << 10;

/// An upgrade that has room, and that the kubelet has yet to answer.
struct Admitted {
    admission: Admission,
    /// Yields the client's connection once our 101 has been written.
    on_upgrade: OnUpgrade,
    at: Instant,
}

/// Takes one upgrade through its steps, and writes the audit line if it opens no session.
pub async fn forward(
    proxy: &Proxy,
    client: &Client,
    identity: &Identity,
    protocol: Protocol,
    head: request::Parts,
    body: Incoming,
) -> Result<Response<Body>, ProxyError> {
    let (path, query) = target::path_and_query(&head);
    let target = Target::parse(&path, &query);
    let about = audit_line::about(target, client, identity, &head.headers);
    let refused = |reason, status| Some(AuditEvent::Refused { reason, status });
    let mut attempt = AuditOnDrop {
        audit: &proxy.registry.audit,
        about: about.clone(),
        protocol: protocol.label(),
        event: refused("client_lost", None),
    };

    let asked = head.headers.contains_key(deadlines::HEADER);
    let deadlines =
        asked.then(|| proxy.settings.deadlines(&about.target, proxy.registry.rule_of(&about.target)));

    let steps = async {
        let (admitted, upgrade) = admit(proxy, about, protocol, Request::from_parts(head, body)).await?;
        let reply = within(proxy.settings.answer, ask(proxy, client, identity, upgrade)).await;
        let mut reply = reply.ok_or_else(ProxyError::silent)??;
        // Only a caller whom the kubelet has let in learns the deadlines.
        if let (Reply::Switched { response, guard, .. }, Some(mut told)) = (&mut reply, deadlines) {
            told.taken_over = *guard == Guard::Takeover;
            if let Ok(value) = HeaderValue::try_from(told.to_string()) {
                response.headers_mut().insert(deadlines::HEADER, value);
                let version = HeaderValue::from_static(env!("CARGO_PKG_VERSION"));
                response.headers_mut().insert(deadlines::VERSION_HEADER, version);
            }
        }
        Ok(answer(client, protocol, admitted, reply))
    };
    let result: Result<_, ProxyError> = tokio::select! {
        biased;
        result = steps => result,
        // hyper misses a close behind bytes that were sent ahead of the 101.
        () = client.socket.closed_by_peer() => {
            return Err(ProxyError::new(Refusal::BadRequest, "the caller closed before the upgrade was answered"));
        }
    };
    attempt.event = match &result {
        Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => None,
        Ok(response) => refused("kubelet", Some(response.status().as_u16())),
        Err(ours) => refused(ours.cause.label(), Some(ours.status())),
    };
    result
}

/// Checks the request against our limits. This step comes first because a command may run from the kubelet's 101 on.
async fn admit(
    proxy: &Proxy,
    about: Arc<About>,
    protocol: Protocol,
    mut request: Request<Incoming>,
) -> Result<(Admitted, Upgrade), ProxyError> {
    let on_upgrade = hyper::upgrade::on(&mut request);
    let (mut head, body) = request.into_parts();
    // An empty chunked body is common, and must be read or its end would be taken for the first frame.
    let body = match within(proxy.settings.answer, Limited::new(body, MAX_BODY).collect()).await {
        Some(Ok(body)) => body.to_bytes(),
        Some(Err(error)) => {
            return Err(ProxyError::new(Refusal::BadRequest, format!("the upgrade's body: {error}")));
        }
        None => return Err(ProxyError::new(Refusal::BadRequest, "the upgrade's body did not come in time")),
    };
    let kind = about.target.kind;
    let admission = proxy.registry.admit(about).map_err(|full| {
        ProxyError::at_limit(match full {
            Full::Sessions => Refusal::TooManySessions,
            Full::Pod => Refusal::TooManySessionsForPod,
        })
    })?;
    head::strip_framing(&mut head.headers);
    head::address(&mut head, Version::HTTP_11);
    Ok((Admitted { admission, on_upgrade, at: Instant::now() }, Upgrade { kind, protocol, head, body }))
}

async fn ask(
    proxy: &Proxy,
    client: &Client,
    identity: &Identity,
    upgrade: Upgrade,
) -> Result<Reply, ProxyError> {
    let (mut reply, mut retry) = (ask_once(proxy, identity, upgrade.clone()).await?, LapseRetry::default());
    while let Reply::Declined(response) = &reply
        && let Some(identity) = retry.after(response.status(), proxy, client, identity).await
    {
        reply = Box::pin(ask_once(proxy, &identity, upgrade.clone())).await?;
    }
    Ok(reply)
}

/// Asks in SPDY where we translate, and otherwise as the client did.
async fn ask_once(proxy: &Proxy, identity: &Identity, upgrade: Upgrade) -> Result<Reply, ProxyError> {
    let Upgrade { kind, protocol, ref head, .. } = upgrade;
    let (_, query) = target::path_and_query(head);
    let count = |outcome: Translation| catalog::TRANSLATIONS.counter([outcome.label()]).increment(1);
    match translation::plan(kind, head, &query, proxy.settings.translate)
        .filter(|_| protocol == Protocol::WebSocket)
    {
        Some(Ok(plan)) => {
            let spdy = Upgrade {
                kind,
                protocol: Protocol::Spdy,
                head: plan.request(head),
                body: upgrade.body.clone(),
            };
            match takeover::ask(proxy, identity, spdy).await? {
                Reply::Switched { response, upstream, guard, .. } => {
                    let (response, dialect) = plan.response(response.headers()).ok_or_else(unasked)?;
                    count(Translation::Translated);
                    return Ok(Reply::Switched { response, dialect, upstream, guard });
                }
                Reply::Declined(response) if translation::may_refuse_spdy(&response) => {
                    count(Translation::SpdyRefused)
                }
                declined @ Reply::Declined(_) => return Ok(declined),
            }
        }
        Some(Err(why)) => count(why),
        None => {}
    }
    takeover::ask(proxy, identity, upgrade).await
}

/// Makes the client's response. A 101 also opens the session, which starts once that has been written.
fn answer(client: &Client, protocol: Protocol, admitted: Admitted, reply: Reply) -> Response<Body> {
    let Admitted { admission, on_upgrade, at } = admitted;
    match reply {
        Reply::Declined(mut response) => {
            head::strip_hop_by_hop(response.headers_mut());
            catalog::UPGRADES_REFUSED
                .counter([protocol.label(), catalog::status_class(response.status().as_u16())])
                .increment(1);
            response
        }
        Reply::Switched { response, dialect, upstream, guard } => {
            client.slot.prove(Proof::Granted);
            let handshake = Handshake { dialect, guard, requested_at: at };
            let session = Opened::new(admission, handshake);
            client.accept(Accepted { client: on_upgrade, upstream: *upstream, session });
            response.map(|()| Body::default())
        }
    }
}
