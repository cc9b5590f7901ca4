//! One leg of a session: its connection and envelope, what it has sent, and what we know of its fate.

use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::half::{Flow, Source};
use super::inbox::Inbox;
use super::leg::{End, Leg};
use super::outlet::{self, Outlet};
use super::room::Room;
use crate::wire::Error;
use crate::wire::envelope::Envelope;

/// A peer that sends pings and reads no answers is not read beyond this many bytes of them.
const MAX_UNREAD_REPLIES: usize = 16 << 10;
/// What keeping one more chunk costs, however short it is.
const CHUNK_OVERHEAD: usize = 64;

pub struct Endpoint<L> {
    leg: Option<L>,
    envelope: Option<Box<Envelope>>,
    pub inbox: Inbox,
    /// Bytes read ahead of their turn, which reach the inbox one chunk at a time.
    ahead: VecDeque<Vec<u8>>,
    ahead_size: usize,
    pub framing: Framing,
    intake: Intake,
    source: Source,
    pub said_goodbye: bool,
    pub outlet: Outlet,
    /// The kernel's buffers for what this peer sends.
    pub room: Room,
    unread_replies: usize,
    pub last_write: Instant,
    received: u64,
    reads: u64,
}

/// Where we are in what the peer sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// Between frames, so one of ours fits in.
    Boundary,
    /// This much is left of a long frame that is being passed on as it arrives.
    Inside(usize),
    /// Its bytes are relayed unread.
    Opaque,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Intake {
    Passing,
    /// Its bytes are read and dropped, so that it can close in good order.
    Discarding,
}

/// What the engine wants of a peer in this turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// Only to hear of a hang-up.
    Nothing,
    Frames,
    /// Up to this many bytes, to keep for later.
    Ahead(usize),
}

/// Changes whenever an endpoint has done anything.
#[derive(PartialEq, Eq)]
pub struct Fingerprint([u64; 4], outlet::State, Framing, Intake);

impl<L: Leg> Endpoint<L> {
    pub fn new(leg: L, envelope: Option<Envelope>, framing: Framing, now: Instant) -> Self {
        let (mut inbox, mut greeting) = (Inbox::default(), Vec::new());
        if let Some(envelope) = &envelope {
            envelope.begin(inbox.tail(), &mut greeting);
            inbox.trim();
        }
        let mut endpoint = Self {
            leg: Some(leg),
            envelope: envelope.map(Box::new),
            inbox,
            ahead: VecDeque::new(),
            ahead_size: 0,
            framing,
            intake: Intake::Passing,
            source: Source::Open,
            said_goodbye: false,
            outlet: Outlet::new(),
            room: Room::NEW,
            unread_replies: 0,
            last_write: now,
            received: 0,
            reads: 0,
        };
        endpoint.queue(&greeting);
        endpoint
    }

    pub fn source(&self) -> Source {
        self.source
    }

    pub fn at_boundary(&self) -> bool {
        self.framing == Framing::Boundary
    }

    pub fn envelope(&self) -> Option<&Envelope> {
        self.envelope.as_deref()
    }

