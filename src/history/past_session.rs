//! One session, as its audit lines tell it.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::model::cause;

/// The causes that no line has.
const STILL_OPEN: &str = "open";
const UNKNOWN: &str = "unknown";

/// The fields of an audit line that a [`PastSession`] is made from.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StoredLine {
    pub version: u32,
    pub time: Timestamp,
    pub event: String,
    pub id: u64,
    pub node: String,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub kind: String,
    pub tty: bool,
    pub caller: Option<String>,
    pub auth: String,
    pub via: String,
    pub claimed_address: Option<String>,
    pub claimed_user_agent: Option<String>,
    pub rule: Option<String>,
    pub setup_seconds: f64,
    pub cause: Option<String>,
    pub exit_code: Option<u8>,
    pub killed_by: Option<String>,
    pub kill_reason: Option<String>,
    pub duration_seconds: f64,
}

/// Also the JSON of `hangup history`, which `docs/history.md` describes. Fields may be added but never changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PastSession {
    pub id: u64,
    pub node: String,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub kind: String,
    pub tty: bool,
    pub start: Timestamp,
    pub end: Option<Timestamp>,
    pub cause: String,
    /// The cause in words. It names no user, since it also goes into an Event.
    pub explanation: String,
    pub exit_code: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub killed_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kill_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    pub caller: Option<String>,
    pub auth: String,
    pub via: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claimed_address: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claimed_user_agent: Option<String>,
    pub setup_seconds: f64,
    /// Only the apiserver's audit log gives this and `users`.
    #[serde(rename = "match", skip_serializing_if = "Option::is_none")]
    pub matched: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub users: Vec<ApiUser>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ApiUser {
    pub user: String,
    #[serde(rename = "as")]
    pub impersonating: Option<String>,
}

impl std::fmt::Display for ApiUser {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.user)?;
        self.impersonating.iter().try_for_each(|other| write!(formatter, " as {other}"))
    }
}

impl From<StoredLine> for PastSession {
    /// A line with no cause gives a session that is still open.
    fn from(line: StoredLine) -> Self {
        let mut session = Self {
            id: line.id,
            node: line.node,
            namespace: line.namespace,
            pod: line.pod,
            container: line.container,
            kind: line.kind,
            tty: line.tty,
            start: earlier(line.time, line.duration_seconds),
            cause: STILL_OPEN.into(),
            explanation: "still open".into(),
            exit_code: line.exit_code,
            killed_by: line.killed_by,
            kill_reason: line.kill_reason,
            rule: line.rule,
            caller: line.caller,
            auth: line.auth,
            via: line.via,
            claimed_address: line.claimed_address,
            claimed_user_agent: line.claimed_user_agent,
            setup_seconds: line.setup_seconds,
            ..Self::default()
        };
        if let Some(cause) = line.cause {
            session.end_at(line.time, cause);
        }
        session
    }
}

impl PastSession {
    pub fn end_at(&mut self, end: Timestamp, cause: String) {
        self.explanation = cause::in_words(&cause, &self.kind, self.exit_code);
        self.explanation.extend(self.kill_reason.iter().map(|reason| format!(": {reason}")));
        (self.end, self.cause) = (Some(end.max(self.start)), cause);
    }

    pub fn end_unrecorded(&mut self) {
        (self.cause, self.explanation) = (UNKNOWN.into(), "its end was not recorded".into());
    }

    /// When its request reached the node.
    pub fn requested(&self) -> Timestamp {
        earlier(self.start, self.setup_seconds)
    }
}

fn earlier(time: Timestamp, seconds: f64) -> Timestamp {
    SignedDuration::try_from_secs_f64(seconds).and_then(|span| time.checked_sub(span)).unwrap_or(time)
}
