//! Lets the kubelet decide on an upgrade, and then asks the runtime ourselves. [`crate::takeover`] tells how.
//!
//! Whatever goes wrong before the runtime has our request, no command has started, so the kubelet is asked again
//! with no mark and relays the session.

use std::time::Duration;

use http::header::HOST;
use http::{Response, StatusCode};
use hyper::ext::ReasonPhrase;

use super::body::{Body, ProxyError};
use super::raw_target::target;
use super::upgrade_request::{Reply, Upgrade};
use super::{Proxy, head};
use crate::identity::Identity;
use crate::model::{Kind, TakeoverOutcome};
use crate::net::Socket;
use crate::takeover::{StreamUrl, Ticket};
use crate::telemetry::catalog;

/// The kubelet has just connected to the same address, so this runs out only if a firewall drops our SYN.
const DIAL_PATIENCE: Duration = Duration::from_secs(2);

pub async fn ask(proxy: &Proxy, identity: &Identity, upgrade: Upgrade) -> Result<Reply, ProxyError> {
    let Some(takeover) = proxy.guards.takeover() else {
        return upgrade.send_to_kubelet(proxy, identity).await;
    };
    let ticket = match can_be_marked(&upgrade) {
        true => takeover.ticket(identity.caller.name().is_some()).await,
        false => None,
    };
    if let Some(ticket) = ticket {
        if let Some(reply) = ask_marked(proxy, identity, &upgrade, ticket).await? {
            return Ok(reply);
        }
        return upgrade.send_to_kubelet(proxy, identity).await;
    }
    let reply = upgrade.send_to_kubelet(proxy, identity).await?;
    if let Reply::Switched { .. } = reply {
        catalog::TAKEOVERS.counter([TakeoverOutcome::Unmarked.label()]).increment(1);
    }
    Ok(reply)
}

/// The kubelet must give a marked request the answer that it would give the caller's own.
fn can_be_marked(upgrade: &Upgrade) -> bool {
    let headers = &upgrade.head.headers;
    let usual = upgrade.body.is_empty() && head::has_one_valid_host(headers) && !head::asks_to_close(headers);
    usual && upgrade.kind != Kind::Other
}

/// `None` if the kubelet is to be asked again.
async fn ask_marked(
    proxy: &Proxy,
    identity: &Identity,
    upgrade: &Upgrade,
    ticket: Ticket<'_>,
) -> Result<Option<Reply>, ProxyError> {
    let mut marked = upgrade.clone();
    marked.head.headers.insert(HOST, ticket.host());
    let (outcome, reply) = match marked.send_to_kubelet(proxy, identity).await? {
        Reply::Declined(response) if is_spoiled(&response) => match ticket.url() {
            Some(url) => ask_runtime(proxy, upgrade, url).await?,
            None => (Some(TakeoverOutcome::CopyLost), None),
        },
        reply @ Reply::Declined(_) => (None, Some(reply)),
        // A kubelet that translates makes a request of its own, and an absolute target outranks `Host`. The
        // caller chooses both, and must not be able to turn the takeover off for the node.
        reply @ Reply::Switched { dialect, .. } => {
            let lost_its_mark =
                dialect.kubelet_may_end_websocket() || target::carried(&upgrade.head).is_some();
            (
                Some(if lost_its_mark { TakeoverOutcome::Unmarked } else { TakeoverOutcome::Missed }),
                Some(reply),
            )
        }
    };
    ticket.settle(outcome);
    Ok(reply)
}

/// Go's server gives the cause in its status line, which tells this 400 from a refusal of the protocol.
fn is_spoiled(response: &Response<Body>) -> bool {
    let phrase = response.extensions().get::<ReasonPhrase>();
    response.status() == StatusCode::BAD_REQUEST
        && phrase.is_some_and(|phrase| phrase.as_bytes().ends_with(b"malformed Host header"))
}

async fn ask_runtime(
    proxy: &Proxy,
    upgrade: &Upgrade,
    url: StreamUrl,
) -> Result<(Option<TakeoverOutcome>, Option<Reply>), ProxyError> {
    let dial = Socket::connect(url.address, proxy.settings.dead_peer, None);
    let Ok(Ok(socket)) = tokio::time::timeout(DIAL_PATIENCE, dial).await else {
        return Ok((Some(TakeoverOutcome::RuntimeFailed), None));
    };
    let mut upgrade = upgrade.clone();
    upgrade.head.uri = url.path.into();
    head::strip_credentials(&mut upgrade.head.headers);
    Ok(match upgrade.send_to_runtime(socket).await? {
        reply @ Reply::Switched { .. } => (Some(TakeoverOutcome::TakenOver), Some(reply)),
        // The token has expired, or the runtime has restarted on the same port.
        Reply::Declined(response) if response.status() == StatusCode::NOT_FOUND => {
            (Some(TakeoverOutcome::RuntimeFailed), None)
        }
        reply @ Reply::Declined(_) => (None, Some(reply)),
    })
}