    pub fn is_ready(&self) -> bool {
        self.envelope().is_none_or(Envelope::is_ready)
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn read_ahead(&self) -> usize {
        self.ahead_size
    }

    /// Bytes for the peer that the kernel has not taken.
    pub fn backlog(&self) -> usize {
        self.leg.as_ref().map_or(0, L::backlog)
    }

    /// The memory that holds bytes from this peer and for it, the kernel's included.
    pub fn memory(&self) -> usize {
        let from = self.inbox.capacity() + self.ahead_size + self.room.charge();
        from + self.backlog()
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let waiting = self.inbox.bytes().len() + self.ahead_size;
        let counts = [self.reads, self.outlet.sent(), waiting as u64, self.unread_replies as u64];
        Fingerprint(counts, self.outlet.state(), self.framing, self.intake)
    }

    /// Reads once at most.
    pub fn read(&mut self, cx: &mut Context<'_>, want: Want) -> Result<(), Error> {
        let ready = self.is_ready() || self.intake == Intake::Discarding;
        let want = if ready && self.unread_replies <= MAX_UNREAD_REPLIES { want } else { Want::Nothing };
        let limit = self.room.read_size();
        let mut result = Ok(());
        match (want, self.source) {
            (_, Source::Exhausted(_)) | (Want::Nothing | Want::Ahead(_), Source::Buffered(_)) => {}
            (Want::Nothing, Source::HungUp(_)) => {}
            (Want::Nothing, Source::Open) => {
                if let Some(Poll::Ready(end)) = self.leg.as_mut().map(|leg| leg.poll_hangup(cx)) {
                    self.hung_up(end);
                }
            }
            (Want::Frames, _) if !self.ahead.is_empty() => {
                let chunk = self.ahead.pop_front().unwrap_or_default();
                self.ahead_size -= chunk.len() + CHUNK_OVERHEAD;
                self.inbox.tail().extend(chunk);
            }
            (Want::Frames, Source::Buffered(_)) => {}
            (Want::Frames, Source::Open | Source::HungUp(_)) => {
                let mut inbox = std::mem::take(&mut self.inbox);
                result = self.receive(cx, limit, inbox.tail());
                inbox.consume(0);
                self.inbox = inbox;
            }
            (Want::Ahead(room), Source::Open | Source::HungUp(_)) => {
                let mut chunk = Inbox::default();
                result = self.receive(cx, limit.min(room), chunk.tail());
                if !chunk.is_empty() {
                    self.ahead_size += chunk.bytes().len() + CHUNK_OVERHEAD;
                    self.ahead.push_back(chunk.bytes().to_vec());
                }
                chunk.clear();
            }
        }
        if let (Source::Buffered(end), true) = (self.source, self.ahead.is_empty()) {
            self.source = Source::Exhausted(end);
        }
        result
    }

    fn receive(&mut self, cx: &mut Context<'_>, limit: usize, into: &mut Vec<u8>) -> Result<(), Error> {
        let Some(leg) = &mut self.leg else { return Ok(()) };
        let mut outer = Inbox::default();
        let bare = self.envelope.is_none() && self.intake == Intake::Passing;
        let buffer = if bare { &mut *into } else { outer.tail() };
        let before = buffer.len();
        let mut end = match leg.poll_read(cx, limit, buffer) {
            Poll::Ready(result) => {
                self.reads += 1;
                result.err()
            }
            // A dead host sends no end.
            Poll::Pending => self.source.end().filter(|end| *end == End::Dead),
        };
        self.received += (buffer.len() - before) as u64;
        let mut result = Ok(());
        if let Some(envelope) = self.envelope.as_mut().filter(|_| self.intake == Intake::Passing) {
            let mut pongs = Vec::new();
            result = envelope.open(outer.bytes(), into, &mut pongs);
            if envelope.their_close().is_some() {
                (self.said_goodbye, end) = (true, Some(End::Closed));
            }
            if self.may_reply(pongs.len()) {
                self.queue(&pongs);
            }
        }
        outer.clear();
        if let Some(end) = end {
            self.hung_up(end);
            self.source = Source::Buffered(self.source.end().unwrap_or(end));
        }
        result
    }

    /// Drops what it has sent and will send.
    pub fn discard(&mut self) {
        self.intake = Intake::Discarding;
        self.inbox.clear();
        (self.ahead, self.ahead_size) = (VecDeque::new(), 0);
    }

    fn hung_up(&mut self, end: End) {
        if self.source == Source::Open {
            self.source = Source::HungUp(end);
        }
        if matches!(end, End::Broken | End::Dead) {
            self.give_up_writing();
        }
    }

    fn give_up_writing(&mut self) {
        self.outlet.give_up();
        self.unread_replies = 0;
    }

    /// Sends frames, in the peer's envelope if it has one.
    pub fn send(&mut self, frames: &[u8]) {
        let Some(envelope) = &mut self.envelope else { return self.queue(frames) };
        let mut outer = Inbox::default();
        envelope.seal(frames, outer.tail());
        self.queue(outer.bytes());
        outer.clear();
    }

    pub fn reply(&mut self, pong: &[u8]) {
        if self.may_reply(pong.len()) {
            self.send(pong);
        }
    }

    /// To a client that wrote and left, an answer would draw a reset and cut its upload short.
    fn may_reply(&mut self, len: usize) -> bool {
        let wanted = self.source == Source::Open && self.outlet.is_open();
        self.unread_replies += if wanted { len } else { 0 };
        wanted
    }

    /// Ends the envelope, if there is one, with a Close frame of this payload.
    pub fn close_envelope(&mut self, payload: &[u8]) {
        let mut outer = Vec::new();
        if let Some(envelope) = &mut self.envelope {
            envelope.close(payload, &mut outer);
        }
        self.queue(&outer);
    }

    fn queue(&mut self, bytes: &[u8]) {
        if let Some(leg) = &mut self.leg {
            self.outlet.queue(leg, bytes);
        }
    }

    pub fn finish(&mut self, clean: bool) {
        if let Some(leg) = &mut self.leg {
            self.outlet.finish(leg, clean);
        }
    }

    pub fn flush(&mut self, cx: &mut Context<'_>, now: Instant) {
        let Some(result) = self.leg.as_mut().and_then(|leg| self.outlet.flush(leg, cx)) else { return };
        self.last_write = now;
        match result {
            Poll::Pending => {}
            Poll::Ready(Ok(())) => self.unread_replies = 0,
            Poll::Ready(Err(end)) => {
                self.hung_up(end);
                self.give_up_writing();
            }
        }
    }

    /// Asks the kernel about what it holds. Returns whether a slow reader has taken some.
    pub fn sample(&mut self, dead_after: Option<Duration>) -> bool {
        self.inbox.trim();
        let Some(leg) = self.leg.as_ref().filter(|_| self.outlet.needs_sample()) else { return false };
        let health = leg.health().unwrap_or_default();
        if dead_after.is_some_and(|timeout| health.is_dead(timeout)) {
            self.hung_up(End::Dead);
            return false;
        }
        self.outlet.sample(&health)
    }

    /// Sizes the kernel's buffers on the way from this peer to `destination`.
    pub fn fit_room(&mut self, destination: &mut Self, tight: bool) {
        if let (Some(source), Some(destination)) = (&mut self.leg, &mut destination.leg) {
            self.room.fit(source, destination, self.received, tight);
        }
    }

    /// Nothing from this peer waits, and it has sent `news` bytes since the last sample.
    pub fn rest_room(&mut self, news: u64) {
        if let Some(leg) = &mut self.leg {
            self.room.rest(leg, self.received, news);
        }
    }

    /// Whether a close would drop bytes that the peer has not taken.
    pub fn is_stuck(&self) -> bool {
        self.outlet.flow().waits() || self.source.end() == Some(End::Dead)
    }

    /// Gives up the connection with everything queued on it, for someone else to close.
    pub fn detach(&mut self) -> Option<L> {
        self.give_up_writing();
        self.room = Room::NEW;
        self.leg.take()
    }

    /// Sends what it can at once, then closes.
    pub fn close(&mut self, cx: &mut Context<'_>) {
        let (stuck, flow) = (self.is_stuck(), self.outlet.flow());
        // A peer that has hung up sends nothing that could reset the socket, so the kernel may finish the job.
        let kernel_may_finish = flow == Flow::InKernel && self.source.is_exhausted();
        if let Some(mut leg) = self.detach() {
            if flow == Flow::Queued {
                let _ = leg.poll_flush(cx);
            }
            leg.close(stuck && !kernel_may_finish);
        }
    }
}
