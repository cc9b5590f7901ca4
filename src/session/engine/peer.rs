//! One side of a session: its connection, what it has sent, and what we know of its fate.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::leg::{End, Leg};
use crate::wire::Error;
use crate::wire::codec::Side;
use crate::wire::tunnel::{Control, Unwrapper};
use crate::wire::websocket::{self, Opcode};

/// A peer that sends pings and reads no answers is not read beyond this many bytes of them.
const MAX_UNREAD_REPLIES: usize = 16 << 10;

#[derive(Default)]
struct Tunnel {
    unwrapper: Unwrapper,
    /// The payload of its Close frame, which ends its stream.
    close: Option<Vec<u8>>,
}

pub struct Peer<L> {
    side: Side,
    leg: Option<L>,
    tunnel: Option<Box<Tunnel>>,
    pub inbox: Inbox,
    /// What is left of a long frame that is being passed on as it arrives.
    pub mid_frame: usize,
    /// Its bytes are relayed unread.
    pub unparsed: bool,
    /// Its bytes are read and dropped.
    discarding: bool,
    pub said_goodbye: bool,
    /// How it hung up. Its bytes may outlast this.
    pub hangup: Option<End>,
    /// There is nothing more to read.
    pub exhausted: bool,
    /// There is no more writing to it.
    pub unreachable: bool,
    /// Our FIN is queued. A write after it would fail, and look like a lost peer.
    finished: bool,
    /// Its socket has refused more bytes.
    pub blocked: bool,
    /// At the last sample the kernel held bytes that it had no room for.
    window_full: bool,
    /// Bytes or a FIN are queued.
    unflushed: bool,
    /// Bytes have been written that no sample has shown as acknowledged.
    pub unconfirmed: bool,
    acknowledged: u64,
    /// Some of what waits for it may be payload, and not just pings of ours.
    pub owed_payload: bool,
    unread_replies: usize,
    pub last_write: Instant,
    /// Stream bytes, our own frames included.
    pub sent: u64,
    pub received: u64,
}

impl<L: Leg> Peer<L> {
    pub fn new(side: Side, leg: L, tunnelled: bool, now: Instant) -> Self {
        Self {
            side,
            leg: Some(leg),
            tunnel: tunnelled.then(Box::default),
            inbox: Inbox::default(),
            mid_frame: 0,
            unparsed: false,
            discarding: false,
            said_goodbye: false,
            hangup: None,
            exhausted: false,
            unreachable: false,
            finished: false,
            blocked: false,
            window_full: false,
            // The 101 may still be in the TLS buffer.
            unflushed: true,
            unconfirmed: false,
            acknowledged: 0,
            owed_payload: false,
            unread_replies: 0,
            last_write: now,
            sent: 0,
            received: 0,
        }
    }

    /// Whether the other side is between frames, so that one of ours fits in.
    pub fn at_boundary(&self) -> bool {
        !self.unparsed && self.mid_frame == 0
    }

    pub fn is_flushed(&self) -> bool {
        !self.unflushed
    }

    /// Whether bytes wait for it, with us or in the kernel.
    pub fn is_behind(&self) -> bool {
        self.blocked || self.window_full
    }

    pub fn backlog(&self) -> usize {
        self.leg.as_ref().map_or(0, L::backlog)
    }

