//! Tells a pod's own users of each abnormal end, as a Kubernetes Event.
//!
//! This is the far end of a spool of `close` lines, on that spool's thread. So no session waits for the apiserver,
//! and nothing is asked of it before the first Event.

mod limiter;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::blocking::{executor, within};
use crate::history::{PastSession, StoredLine};
use crate::model::text;
use crate::telemetry::catalog;
use limiter::EventLimiter;

const TIMEOUT: Duration = Duration::from_secs(10);
/// An Event's name may have 253 characters.
const MAX_NAME_PREFIX: usize = 200;

#[derive(Default)]
pub struct EventPoster {
    limiter: EventLimiter,
    connection: Option<(Runtime, kube::Client)>,
    failing: bool,
}

impl EventPoster {
    fn report(&mut self, session: &PastSession) {
        if !self.limiter.admit(&session.namespace, &session.pod, &session.cause, Instant::now()) {
            return catalog::EVENTS.counter(["limited"]).increment(1);
        }
        let posted = self.post(session);
        catalog::EVENTS.counter([if posted.is_ok() { "sent" } else { "failed" }]).increment(1);
        if let Err(error) = posted.as_ref()
            && !self.failing
        {
            tracing::warn!(error = text::printable(&format!("{error:#}")), "cannot create an Event");
        }
        self.failing = posted.is_err();
    }

    fn post(&mut self, session: &PastSession) -> anyhow::Result<()> {
        let (executor, client) = match &mut self.connection {
            Some(connection) => connection,
            absent => absent.insert(connect()?),
        };
        let namespace = String::from_iter(form_urlencoded::byte_serialize(session.namespace.as_bytes()));
        let request = http::Request::post(format!("/api/v1/namespaces/{namespace}/events"))
            .header(http::header::CONTENT_TYPE, "application/json")
            .body(event(session).to_string().into_bytes())?;
        executor.block_on(within(TIMEOUT, async {
            match client.request_text(request).await {
                Err(kube::Error::Api(status)) => Err(anyhow!(status.message)),
                other => Ok(other.map(drop)?),
            }
        }))
    }
}

fn connect() -> anyhow::Result<(Runtime, kube::Client)> {
    let mut config = kube::Config::incluster().context("the pod has no service account")?;
    config.default_retry = false;
    // Nothing runs between two Events, so nothing would notice that an idle connection has been closed.
    config.headers.push((http::header::CONNECTION, http::HeaderValue::from_static("close")));
    let executor = executor()?;
    let client = executor.block_on(async { kube::Client::try_from(config) })?;
    Ok((executor, client))
}

/// Whoever may view the namespace reads this, so it has no command, user or address.
fn event(session: &PastSession) -> Value {
    let PastSession { id, node, namespace, pod, container, kind, start, explanation, .. } = session;
    let capitalized = |word: &str| {
        let mut letters = word.chars();
        String::from_iter(letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters))
    };
    let place = if container.is_empty() { String::new() } else { format!(" in container {container}") };
    let rule = session.rule.as_ref().map(|rule| format!(", policy rule {rule}")).unwrap_or_default();
    let end = session.end.map(|end| format!("{end:.0}"));
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": format!("{}.{id:x}", &pod[..pod.floor_char_boundary(MAX_NAME_PREFIX)])},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": pod},
        "type": "Warning",
        "reason": format!("Session{}", String::from_iter(session.cause.split('_').map(capitalized))),
        "message": format!("The {kind}{place} that began at {start:.0} ended: {explanation} (session {id}{rule})"),
        "source": {"component": "hangup", "host": node},
        "firstTimestamp": end,
        "lastTimestamp": end,
        "count": 1,
    })
}

impl Write for EventPoster {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        for line in
            serde_json::Deserializer::from_slice(lines).into_iter::<StoredLine>().map_while(Result::ok)
        {
            self.report(&line.into());
        }
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_has_the_cause_and_nothing_of_the_caller_or_the_command() {
        let line = json!({
            "id": 255, "time": "2026-01-02T03:04:05.6Z", "duration_seconds": 60.0, "cause": "killed",
            "kill_reason": "maintenance", "kind": "exec", "namespace": "dev", "pod": "web", "container": "main",
            "killed_by": "SECRET", "caller": "SECRET", "claimed_address": "SECRET", "command": ["SECRET"],
        });
        let event = event(&serde_json::from_value::<StoredLine>(line).unwrap().into());
        assert_eq!(
            (&event["reason"], &event["metadata"]["name"]),
            (&json!("SessionKilled"), &json!("web.ff"))
        );
        let message = "The exec in container main that began at 2026-01-02T03:03:05Z ended: \
            the session was killed by the node's operator: maintenance (session 255)";
        assert_eq!(event["message"], message);
        assert!(!event.to_string().contains("SECRET"));
    }
}
