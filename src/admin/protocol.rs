//! What is said on the admin socket: one line of JSON each way.
//!
//! Two releases meet here during every upgrade, so fields may be added but never changed.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::model::{Guard, KillNote, Waiting};
use crate::session::{Handle, LogHandle};

pub const VERSION: u32 = 1;
pub const MAX_REQUEST: u64 = 256 << 10;
/// As many as fit in a request with room to spare.
pub const MAX_IDS: usize = 8192;

#[derive(Serialize, Deserialize)]
pub struct Versioned<T> {
    pub version: u32,
    #[serde(flatten)]
    pub body: T,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    Sessions,
    Kill {
        ids: Vec<u64>,
        hang_up: bool,
        #[serde(flatten)]
        note: KillNote,
    },
    Status,
    Takeover(Addresses),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Sessions(Vec<Session>),
    Ended(Vec<Ended>),
    Status(Box<ProcessStatus>),
    /// Which sockets come with this message, in this order.
    Sockets {
        listen: bool,
        metrics: bool,
    },
    Error(String),
}

/// A session that was killed.
#[derive(Serialize, Deserialize)]
pub struct Ended {
    pub id: u64,
    /// Absent for a port-forward and a followed log.
    pub command: Option<CommandStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct CommandStatus {
    pub stopped: bool,
    /// Why the command may run on. Absent if it was stopped.
    pub why: Option<String>,
}

impl CommandStatus {
    pub fn describe(&self) -> String {
        self.why
            .as_ref()
            .map_or("its command was stopped".into(), |why| format!("its command may run on: {why}"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    pub listen: SocketAddr,
    pub upstream: SocketAddr,
    pub metrics: SocketAddr,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ProcessStatus {
    pub addresses: Addresses,
    pub draining: bool,
    /// Why traffic sent to the process would not work. With `refused`, this is its `detail`.
    pub not_ready: Option<String>,
    /// Absent without `--redirect`.
    pub redirect_active: Option<bool>,
    /// Absent from 0.2.0, which may answer during an upgrade.
    pub handling: Option<Handling>,
    /// hangup's version.
    pub release: String,
    /// `--observe`.
    pub observing: bool,
    /// How the kubelet comes to trust it: `auto`, `setup` or `flags`.
    pub trust: Option<String>,
    pub refused: Option<StockRefusal>,
}

/// Why a process leaves its node stock on purpose.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StockRefusal {
    /// As in `hangup_auto_trust_refused`.
    pub cause: String,
    pub detail: String,
    pub fix: String,
}

/// How a process treats a new session.
#[derive(Clone, Serialize, Deserialize)]
pub struct Handling {
    /// As in `hangup_guard`.
    pub guard: String,
    /// Why sessions are not taken over.
    pub guard_obstacle: Option<String>,
    /// Why the backstop cannot free stranded sockets.
    pub backstop_obstacle: Option<String>,
    pub translates: bool,
}

/// Also the JSON of `hangup sessions`, which `docs/audit.md` describes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    pub id: u64,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub kind: String,
    pub protocol: String,
    pub tty: bool,
    pub caller: Option<String>,
    pub auth: String,
    pub peer: SocketAddr,
    pub via: String,
    pub claimed_address: Option<String>,
    pub claimed_user_agent: Option<String>,
    pub translated: bool,
    pub guard: String,
    pub state: String,
    pub waiting: String,
    pub age_seconds: f64,
    pub idle_seconds: f64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// The session's proxy has been told to stop, and will end the session at `--drain-timeout`.
    pub process_draining: bool,
    /// The policy rule that applies to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// The command line's first 256 characters. `hangup sessions` prints it only with `--show-command`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
}

impl Session {
    pub const LOG_KIND: &str = "logs";

    /// `pod` is `NAME` or `NAMESPACE/NAME`.
    pub fn is_in_pod(&self, pod: &str) -> bool {
        match pod.split_once('/') {
            Some((namespace, name)) => self.namespace == namespace && self.pod == name,
            None => self.pod == pod,
        }
    }

    pub fn new(session: &Handle, process_draining: bool) -> Self {
        let Handle { id, about, handshake, opened, .. } = session;
        let (target, progress) = (&about.target, session.progress());
        Self {
            id: *id,
            namespace: target.namespace.clone(),
            pod: target.pod.clone(),
            container: target.container.clone(),
            kind: target.kind.label().into(),
            protocol: handshake.dialect.protocol.label().into(),
            tty: target.tty,
            caller: about.caller.name().map(Into::into),
            auth: about.caller.auth().into(),
            peer: about.peer,
            via: about.via.label().into(),
            claimed_address: about.claims.address.clone(),
            claimed_user_agent: about.claims.user_agent.clone(),
            translated: handshake.dialect.translated,
            guard: handshake.guard.label().into(),
            state: progress.state.label().into(),
            waiting: progress.waiting.label().into(),
            age_seconds: opened.elapsed().as_millis() as f64 / 1000.0,
            idle_seconds: progress.last_payload.elapsed().as_millis() as f64 / 1000.0,
            bytes_in: progress.bytes_in,
            bytes_out: progress.bytes_out,
            process_draining,
            rule: session.rule_name(),
            command: Some(crate::model::text::printable(&target.command.join(" "))),
        }
    }

    /// Its states are its own, so that no release's audit takes a log for a session that holds a stream.
    pub fn of_log(log: &LogHandle, process_draining: bool) -> Self {
        let (about, progress) = (&log.about, *log.progress());
        Self {
            id: log.id,
            namespace: about.target.namespace.clone(),
            pod: about.target.pod.clone(),
            container: about.target.container.clone(),
            kind: Self::LOG_KIND.into(),
            protocol: "http".into(),
            tty: false,
            caller: about.caller.name().map(Into::into),
            auth: about.caller.auth().into(),
            peer: about.peer,
            via: about.via.label().into(),
            claimed_address: about.claims.address.clone(),
            claimed_user_agent: about.claims.user_agent.clone(),
            translated: false,
            guard: Guard::None.label().into(),
            state: if progress.resuming { "resuming" } else { "following" }.into(),
            waiting: if progress.blocked { Waiting::ClientRead } else { Waiting::Payload }.label().into(),
            age_seconds: log.opened.elapsed().as_millis() as f64 / 1000.0,
            idle_seconds: progress.last_payload.elapsed().as_millis() as f64 / 1000.0,
            bytes_in: 0,
            bytes_out: progress.bytes_out,
            process_draining,
            rule: None,
            command: Some(String::new()),
        }
    }
}

pub fn encode(body: impl Serialize) -> serde_json::Result<String> {
    Ok(serde_json::to_string(&Versioned { version: VERSION, body })? + "\n")
}

pub fn decode<T: serde::de::DeserializeOwned>(line: &[u8]) -> Result<T, String> {
    let malformed = |error| format!("not a message of hangup's: {error}");
    match serde_json::from_slice::<Versioned<()>>(line).map_err(malformed)?.version {
        VERSION => {
            serde_json::from_slice::<Versioned<T>>(line).map(|message| message.body).map_err(malformed)
        }
        other => Err(format!("the other side speaks version {other}, and this hangup version {VERSION}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_version_1_with_fields_it_does_not_know() {
        let line = br#"{"version":1,"request":"takeover","listen":"[::]:1","upstream":"127.0.0.1:2","metrics":"127.0.0.1:3","later":1}"#;
        assert!(matches!(decode(line), Ok(Request::Takeover(addresses)) if addresses.upstream.port() == 2));
        let line = br#"{"version":1,"sockets":{"listen":true,"metrics":false,"later":1}}"#;
        assert!(matches!(decode(line), Ok(Response::Sockets { listen: true, metrics: false })));
    }

    #[test]
    fn reads_the_status_of_the_last_release() {
        let line = br#"{"version":1,"status":{"addresses":{"listen":"[::]:1","upstream":"[::1]:2","metrics":"[::1]:3"},"draining":false,"not_ready":"why","redirect_active":false,"guarding":null,"release":"0.2.0","observing":false,"trust":null,"refused":null}}"#;
        let Ok(Response::Status(process)) = decode(line) else { panic!("not read") };
        assert!(process.handling.is_none() && process.not_ready.is_some());
    }

    #[test]
    fn reads_a_kill_of_the_last_release() {
        let line = br#"{"version":1,"request":"kill","ids":[1],"hang_up":false}"#;
        assert!(matches!(decode(line), Ok(Request::Kill { note: KillNote { kill_reason: None, .. }, .. })));
    }

    #[test]
    fn names_a_version_that_it_does_not_speak() {
        let error = decode::<Request>(br#"{"version":2,"request":"new"}"#).err().unwrap();
        assert!(error.contains("version 2"), "{error}");
    }
}
