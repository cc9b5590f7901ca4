//! The writing side of one connection: what is queued for the peer, and what the kernel says of it.

use std::task::{Context, Poll};

use super::half::Flow;
use super::leg::{End, Leg};
use crate::model::TcpHealth;

pub struct Outlet {
    state: State,
    kernel: Kernel,
    /// Stream bytes given to the leg, our own frames included.
    sent: u64,
    acknowledged: u64,
    /// Some of what waits for the peer may be payload, and not just pings of ours.
    owes_payload: bool,
}

/// ```text
/// Open -> Finished -> Gone      (a write that fails leads straight to Gone)
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Open(Queue),
    /// Our FIN is queued. A write after it would fail, and look like a lost peer.
    Finished(Queue),
    Gone,
}

/// What the leg holds that the kernel has not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Empty,
    Unflushed,
    /// The socket has refused more.
    Refused,
}

/// What the kernel held at the last sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kernel {
    /// The peer has acknowledged everything, and nothing has been written since.
    Empty,
    InFlight,
    /// Bytes that the peer has no room for.
    WindowFull,
}

impl Outlet {
    pub fn new() -> Self {
        Self {
            // The 101 may still be in the TLS buffer.
            state: State::Open(Queue::Unflushed),
            kernel: Kernel::Empty,
            sent: 0,
            acknowledged: 0,
            owes_payload: false,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    /// Whether more would only pile up with us.
    pub fn is_full(&self) -> bool {
        matches!(self.state, State::Open(Queue::Refused) | State::Finished(Queue::Refused))
    }

    pub fn needs_sample(&self) -> bool {
        self.kernel != Kernel::Empty
    }

    pub fn flow(&self) -> Flow {
        let (State::Open(queue) | State::Finished(queue)) = self.state else { return Flow::Gone };
        match (queue, self.kernel) {
            (Queue::Refused, _) | (Queue::Unflushed, Kernel::WindowFull) => Flow::Blocked,
            (Queue::Unflushed, Kernel::Empty | Kernel::InFlight) => Flow::Queued,
            (Queue::Empty, Kernel::WindowFull) => Flow::InKernel,
            (Queue::Empty, Kernel::Empty | Kernel::InFlight) => Flow::Clear,
        }
    }

    pub fn queue(&mut self, leg: &mut impl Leg, bytes: &[u8]) {
        let State::Open(queue) = &mut self.state else { return };
        if !bytes.is_empty() {
            leg.queue(bytes);
            self.sent += bytes.len() as u64;
            if *queue == Queue::Empty {
                *queue = Queue::Unflushed;
            }
        }
    }

    pub fn payload_queued(&mut self) {
        self.owes_payload = true;
    }

    pub fn finish(&mut self, leg: &mut impl Leg, clean: bool) {
        if let State::Open(queue) = self.state {
            leg.finish(clean);
            self.state = State::Finished(if queue == Queue::Empty { Queue::Unflushed } else { queue });
        }
    }

    pub fn flush(&mut self, leg: &mut impl Leg, cx: &mut Context<'_>) -> Option<Poll<Result<(), End>>> {
        let (State::Open(queue) | State::Finished(queue)) = &mut self.state else { return None };
        if *queue == Queue::Empty {
            return None;
        }
        if self.kernel == Kernel::Empty {
            self.kernel = Kernel::InFlight;
        }
        let result = leg.poll_flush(cx);
        match result {
            Poll::Pending => *queue = Queue::Refused,
            Poll::Ready(Ok(())) => *queue = Queue::Empty,
            Poll::Ready(Err(_)) => self.give_up(),
        }
        Some(result)
    }

    /// Returns whether a slow reader has taken some payload since the last sample.
    pub fn sample(&mut self, health: &TcpHealth) -> bool {
        let waited = self.flow().waits();
        self.kernel = match health {
            TcpHealth { unsent: 1.., .. } => Kernel::WindowFull,
            _ if health.in_flight || self.is_full() => Kernel::InFlight,
            _ => Kernel::Empty,
        };
        let waits = self.flow().waits();
        let before = std::mem::replace(&mut self.acknowledged, health.acknowledged);
        let moved = self.owes_payload && (waited || waits) && health.acknowledged > before;
        self.owes_payload &= waits;
        moved
    }

    pub fn give_up(&mut self) {
        (self.state, self.kernel) = (State::Gone, Kernel::Empty);
    }
}