    /// Reads once if `wanted`, and otherwise only watches for a hang-up. Returns whether it read.
    pub fn read(&mut self, cx: &mut Context<'_>, wanted: bool, limit: usize) -> Result<bool, Error> {
        let Some(leg) = self.leg.as_mut().filter(|_| !self.exhausted) else { return Ok(false) };
        if !wanted || self.unread_replies > MAX_UNREAD_REPLIES {
            if let (None, Poll::Ready(end)) = (self.hangup, leg.poll_hangup(cx)) {
                self.hung_up(end);
            }
            return Ok(false);
        }
        let mut outer = Inbox::default();
        let buffer = if self.tunnel.is_some() || self.discarding { outer.tail() } else { self.inbox.tail() };
        let before = buffer.len();
        let result = leg.poll_read(cx, limit, buffer);
        self.received += (buffer.len() - before) as u64;
        let unwrapped = self.unwrap(outer.bytes());
        outer.clear();
        self.inbox.consume(0);
        match result {
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(end)) => {
                self.exhausted = true;
                self.hung_up(end);
            }
            // A dead host sends no end.
            Poll::Pending if self.hangup == Some(End::Dead) => self.exhausted = true,
            Poll::Pending => return Ok(false),
        }
        unwrapped.map(|()| true)
    }

    fn unwrap(&mut self, mut outer: &[u8]) -> Result<(), Error> {
        while let Some(tunnel) = self.tunnel.as_mut().filter(|_| !outer.is_empty() && !self.discarding) {
            match tunnel.unwrapper.unwrap(&mut outer, self.inbox.tail())? {
                Some(Control { opcode: Opcode::Ping, payload }) if !self.finished => {
                    self.unread_replies += payload.len() + 2;
                    self.send_frame(Opcode::Pong, &payload);
                }
                Some(Control { opcode: Opcode::Close, payload }) => {
                    tunnel.close = Some(payload);
                    (self.exhausted, self.said_goodbye) = (true, true);
                    self.hung_up(End::Closed);
                    break;
                }
                Some(_) | None => {}
            }
        }
        Ok(())
    }

    /// Drops what it has sent and will send, but keeps reading so that it can close in good order.
    pub fn discard(&mut self) {
        self.discarding = true;
        self.inbox.clear();
    }

    fn hung_up(&mut self, end: End) {
        self.hangup.get_or_insert(end);
        if matches!(end, End::Broken | End::Dead) {
            self.give_up_writing();
        }
    }

    fn give_up_writing(&mut self) {
        self.unreachable = true;
        (self.blocked, self.window_full, self.unflushed, self.unconfirmed) = (false, false, false, false);
        self.unread_replies = 0;
    }

    pub fn send(&mut self, bytes: &[u8]) {
        match self.tunnel {
            _ if bytes.is_empty() => {}
            Some(_) => self.send_frame(Opcode::Binary, bytes),
            None => self.queue(bytes),
        }
    }

    pub fn reply(&mut self, pong: &[u8]) {
        // To a client that wrote and left, this would draw a reset and cut its upload short.
        if self.hangup.is_none() && !self.finished {
            self.unread_replies += pong.len();
            self.send(pong);
        }
    }

    /// Ends a tunnel with the Close frame of `other`, or with `fallback` if that sent none.
    pub fn close_tunnel(&mut self, other: &Self, fallback: Option<(u16, &str)>) {
        match (other.tunnel.as_ref().and_then(|tunnel| tunnel.close.as_ref()), fallback) {
            _ if self.tunnel.is_none() => {}
            (Some(payload), _) => self.send_frame(Opcode::Close, payload),
            (None, Some((code, reason))) => {
                let mut frame = Vec::new();
                websocket::close(&mut frame, self.side.mask(), code, reason);
                self.queue(&frame);
            }
            (None, None) => {}
        }
    }

    fn send_frame(&mut self, opcode: Opcode, payload: &[u8]) {
        let mut frame = Inbox::default();
        websocket::frame(frame.tail(), opcode, self.side.mask(), &[payload]);
        self.queue(frame.bytes());
        frame.clear();
    }

    fn queue(&mut self, bytes: &[u8]) {
        if let Some(leg) = self.leg.as_mut().filter(|_| !self.unreachable && !self.finished) {
            leg.queue(bytes);
            self.sent += bytes.len() as u64;
            self.unflushed = true;
        }
    }

    pub fn finish(&mut self, clean: bool) {
        if let Some(leg) = self.leg.as_mut().filter(|_| !self.unreachable) {
            leg.finish(clean);
            (self.finished, self.unflushed) = (true, true);
        }
    }

    /// Returns whether that may have unblocked anything.
    pub fn flush(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let Some(leg) = self.leg.as_mut().filter(|_| self.unflushed) else { return false };
        let was_blocked = self.blocked;
        let was_pausing = self.unread_replies > MAX_UNREAD_REPLIES;
        (self.unconfirmed, self.last_write) = (true, now);
        match leg.poll_flush(cx) {
            Poll::Pending => {
                self.blocked = true;
                !was_blocked
            }
            Poll::Ready(Ok(())) => {
                (self.blocked, self.unflushed, self.unread_replies) = (false, false, 0);
                was_blocked || was_pausing
            }
            Poll::Ready(Err(end)) => {
                self.hung_up(end);
                self.give_up_writing();
                true
            }
        }
    }

    /// Asks the kernel about what it holds. Returns whether a slow reader has taken some.
    pub fn sample(&mut self, dead_after: Option<Duration>) -> bool {
        let Some(leg) = self.leg.as_ref().filter(|_| self.unconfirmed) else { return false };
        let health = leg.health().unwrap_or_default();
        if dead_after.is_some_and(|timeout| health.is_dead(timeout)) {
            self.hung_up(End::Dead);
            return false;
        }
        let was_behind = self.is_behind();
        self.window_full = health.unsent > 0;
        self.unconfirmed = self.is_behind() || health.in_flight;
        let before = std::mem::replace(&mut self.acknowledged, health.acknowledged);
        let moved = self.owed_payload && (was_behind || self.window_full) && health.acknowledged > before;
        self.owed_payload &= self.is_behind();
        moved
    }

    /// Sends what it can at once, then closes.
    pub fn close(&mut self, cx: &mut Context<'_>) {
        if let Some(mut leg) = self.leg.take() {
            let stuck = self.is_behind() || self.hangup == Some(End::Dead);
            if self.unflushed && !stuck {
                let _ = leg.poll_flush(cx);
            }
            // A peer that has hung up sends nothing that could reset the socket, so the kernel may finish the job.
            leg.close(stuck && (self.blocked || self.unreachable || !self.exhausted));
        }
        self.exhausted = true;
        self.give_up_writing();
    }
}
