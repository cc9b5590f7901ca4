//! A snapshot of a session's traffic, which is all that the lifecycle, the deadlines and the features know of it.

use std::time::Instant;

use super::leg::End;
use crate::model::{State, Waiting};

#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub now: Instant,
    pub state: State,
    /// From the client to upstream.
    pub input: Direction,
    pub output: Direction,
    pub streams: StreamSetup,
    /// We can still tell the frames apart in both directions.
    pub parsed: bool,
    pub websocket_pings: WebSocketPings,
    pub command_end: CommandEnd,
    pub withheld: Withheld,
}

/// One direction of a session: its source, and the bytes on their way from that source.
#[derive(Clone, Copy, Debug)]
pub struct Direction {
    pub source: Source,
    /// The source has sent GOAWAY or Close. Its connection may well be open.
    pub said_goodbye: bool,
    pub flow: Flow,
    /// Bytes that were read before the destination had room for them.
    pub read_ahead: usize,
    /// Since when the destination's socket has refused more.
    pub full_since: Option<Instant>,
    pub last_write: Instant,
}

/// Whether more can come from a peer.
///
/// ```text
/// Open -> HungUp -> Buffered -> Exhausted      (any step can be skipped)
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Open,
    /// The peer has hung up, and the kernel still holds some of what it sent.
    HungUp(End),
    /// The peer has hung up, and its last bytes are among those read ahead.
    Buffered(End),
    /// The pump has seen everything that the peer will ever send.
    Exhausted(End),
}

/// Where the bytes for the destination are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Nothing waits.
    Clear,
    /// Some are about to be written.
    Queued,
    /// The kernel has them all, but the destination's receive window is closed.
    InKernel,
    /// Some wait with us, because the destination has no room or the gate holds them back.
    Blocked,
    /// The destination takes nothing any more.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamSetup {
    Awaited,
    /// We have asked for the streams of a translated session, and the runtime has yet to accept them.
    Requested,
    Done,
    /// Output is relayed unread, so we cannot know of streams or a status.
    Unknown,
}

/// Whether a client whose WebSocket we translate has sent a Ping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WebSocketPings {
    Untranslated,
    NoneYet,
    Seen,
}

/// What the runtime has said about the command's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandEnd {
    Awaited,
    /// It sent GOAWAY or Close where a status was due, or in answer to one of ours. The command may still run.
    OnlyGoodbye,
    /// It sent a status, or a GOAWAY or Close in a protocol that has no status for a success.
    Reported,
}

/// What is kept from the client until a slow reader has its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Withheld {
    Nothing,
    Fin,
    StatusAndFin,
}

impl Situation {
    /// Whether neither side has closed, and the session has not been cut.
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Opening | State::Open)
    }

    pub fn left_upstream(&self) -> bool {
        self.state.has_left_upstream()
    }

    pub fn client_may_be_alive(&self) -> bool {
        self.input.source == Source::Open && !self.left_upstream()
    }

    pub fn awaits_status(&self) -> bool {
        self.command_end == CommandEnd::Awaited
    }

    pub fn waiting(&self, stdin_ended: bool) -> Waiting {
        if self.output.flow.waits() || self.withheld != Withheld::Nothing {
            return Waiting::ClientRead;
        }
        if self.input.flow.waits() {
            return Waiting::RuntimeRead;
        }
        match self.state {
            State::Opening => Waiting::Streams,
            State::Open if stdin_ended => Waiting::Exit,
            State::Open => Waiting::Payload,
            State::ClientClosed => Waiting::UpstreamClose,
            State::UpstreamClosed | State::Draining | State::Lingering => Waiting::ClientClose,
        }
    }
}

impl Source {
    /// How the peer hung up, if it has.
    pub fn end(self) -> Option<End> {
        match self {
            Self::Open => None,
            Self::HungUp(end) | Self::Buffered(end) | Self::Exhausted(end) => Some(end),
        }
    }

    pub fn is_exhausted(self) -> bool {
        matches!(self, Self::Exhausted(_))
    }
}

impl Flow {
    /// Whether bytes wait for the destination, with us or in the kernel.
    pub fn waits(self) -> bool {
        matches!(self, Self::InKernel | Self::Blocked)
    }

    /// Whether we hold no byte for the destination.
    pub fn is_flushed(self) -> bool {
        matches!(self, Self::Clear | Self::InKernel | Self::Gone)
    }
}
