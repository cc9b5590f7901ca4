//! The state of one direction of a session: its source, and the bytes on their way from it.

use super::leg::End;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Half {
    pub source: Source,
    /// The source has sent GOAWAY or Close. Its connection may well be open.
    pub said_goodbye: bool,
    pub flow: Flow,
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
    /// The peer has hung up, and we have read its last bytes ahead of their turn.
    Buffered(End),
    /// The bridge has seen everything that the peer will ever send.
    Exhausted(End),
}

/// Where the bytes for the destination are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Nothing waits.
    Clear,
    /// Some are about to be written.
    Queued,
    /// The kernel has them all, but the destination has no room for them.
    InKernel,
    /// Some wait with us, because the destination has no room or the guard holds them back.
    Blocked,
    /// The destination takes nothing any more.
    Gone,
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

/// All that the ending and the deadlines know of a session's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Situation {
    /// From the client to the kubelet.
    pub input: Half,
    pub output: Half,
    pub streams: Streams,
    pub holding: Holding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Streams {
    Awaited,
    Open,
    /// The kubelet's bytes are relayed unread, so we cannot know of streams or a status.
    Opaque,
}

/// What waits until a slow reader has its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    Nothing,
    Fin,
    StatusAndFin,
}
