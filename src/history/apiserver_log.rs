//! Reads from an apiserver's audit log who asked for a session in a pod, and who deleted one.

use std::collections::{HashMap, HashSet};
use std::io::Read;

use anyhow::ensure;
use jiff::Timestamp;
use serde::Deserialize;

use super::past_session::{ApiUser, PastSession};
use super::reader::each_text_line;
use crate::file::without_bom;
use crate::model::text::printable;

/// A namespace, and a pod's name.
pub type PodName = (String, String);

/// What the logs say of the pods that had sessions. It grows only with the requests for those pods.
pub struct ApiserverLog {
    pods: HashSet<PodName>,
    /// A client may choose its request's audit id, so the time is part of the key.
    requests: HashMap<(String, Timestamp), LoggedRequest>,
}

pub struct LoggedRequest {
    pub pod: PodName,
    pub received: Timestamp,
    pub completed: Option<Timestamp>,
    pub asker: Asker,
    refused: bool,
}

/// Who asked for what. Two requests with the same one can be told apart only by their times.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Asker {
    pub user: ApiUser,
    /// A session's kind, or [`DELETE`].
    pub action: String,
    pub tty: bool,
    pub container: Option<String>,
    pub address: Option<String>,
    pub user_agent: Option<String>,
}

pub const DELETE: &str = "delete";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ApiserverEvent {
    #[serde(rename = "auditID")]
    audit_id: String,
    stage: String,
    verb: String,
    #[serde(rename = "requestURI")]
    request_uri: String,
    user: EventUser,
    impersonated_user: Option<EventUser>,
    #[serde(rename = "sourceIPs")]
    source_ips: Vec<String>,
    user_agent: Option<String>,
    object_ref: EventObject,
    response_status: EventStatus,
    request_received_timestamp: Timestamp,
    stage_timestamp: Timestamp,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EventUser {
    username: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EventObject {
    resource: String,
    namespace: String,
    name: String,
    subresource: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EventStatus {
    code: u16,
}

impl ApiserverLog {
    pub fn about(sessions: &[PastSession]) -> Self {
        let pods = sessions.iter().map(|session| (session.namespace.clone(), session.pod.clone())).collect();
        Self { pods, requests: HashMap::new() }
    }

    /// Lines that are no events are passed over, since a log may be cut at any byte.
    pub fn read(&mut self, log: impl Read) -> anyhow::Result<()> {
        let (mut lines, mut is_audit_log) = (0, false);
        each_text_line(log, |line| {
            lines += 1;
            // Most of a log is about other things, and this is far cheaper than parsing it.
            let Ok(line) = str::from_utf8(without_bom(line)) else { return };
            if (!is_audit_log || line.contains(r#""pods""#))
                && let Ok(event) = serde_json::from_str::<ApiserverEvent>(line)
            {
                is_audit_log |= !event.audit_id.is_empty();
                self.add(event);
            }
        })?;
        ensure!(is_audit_log || lines == 0, "it is not an apiserver's audit log, with one JSON event a line");
        Ok(())
    }

    /// The requests that were not refused, oldest first.
    pub fn into_requests(self) -> Vec<LoggedRequest> {
        let mut requests = Vec::from_iter(self.requests.into_values().filter(|request| !request.refused));
        requests.sort_unstable_by_key(|request| request.received);
        requests
    }

    /// The apiserver logs a request at several stages, and only a later one shows a refusal.
    fn add(&mut self, event: ApiserverEvent) {
        let EventObject { resource, namespace, name, subresource } = event.object_ref;
        let query = event.request_uri.split_once('?').map_or("", |(_, query)| query);
        let value = |name| form_urlencoded::parse(query.as_bytes()).find(|it| it.0 == name).map(|it| it.1);
        let action = match (event.verb.as_str(), subresource.as_str()) {
            (_, "exec" | "attach" | "portforward") => &subresource,
            ("delete", "") | ("create", "eviction") if value("dryRun").is_none() => DELETE,
            _ => return,
        };
        let pod = (namespace, name);
        if resource != "pods" || !self.pods.contains(&pod) {
            return;
        }
        let received = event.request_received_timestamp;
        let request = self.requests.entry((event.audit_id, received)).or_insert_with(|| {
            let asker = Asker {
                user: ApiUser { user: printable(&event.user.username), impersonating: None },
                action: action.into(),
                // The apiserver takes any other value for true.
                tty: value("tty").is_some_and(|tty| tty != "0" && !tty.eq_ignore_ascii_case("false")),
                container: value("container").filter(|name| !name.is_empty()).map(Into::into),
                address: event.source_ips.last().cloned(),
                user_agent: event.user_agent.as_deref().map(printable),
            };
            LoggedRequest { pod, received, completed: None, asker, refused: false }
        });
        // The first stage is logged before the apiserver has looked at impersonation.
        if let Some(other) = event.impersonated_user {
            request.asker.user.impersonating = Some(printable(&other.username));
        }
        request.refused |= event.response_status.code >= 400;
        if event.stage == "ResponseComplete" {
            request.completed = Some(event.stage_timestamp);
        }
    }
}
