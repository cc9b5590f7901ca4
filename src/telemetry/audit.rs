//! One JSON line for each event of a session, and for `/run`. `docs/audit.md` describes the format.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Spool, abnormal};
use crate::model::cause::{self, Mishap};
use crate::model::{About, KillNote, Kind, lock};

/// Fields may be added within a version, but never removed or given a new meaning.
pub const VERSION: u32 = 1;

/// The audit log. The default value writes nothing.
#[derive(Clone, Default)]
pub struct Audit {
    pub spool: Option<Spool>,
    /// Command arguments often hold secrets, so they are left out unless asked for.
    pub commands: bool,
    pub node: Arc<str>,
    /// It gets only the lines of sessions, so that a stranger's refused requests cannot push those out.
    pub history: Option<KeptLines>,
    /// It gets the `close` line of each abnormal end.
    pub events: Option<Spool>,
}

#[derive(Clone)]
pub struct KeptLines {
    pub spool: Spool,
    pub open: OpenLines,
}

/// The `open` line of each session that has not closed, by its id.
pub type OpenLines = Arc<Mutex<BTreeMap<u64, Arc<[u8]>>>>;

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum AuditEvent {
    Open {
        id: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        rule: Option<String>,
        setup_seconds: f64,
    },
    Close {
        id: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        rule: Option<String>,
        reason: &'static str,
        cause: &'static str,
        #[serde(flatten)]
        kill: Option<KillNote>,
        exit_code: Option<u8>,
        failure_reported: bool,
        process_may_be_running: bool,
        goodbye_sent: bool,
        unclean: bool,
        translated: bool,
        guard: &'static str,
        resets_withheld: u64,
        bytes_in: u64,
        bytes_out: u64,
        duration_seconds: f64,
    },
    /// Only where a command was to be hung up. It can come before or after the session's `close`.
    Abandoned {
        id: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        rule: Option<String>,
        outcome: &'static str,
        pid: Option<u32>,
        why: Option<String>,
    },
    Refused {
        /// `kubelet`, `client_lost`, or the cause of a refusal of our own.
        reason: &'static str,
        status: Option<u16>,
    },
    Run {
        status: Option<u16>,
    },
}

#[derive(Serialize)]
struct AuditLogLine<'a> {
    version: u32,
    time: Timestamp,
    #[serde(flatten)]
    event: &'a AuditEvent,
    node: &'a str,
    caller: Option<&'a str>,
    auth: &'static str,
    peer: SocketAddr,
    via: &'static str,
    claimed_address: Option<&'a str>,
    claimed_user_agent: Option<&'a str>,
    kind: &'static str,
    protocol: &'static str,
    namespace: &'a str,
    pod: &'a str,
    container: &'a str,
    tty: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    command: Option<&'a [String]>,
}

impl Audit {
    pub fn write(&self, about: &About, protocol: &'static str, event: AuditEvent) {
        let target = &about.target;
        let line = AuditLogLine {
            version: VERSION,
            time: Timestamp::now(),
            event: &event,
            node: &self.node,
            caller: about.caller.name(),
            auth: about.caller.auth(),
            peer: about.peer,
            via: about.via.label(),
            claimed_address: about.claims.address.as_deref(),
            claimed_user_agent: about.claims.user_agent.as_deref(),
            kind: target.kind.label(),
            protocol,
            namespace: &target.namespace,
            pod: &target.pod,
            container: &target.container,
            tty: target.tty,
            command: self.commands.then_some(&target.command),
        };
        self.distribute(&line, &event, &target.namespace, line.kind);
    }

