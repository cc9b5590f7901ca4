//! What the engine is told, and what it tells the rest of the process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::model::cause::Mishap;
use crate::model::{Reason, State, Tag, Waiting};
use crate::policy::Rule;
use crate::wire::Error;

#[derive(Clone, Debug)]
pub enum Control {
    /// End the session, and tell the client why.
    End(Reason),
    /// The operator's words, to tell the client if the session is then killed.
    KillReason(Box<str>),
    /// The session's policy rule from now on, which may be none.
    Rule(Option<Arc<Rule>>),
    Search(Search),
    Tag(Tag),
    /// Warn the user that the proxy stops after this long.
    ShutdownIn(Duration),
}

/// How the search for the command's process stands, which decides how the session leaves the runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// The command is to outlive its session.
    NotWanted,
    Pending,
    /// The process will be signalled. The runtime must leave it alone, since containerd 2 would kill it before it
    /// has read its input, and leave its children running.
    Found,
    /// The command should stop, but its process is not known. containerd 2 kills it if the connection just closes.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// There may be more to do at once.
    Again,
    /// Nothing to do until a leg wakes us or this time comes.
    Wait(Option<Instant>),
    Closed(Outcome),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The session has taken up a [`Control::Rule`].
    RuleTaken(Option<Arc<Rule>>),
    /// Without `--observe`, the session would have ended for this reason.
    Observed(Reason),
    PacingSuspended(PacingSuspension),
    /// One direction is relayed unread from here on.
    Unparsed(Error),
    /// A peer's frame has ended the session.
    Refused(Error),
    ResetWithheld,
    /// Blocked input is overdue, no probe reaches the client, and there is no room to read ahead.
    Undecided,
    LeftUpstream {
        /// The kubelet may be blocked, and nothing will free it.
        unguarded: bool,
        /// `None` unless the command may still be running.
        abandonment: Option<Abandonment>,
    },
}

/// Why the pacer has stopped holding input back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacingSuspension {
    /// Echoes are stuck behind output that the client is not reading.
    OutputBlocked,
    /// The peer has never echoed.
    NoEcho,
}

/// When a command that has lost its session may be hung up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abandonment {
    AtOnce,
    /// Its client has left input behind, which may still be on its way.
    AfterInput,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub reason: Reason,
    /// A policy rule set the deadline that ended it.
    pub by_rule: bool,
    /// The code in the status that we passed on or wrote.
    pub exit_code: Option<u8>,
    /// What the runtime's status reported in place of an exit code.
    pub runtime_failure: Option<Mishap>,
    /// The runtime said that the command is over. If not, the process may still be running.
    pub command_ended: bool,
    /// We wrote a failure where the client would have seen none.
    pub failure_reported: bool,
    /// The runtime was sent a GOAWAY or Close, ours or the client's, and not just a close.
    pub goodbye_sent: bool,
    /// Upstream, or a client with no status yet, went without a TLS close_notify.
    pub unclean: bool,
}

impl Outcome {
    pub fn unfinished(reason: Reason) -> Self {
        Self {
            reason,
            by_rule: false,
            exit_code: None,
            runtime_failure: None,
            command_ended: false,
            failure_reported: false,
            goodbye_sent: false,
            unclean: true,
        }
    }
}

/// A session as `hangup sessions` shows it.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub state: State,
    pub waiting: Waiting,
    pub last_payload: Instant,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub buffered: usize,
}

impl Progress {
    pub fn opening(now: Instant) -> Self {
        Self {
            state: State::Opening,
            waiting: Waiting::Streams,
            last_payload: now,
            bytes_in: 0,
            bytes_out: 0,
            buffered: 0,
        }
    }
}
