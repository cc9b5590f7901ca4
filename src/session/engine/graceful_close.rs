//! An upstream connection that has our GOAWAY or Close to pass on before it may close.
//!
//! containerd 2 kills an exec whose connection just closes, and spares it after a GOAWAY or Close.
//! Closing with output unread would send a RST, on which upstream might drop that frame.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::kernel_buffers::READ_SIZE;
use super::leg::Leg;

/// Upstream closes as soon as it has read our FIN, unless it is blocked.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct GracefulClose<L> {
    leg: L,
    pub until: Instant,
}

impl<L: Leg> GracefulClose<L> {
    /// The goodbye and the FIN are queued on `leg`.
    pub fn new(leg: L, now: Instant) -> Box<Self> {
        Box::new(Self { leg, until: now + PATIENCE })
    }

    /// Reads and drops output. Returns itself until the connection is closed, and whether anything changed.
    pub fn poll(mut self: Box<Self>, cx: &mut Context<'_>, now: Instant) -> (Option<Box<Self>>, bool) {
        let flushed = self.leg.poll_flush(cx);
        let mut output = Inbox::default();
        let read = self.leg.poll_read(cx, READ_SIZE, output.tail());
        output.clear();
        if now < self.until && ![flushed, read].iter().any(|poll| matches!(poll, Poll::Ready(Err(_)))) {
            return (Some(self), read.is_ready());
        }
        self.leg.close(flushed.is_pending());
        (None, true)
    }
}
