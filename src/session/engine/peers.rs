//! A session's two endpoints, and what has been said between them.

use std::task::Context;
use std::time::Instant;

use super::activity::Activity;
use super::endpoint::{Endpoint, Framing};
use super::leg::Leg;
use super::situation::{CommandEnd, Direction, Flow, StreamSetup, WebSocketPings};
use crate::model::Target;
use crate::wire::codec::{Codec, Meaning, Side};
use crate::wire::dialect::Dialect;
use crate::wire::envelope::Envelope;

pub struct Peers<L> {
    pub client: Endpoint<L>,
    pub upstream: Endpoint<L>,
    pub codec: Codec,
    pub activity: Activity,
    pub command_end: CommandEnd,
    /// Upstream has been sent a GOAWAY or Close, ours or the client's.
    pub goodbye_sent: bool,
}

impl<L: Leg> Peers<L> {
    pub fn new(legs: (L, L), dialect: Dialect, target: &Target, now: Instant) -> Self {
        let framing = if dialect.version.is_some() { Framing::Boundary } else { Framing::Opaque };
        let endpoint = |side, leg| Endpoint::new(leg, Envelope::of(side, dialect, target), framing, now);
        Self {
            client: endpoint(Side::Client, legs.0),
            upstream: endpoint(Side::Upstream, legs.1),
            codec: Codec::new(dialect, target),
            activity: Activity::new(now),
            command_end: CommandEnd::Awaited,
            goodbye_sent: false,
        }
    }

    pub fn endpoint(&mut self, side: Side) -> &mut Endpoint<L> {
        self.pair(side).0
    }

    /// The source and the destination of the direction that starts at `from`.
    pub fn pair(&mut self, from: Side) -> (&mut Endpoint<L>, &mut Endpoint<L>) {
        match from {
            Side::Client => (&mut self.client, &mut self.upstream),
            Side::Upstream => (&mut self.upstream, &mut self.client),
        }
    }

    /// Sends the frames that have passed the gate in one piece, since each write costs a TLS record.
    pub fn send_admitted(&mut self, from: Side) {
        let (source, destination) = self.pair(from);
        source.inbox.take_admitted(|frames| destination.send(frames));
    }

    /// Takes note of a frame, or a piece of one, that has passed the gate.
    pub fn passed(&mut self, from: Side, meaning: Meaning, now: Instant) {
        let (source, destination) = self.pair(from);
        let delivered = destination.outbox.is_open();
        if meaning == Meaning::Goodbye {
            source.said_goodbye = true;
            self.goodbye_sent |= delivered && from == Side::Client;
        } else if let Meaning::Payload(len @ 1..) = meaning {
            destination.outbox.payload_queued();
            let activity = &mut self.activity;
            match (from, delivered) {
                (Side::Client, true) => {
                    activity.bytes_in += len as u64;
                    activity.input_moved(now);
                }
                (Side::Upstream, true) => {
                    activity.bytes_out += len as u64;
                    activity.last_payload = now;
                }
                (Side::Upstream, false) => activity.discarded += len as u64,
                (Side::Client, false) => {}
            }
        }
    }

    /// Returns whether anything changed.
    pub fn flush(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        self.upstream.flush(cx, now) | self.client.flush(cx, now)
    }

    /// Returns whether anything changed.
    pub fn fit_kernel_buffers(&mut self, tight: bool) -> bool {
        self.client.fit_kernel_buffers(&mut self.upstream, tight)
            | self.upstream.fit_kernel_buffers(&mut self.client, tight)
    }

    pub fn memory(&self) -> usize {
        self.client.memory() + self.upstream.memory()
    }

    pub fn awaits_status(&self) -> bool {
        self.command_end == CommandEnd::Awaited
    }

    /// `held` says that the gate is holding this direction's next frame back.
    pub fn direction(&self, from: Side, held: bool) -> Direction {
        let (source, outbox) = match from {
            Side::Client => (&self.client, &self.upstream.outbox),
            Side::Upstream => (&self.upstream, &self.client.outbox),
        };
        let blocked = outbox.flow() != Flow::Gone && (held || source.read_ahead() > 0);
        Direction {
            source: source.source(),
            said_goodbye: source.said_goodbye,
            flow: if blocked { Flow::Blocked } else { outbox.flow() },
            read_ahead: source.read_ahead(),
            full_since: outbox.full_since(),
            last_write: outbox.last_write,
        }
    }

    pub fn is_parsed(&self) -> bool {
        self.client.framing != Framing::Opaque && self.upstream.framing != Framing::Opaque
    }

    pub fn streams(&self) -> StreamSetup {
        if self.upstream.framing == Framing::Opaque {
            return StreamSetup::Unknown;
        }
        match (self.codec.opened(), self.client.is_ready()) {
            _ if self.client.framing == Framing::Opaque => StreamSetup::Done,
            (false, _) => StreamSetup::Awaited,
            (true, false) => StreamSetup::Requested,
            (true, true) => StreamSetup::Done,
        }
    }

    pub fn websocket_pings(&self) -> WebSocketPings {
        match self.client.envelope().filter(|_| self.codec.dialect.translates_channels()) {
            None => WebSocketPings::Untranslated,
            Some(envelope) if envelope.has_pinged() => WebSocketPings::Seen,
            Some(_) => WebSocketPings::NoneYet,
        }
    }
}
