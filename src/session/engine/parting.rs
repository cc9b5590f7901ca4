//! A connection to the kubelet that has our goodbye to pass on before it may close.
//!
//! containerd 2 kills an exec whose connection just closes, and spares it after a GOAWAY or Close.
//! Closing with output unread would send a reset, on which the kubelet might drop that frame.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::leg::Leg;
use super::room::READ_SIZE;

/// The kubelet closes as soon as it has read our FIN, unless it is blocked.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Parting<L> {
    leg: L,
    pub until: Instant,
    /// Output that nobody will read.
    pub dropped: usize,
}

impl<L: Leg> Parting<L> {
    /// The goodbye and the FIN are queued on `leg`.
    pub fn new(leg: L, now: Instant) -> Self {
        Self { leg, until: now + PATIENCE, dropped: 0 }
    }

    /// `None` once the connection is closed.
    pub fn poll(mut self, cx: &mut Context<'_>, now: Instant) -> Option<Self> {
        let flushed = self.leg.poll_flush(cx);
        let mut output = Inbox::default();
        let read = self.leg.poll_read(cx, READ_SIZE, output.tail());
        self.dropped += output.bytes().len() + usize::from(read.is_ready());
        output.clear();
        if now < self.until && ![flushed, read].iter().any(|poll| matches!(poll, Poll::Ready(Err(_)))) {
            return Some(self);
        }
        self.leg.close(flushed.is_pending());
        None
    }
}
