//! What the engine tells the rest of the process.

use std::time::Instant;

use super::pacer::Suspension;
use crate::model::{Reason, State, Waiting};
use crate::wire::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// There may be more to do at once.
    Again,
    /// Nothing to do until a leg wakes us or this time comes.
    Wait(Option<Instant>),
    Closed(Outcome),
}

/// Something to log or to count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Observed(Reason),
    Suspended(Suspension),
    Unparsed(Error),
    Refused(Error),
    ResetWithheld,
    /// Blocked input is overdue, no probe reaches the client, and there is no room to read on.
    Undecided,
    LeftUpstream(Departure),
}

/// How we left the kubelet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Departure {
    /// The kubelet may be blocked, and nothing will free it.
    pub unguarded: bool,
    /// `None` unless the command may still be running.
    pub abandonment: Option<Abandonment>,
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
    /// The runtime said that the command is over. If not, the process may still be running.
    pub command_ended: bool,
    /// We wrote a failure where the client would have seen none.
    pub failure_reported: bool,
    /// The runtime was sent a GOAWAY or Close, ours or the client's, and not just a close.
    pub goodbye_sent: bool,
    /// The kubelet, or a client with no status yet, went without a TLS close_notify.
    pub unclean: bool,
}

impl Outcome {
    pub fn unfinished(reason: Reason) -> Self {
        Self {
            reason,
            by_rule: false,
            exit_code: None,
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