    /// Closes a session of a process that has crashed. `open` is the session's `open` line.
    pub fn write_crash(&self, id: u64, open: &[u8], start: Timestamp, end: Timestamp) {
        let Ok(mut line) = serde_json::from_slice::<Map<String, Value>>(open) else { return };
        let text = |name| line.get(name).and_then(Value::as_str).unwrap_or_default().to_owned();
        let (namespace, kind) = (text("namespace"), text("kind"));
        let event = AuditEvent::Close {
            id,
            rule: None,
            reason: Mishap::Crashed.label(),
            cause: Mishap::Crashed.label(),
            kill: None,
            exit_code: None,
            failure_reported: false,
            process_may_be_running: kind.parse().is_ok_and(Kind::runs_command),
            goodbye_sent: false,
            unclean: true,
            translated: false,
            guard: "unknown",
            resets_withheld: 0,
            bytes_in: 0,
            bytes_out: 0,
            duration_seconds: end.duration_since(start).as_secs_f64(),
        };
        if let Value::Object(fields) = json!(event) {
            line.extend(fields);
        }
        line.insert("time".into(), json!(end));
        self.distribute(&line, &event, &namespace, &kind);
    }

    fn distribute(&self, line: &impl Serialize, event: &AuditEvent, namespace: &str, kind: &str) {
        let mut bytes = Vec::with_capacity(1024);
        if serde_json::to_writer(&mut bytes, line).is_err() {
            return;
        }
        bytes.push(b'\n');
        self.spool.iter().for_each(|spool| spool.push(&bytes));
        if let AuditEvent::Close { cause, exit_code, .. } = *event
            && cause::is_abnormal(cause, kind, exit_code)
        {
            abnormal::count(namespace, cause);
            self.events.iter().for_each(|spool| spool.push(&bytes));
        }
        let Some(KeptLines { spool, open }) = &self.history else { return };
        match event {
            AuditEvent::Open { id, .. } => drop(lock(open).insert(*id, bytes[..].into())),
            AuditEvent::Close { id, .. } => drop(lock(open).remove(id)),
            AuditEvent::Abandoned { .. } => {}
            AuditEvent::Refused { .. } | AuditEvent::Run { .. } => return,
        }
        spool.push(&bytes);
    }

    pub fn spools(&self) -> impl Iterator<Item = &Spool> {
        self.spool.iter().chain(self.history.as_ref().map(|history| &history.spool)).chain(&self.events)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::{Caller, Target, Via};

    #[test]
    fn the_docs_list_each_field_once() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let spool = Spool::start("audit", file.reopen().unwrap()).unwrap();
        let audit = Audit { spool: Some(spool.clone()), commands: true, ..Audit::default() };
        let (target, peer) = (Target::parse("", ""), ([127, 0, 0, 1], 1).into());
        let about =
            About { target, caller: Caller::Token, peer, via: Via::Direct, claims: Default::default() };
        let rule = || Some(String::new());
        let close = AuditEvent::Close {
            id: 0,
            rule: rule(),
            reason: "",
            cause: "",
            kill: Some(KillNote::default()),
            exit_code: None,
            failure_reported: false,
            process_may_be_running: false,
            goodbye_sent: false,
            unclean: false,
            translated: false,
            guard: "",
            resets_withheld: 0,
            bytes_in: 0,
            bytes_out: 0,
            duration_seconds: 0.0,
        };
        for event in [
            AuditEvent::Open { id: 0, rule: rule(), setup_seconds: 0.0 },
            close,
            AuditEvent::Abandoned { id: 0, rule: rule(), outcome: "", pid: None, why: None },
            AuditEvent::Refused { reason: "", status: None },
            AuditEvent::Run { status: None },
        ] {
            audit.write(&about, "", event);
        }
        spool.flush(Duration::from_secs(60));
        let lines = std::fs::read_to_string(file).unwrap();
        let written: Map<_, _> = lines
            .lines()
            .flat_map(|line| serde_json::from_str::<Map<String, Value>>(line).unwrap())
            .collect();
        let mut written: Vec<_> = written.keys().collect();

        let table =
            include_str!("../../docs/audit.md").split("\n\n").find(|it| it.starts_with("| Event")).unwrap();
        let cells = table.lines().filter_map(|row| row.split('|').nth(2));
        let mut listed: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
        written.sort();
        listed.sort();
        assert_eq!(written, listed);
    }
}
