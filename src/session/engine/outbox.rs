//! The writing side of one connection: what is queued for the peer, and what the kernel says of it.

use std::task::{Context, Poll};
use std::time::Instant;

use super::leg::{End, Leg};
use super::situation::Flow;
use crate::model::TcpHealth;

/// A peer that sends PINGs and reads no answers is not read beyond this many bytes of answers.
const MAX_UNREAD_REPLIES: usize = 16 << 10;

pub struct Outbox {
    state: OutboxState,
    kernel: KernelQueue,
    /// Stream bytes given to the leg, our own frames included.
    sent: u64,
    acknowledged: u64,
    /// Some of what waits for the peer may be payload, and not just pings of ours.
    owes_payload: bool,
    unread_replies: usize,
    pub last_write: Instant,
}

/// ```text
/// Open -> Finished -> Gone      (a write that fails leads straight to Gone)
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OutboxState {
    Open(Backlog),
    /// Our FIN is queued. A write after it would fail, and look like a lost peer.
    Finished(Backlog),
    Gone,
}

/// What the leg holds that the kernel has not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Backlog {
    Empty,
    Unflushed,
    /// The socket has refused more since this time.
    Refused(Instant),
}

/// What the kernel held at the last sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum KernelQueue {
    /// The peer has acknowledged everything, and nothing has been written since.
    Empty,
    InFlight,
    /// Bytes that the peer has no room for.
    WindowFull,
}

impl Outbox {
    pub fn new(now: Instant) -> Self {
        Self {
            // The 101 may still be in the TLS buffer.
            state: OutboxState::Open(Backlog::Unflushed),
            kernel: KernelQueue::Empty,
            sent: 0,
            acknowledged: 0,
            owes_payload: false,
            unread_replies: 0,
            last_write: now,
        }
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, OutboxState::Open(_))
    }

    /// Whether more would only pile up with us.
    pub fn is_full(&self) -> bool {
        self.full_since().is_some()
    }

    pub fn full_since(&self) -> Option<Instant> {
        let (OutboxState::Open(queue) | OutboxState::Finished(queue)) = self.state else { return None };
        match queue {
            Backlog::Refused(since) => Some(since),
            Backlog::Empty | Backlog::Unflushed => None,
        }
    }

    pub fn reply_queued(&mut self, len: usize) {
        self.unread_replies += len;
    }

    pub fn has_room_for_replies(&self) -> bool {
        self.unread_replies <= MAX_UNREAD_REPLIES
    }

    pub fn needs_sample(&self) -> bool {
        self.kernel != KernelQueue::Empty
    }

    pub fn flow(&self) -> Flow {
        let (OutboxState::Open(queue) | OutboxState::Finished(queue)) = self.state else { return Flow::Gone };
        match (queue, self.kernel) {
            (Backlog::Refused(_), _) | (Backlog::Unflushed, KernelQueue::WindowFull) => Flow::Blocked,
            (Backlog::Unflushed, KernelQueue::Empty | KernelQueue::InFlight) => Flow::Queued,
            (Backlog::Empty, KernelQueue::WindowFull) => Flow::InKernel,
            (Backlog::Empty, KernelQueue::Empty | KernelQueue::InFlight) => Flow::Clear,
        }
    }

    pub fn queue(&mut self, leg: &mut impl Leg, bytes: &[u8]) {
        let OutboxState::Open(queue) = &mut self.state else { return };
        if !bytes.is_empty() {
            leg.queue(bytes);
            self.sent += bytes.len() as u64;
            if *queue == Backlog::Empty {
                *queue = Backlog::Unflushed;
            }
        }
    }

    pub fn payload_queued(&mut self) {
        self.owes_payload = true;
    }

    pub fn finish(&mut self, leg: &mut impl Leg, clean: bool) {
        if let OutboxState::Open(queue) = self.state {
            leg.finish(clean);
            self.state =
                OutboxState::Finished(if queue == Backlog::Empty { Backlog::Unflushed } else { queue });
        }
    }

    /// Returns whether the backlog has changed its state.
    pub fn flush(&mut self, leg: &mut impl Leg, cx: &mut Context<'_>, now: Instant) -> Result<bool, End> {
        let (OutboxState::Open(queue) | OutboxState::Finished(queue)) = &mut self.state else {
            return Ok(false);
        };
        let since = match *queue {
            Backlog::Empty => return Ok(false),
            Backlog::Unflushed => now,
            Backlog::Refused(since) => since,
        };
        if self.kernel == KernelQueue::Empty {
            self.kernel = KernelQueue::InFlight;
        }
        self.last_write = now;
        let after = match leg.poll_flush(cx)? {
            Poll::Pending => Backlog::Refused(since),
            Poll::Ready(()) => {
                self.unread_replies = 0;
                Backlog::Empty
            }
        };
        Ok(std::mem::replace(queue, after) != after)
    }

    /// Returns whether a slow reader has taken some payload since the last sample.
    pub fn sample(&mut self, health: &TcpHealth) -> bool {
        let waited = self.flow().waits();
        self.kernel = match (health.unsent, health.in_flight || self.is_full()) {
            (1.., _) => KernelQueue::WindowFull,
            (0, true) => KernelQueue::InFlight,
            (0, false) => KernelQueue::Empty,
        };
        let waits = self.flow().waits();
        let before = std::mem::replace(&mut self.acknowledged, health.acknowledged);
        let moved = self.owes_payload && (waited || waits) && health.acknowledged > before;
        self.owes_payload &= waits;
        moved
    }

    pub fn give_up(&mut self) {
        (self.state, self.kernel, self.unread_replies) = (OutboxState::Gone, KernelQueue::Empty, 0);
    }
}
