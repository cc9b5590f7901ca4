//! One JSON line for each event of a session, and for `/run`. `docs/audit.md` describes the format.

use std::net::SocketAddr;

use serde::Serialize;

use super::Spool;
use crate::model::About;

/// Fields may be added within a version, but never removed or given a new meaning.
const VERSION: u32 = 1;

/// The audit log. The default value writes nothing.
#[derive(Clone, Default)]
pub struct Audit {
    pub spool: Option<Spool>,
    /// Command arguments often hold secrets, so they are left out unless asked for.
    pub commands: bool,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum AuditEvent {
    Open {
        id: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        rule: Option<String>,
    },
    Close {
        id: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        rule: Option<String>,
        reason: &'static str,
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
    time: jiff::Timestamp,
    #[serde(flatten)]
    event: AuditEvent,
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
        let Some(spool) = &self.spool else { return };
        let target = &about.target;
        let line = AuditLogLine {
            version: VERSION,
            time: jiff::Timestamp::now(),
            event,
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
        let mut bytes = Vec::with_capacity(512);
        if serde_json::to_writer(&mut bytes, &line).is_ok() {
            bytes.push(b'\n');
            spool.push(&bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::{Map, Value};

    use super::*;
    use crate::model::{Caller, Target, Via};

    #[test]
    fn the_docs_list_each_field_once() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let spool = Spool::start("audit", file.reopen().unwrap()).unwrap();
        let audit = Audit { spool: Some(spool.clone()), commands: true };
        let (target, peer) = (Target::parse("", ""), ([127, 0, 0, 1], 1).into());
        let about =
            About { target, caller: Caller::Token, peer, via: Via::Direct, claims: Default::default() };
        let rule = || Some(String::new());
        let close = AuditEvent::Close {
            id: 0,
            rule: rule(),
            reason: "",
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
            AuditEvent::Open { id: 0, rule: rule() },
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
