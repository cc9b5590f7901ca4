//! One peer of a session: its connection, the WebSocket around its frames, and its inbox and outbox.

use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::kernel_buffers::KernelBuffers;
use super::leg::{End, Leg};
use super::outbox::Outbox;
use super::situation::{Flow, Source};
use crate::wire::Error;
use crate::wire::envelope::Envelope;

/// What keeping one more chunk costs, however short it is.
const CHUNK_OVERHEAD: usize = 64;

pub struct Endpoint<L> {
    leg: Option<L>,
    envelope: Option<Box<Envelope>>,
    pub inbox: Inbox,
    /// Bytes read ahead, which reach the inbox one chunk at a time.
    ahead: VecDeque<Vec<u8>>,
    ahead_size: usize,
    pub framing: Framing,
    intake: Intake,
    source: Source,
    pub said_goodbye: bool,
    pub outbox: Outbox,
    /// The kernel's buffers for what this peer sends.
    buffers: KernelBuffers,
    received: u64,
    received_at_sample: u64,
}

/// Where we are in what the peer sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// Between frames, so a frame of our own fits in.
    Boundary,
    /// This much is left of a long frame that is being passed on as it arrives.
    Inside(usize),
    /// The peer's bytes are relayed unread.
    Opaque,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Intake {
    Passing,
    /// The peer's bytes are read and dropped, so that it can close in good order.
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
            outbox: Outbox::new(now),
            buffers: KernelBuffers::NEW,
            received: 0,
            received_at_sample: 0,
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

    pub fn read_ahead(&self) -> usize {
        self.ahead_size
    }

    /// Bytes for the peer that the kernel has not taken.
    pub fn backlog(&self) -> usize {
        self.leg.as_ref().map_or(0, L::backlog)
    }

    /// The memory that holds bytes from this peer and for it, the kernel's included.
    pub fn memory(&self) -> usize {
        let from = self.inbox.capacity() + self.ahead_size + self.buffers.charge();
        from + self.backlog()
    }

    /// Reads once at most. Returns whether anything changed.
    pub fn read(&mut self, cx: &mut Context<'_>, want: Want) -> Result<bool, Error> {
        let ready = self.is_ready() || self.intake == Intake::Discarding;
        let want = if ready && self.outbox.has_room_for_replies() { want } else { Want::Nothing };
        let (limit, before) = (self.buffers.read_size(), self.source);
        let result = match (want, self.source) {
            (_, Source::Exhausted(_)) | (Want::Nothing | Want::Ahead(_), Source::Buffered(_)) => Ok(false),
            (Want::Nothing, Source::HungUp(_)) => Ok(false),
            (Want::Nothing, Source::Open) => {
                if let Some(Poll::Ready(end)) = self.leg.as_mut().map(|leg| leg.poll_hangup(cx)) {
                    self.hung_up(end);
                }
                Ok(false)
            }
            (Want::Frames, _) if !self.ahead.is_empty() => {
                let chunk = self.ahead.pop_front().unwrap_or_default();
                self.ahead_size -= chunk.len() + CHUNK_OVERHEAD;
                self.inbox.tail().extend(chunk);
                Ok(true)
            }
            (Want::Frames, Source::Buffered(_)) => Ok(false),
            (Want::Frames, Source::Open | Source::HungUp(_)) => {
                let mut inbox = std::mem::take(&mut self.inbox);
                let result = self.receive(cx, limit, inbox.tail());
                inbox.consume(0);
                self.inbox = inbox;
                result
            }
            (Want::Ahead(room), Source::Open | Source::HungUp(_)) => {
                let mut chunk = Inbox::default();
                let result = self.receive(cx, limit.min(room), chunk.tail());
                if !chunk.is_empty() {
                    self.ahead_size += chunk.unread().len() + CHUNK_OVERHEAD;
                    self.ahead.push_back(chunk.unread().to_vec());
                }
                chunk.clear();
                result
            }
        };
        if let (Source::Buffered(end), true) = (self.source, self.ahead.is_empty()) {
            self.source = Source::Exhausted(end);
        }
        Ok(result? || self.source != before)
    }

    /// Returns whether the leg was ready.
    fn receive(&mut self, cx: &mut Context<'_>, limit: usize, into: &mut Vec<u8>) -> Result<bool, Error> {
        let Some(leg) = &mut self.leg else { return Ok(false) };
        let mut outer = Inbox::default();
        let bare = self.envelope.is_none() && self.intake == Intake::Passing;
        let buffer = if bare { &mut *into } else { outer.tail() };
        let before = buffer.len();
        let read = leg.poll_read(cx, limit, buffer);
        let mut end = match read {
            Poll::Ready(result) => result.err(),
            // A dead host sends no FIN.
            Poll::Pending => self.source.end().filter(|end| *end == End::Dead),
        };
        self.received += (buffer.len() - before) as u64;
        let mut result = Ok(());
        if let Some(envelope) = self.envelope.as_mut().filter(|_| self.intake == Intake::Passing) {
            let mut pongs = Vec::new();
            result = envelope.open(outer.unread(), into, &mut pongs);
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
        result.map(|()| read.is_ready())
    }

    /// Drops what the peer has sent and will send.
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
            self.outbox.give_up();
        }
    }

    /// Sends frames, in the peer's envelope if it has one.
    pub fn send(&mut self, frames: &[u8]) {
        let Some(envelope) = &mut self.envelope else { return self.queue(frames) };
        let mut outer = Inbox::default();
        envelope.seal(frames, outer.tail());
        self.queue(outer.unread());
        outer.clear();
    }

    pub fn reply(&mut self, pong: &[u8]) {
        if self.may_reply(pong.len()) {
            self.send(pong);
        }
    }

    /// If the client has closed its socket, an answer draws a RST, which discards the upload that it has not yet sent.
    fn may_reply(&mut self, len: usize) -> bool {
        let wanted = self.source == Source::Open && self.outbox.is_open();
        self.outbox.reply_queued(if wanted { len } else { 0 });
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
            self.outbox.queue(leg, bytes);
        }
    }

    pub fn finish(&mut self, clean: bool) {
        if let Some(leg) = &mut self.leg {
            self.outbox.finish(leg, clean);
        }
    }

    /// Returns whether anything changed.
    pub fn flush(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let Some(leg) = &mut self.leg else { return false };
        self.outbox.flush(leg, cx, now).unwrap_or_else(|end| {
            self.hung_up(end);
            self.outbox.give_up();
            true
        })
    }

    pub fn needs_sample(&self) -> bool {
        self.outbox.needs_sample() || self.buffers.charge() > 0
    }

    /// Asks the kernel about what it holds. Returns whether a slow reader has taken some.
    pub fn sample(&mut self, dead_after: Option<Duration>) -> bool {
        self.inbox.trim();
        let Some(leg) = self.leg.as_ref().filter(|_| self.outbox.needs_sample()) else { return false };
        let health = leg.health().unwrap_or_default();
        if dead_after.is_some_and(|timeout| health.is_dead(timeout)) {
            self.hung_up(End::Dead);
            return false;
        }
        self.outbox.sample(&health)
    }

    /// Sizes the kernel's buffers on the way from this peer to `destination`. Returns whether they changed.
    pub fn fit_kernel_buffers(&mut self, destination: &mut Self, tight: bool) -> bool {
        let before = self.buffers;
        if let (Some(source), Some(destination)) = (&mut self.leg, &mut destination.leg) {
            self.buffers.fit(source, destination, self.received, tight);
        }
        self.buffers != before
    }

    /// Call at each sample, with whether bytes from this peer wait for their destination.
    pub fn rest_kernel_buffers(&mut self, bytes_wait: bool) {
        let recent = self.received - std::mem::replace(&mut self.received_at_sample, self.received);
        if let Some(leg) = self.leg.as_mut().filter(|_| !bytes_wait) {
            self.buffers.rest(leg, self.received, recent);
        }
    }

    /// Whether a close would drop bytes that the peer has not taken.
    pub fn is_stuck(&self) -> bool {
        self.outbox.flow().waits() || self.source.end() == Some(End::Dead)
    }

    /// Gives up the connection with everything queued on it, for someone else to close.
    pub fn detach(&mut self) -> Option<L> {
        self.outbox.give_up();
        self.buffers = KernelBuffers::NEW;
        self.leg.take()
    }

    /// Sends what it can at once, then closes.
    pub fn close(&mut self, cx: &mut Context<'_>) {
        let (stuck, flow) = (self.is_stuck(), self.outbox.flow());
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
