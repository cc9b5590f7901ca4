//! What sessions ask of the backstop, which looks at the kubelet's sockets on a thread of its own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::engine::{LeftBehind, Reach};
use super::mailbox::Mailbox;

/// The queue needs no limit of its own: a session has one [`Look`] in it at most, and one [`Left`].
#[derive(Clone)]
pub struct Backstop {
    pub errands: Sender<Errand>,
    pub reach: Reach,
}

pub enum Errand {
    Look(Look),
    /// Follows every session that has asked for a look.
    Left(Left),
    /// No session is left. End when their sockets have been seen to.
    Settle,
}

/// Asks which of the kubelet's sockets has kept pace with a session's input.
pub struct Look {
    pub session: u64,
    pub mailbox: Arc<Mailbox>,
    /// The two ends of the session's connection to the kubelet.
    pub local: SocketAddr,
    pub kubelet: SocketAddr,
    /// Stream bytes, without TLS, that have followed the 101.
    pub sent: u64,
    /// How much chance went into `sent` since the last look.
    pub bits: u32,
}

/// A session has closed its connection to the kubelet.
pub struct Left {
    pub session: u64,
    /// `None` if it ended too abruptly to say.
    pub sent: Option<u64>,
    pub left_behind: LeftBehind,
    /// The kubelet may be blocked, and the session knows of no socket that we could free.
    pub unguarded: bool,
}
