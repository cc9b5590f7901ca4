//! Moves whole frames from one endpoint's inbox to the other endpoint, in runs as long as possible.

use std::time::Instant;

use super::ending::Finale;
use super::endpoint::{Endpoint, Framing};
use super::half::Holding;
use super::leg::Leg;
use super::pacer;
use super::report::Notice;
use super::{Engine, Input, Told};
use crate::model::Reason;
use crate::wire::codec::{Meaning, Side, Unit};
use crate::wire::{Error, spdy};

/// The frames at the front of an inbox that are cleared to pass, sent in one piece.
struct Run<'a, L> {
    from: &'a mut Endpoint<L>,
    to: &'a mut Endpoint<L>,
    len: usize,
}

impl<L: Leg> Run<'_, L> {
    fn rest(&self) -> &[u8] {
        &self.from.inbox.bytes()[self.len..]
    }

    /// What has yet to come of the frame under way.
    fn missing(&self) -> usize {
        match self.from.framing {
            Framing::Inside(missing) => missing,
            Framing::Boundary | Framing::Opaque => 0,
        }
    }

    /// Takes in as much of the next `len` bytes as has come, and returns how much that is.
    fn extend(&mut self, len: usize) -> usize {
        let taken = len.min(self.rest().len());
        self.from.framing = match (self.from.framing, len - taken) {
            (Framing::Opaque, _) => Framing::Opaque,
            (Framing::Boundary | Framing::Inside(_), 0) => Framing::Boundary,
            (Framing::Boundary | Framing::Inside(_), missing) => Framing::Inside(missing),
        };
        self.len += taken;
        taken
    }

    /// Takes in bytes that need no parsing: opaque traffic, or more of a long frame.
    fn extend_blindly(&mut self) -> usize {
        self.extend(if self.from.framing == Framing::Opaque { usize::MAX } else { self.missing() })
    }

    fn send(&mut self) {
        if self.len > 0 {
            self.to.send(&self.from.inbox.bytes()[..self.len]);
            self.from.inbox.consume(std::mem::take(&mut self.len));
        }
    }

    fn swallow(&mut self, unit: Unit) {
        self.send();
        self.from.inbox.consume(unit.len);
    }

    fn insert(&mut self, frame: &[u8]) {
        self.send();
        self.to.send(frame);
    }
}

/// What one pass over an inbox did.
#[derive(Default)]
struct Moved {
    payload: u64,
    error: Option<Error>,
}

impl Moved {
    /// `missing` bytes of the frame have yet to come, and are counted when they do.
    fn count(&mut self, meaning: Meaning, missing: usize) -> u64 {
        let Meaning::Payload(bytes) = meaning else { return 0 };
        let bytes = bytes.saturating_sub(missing) as u64;
        self.payload += bytes;
        bytes
    }
}

impl<L: Leg> Engine<L> {
    pub(super) fn forward_input(&mut self, now: Instant) {
        let awaits_tag = self.awaits_tag();
        let Self { client, upstream, codec, pacer, hold, .. } = self;
        // With the kubelet gone, input is still read for its pings and echoes, and dropped.
        let delivering = upstream.outlet.is_open();
        let mut run = Run { from: client, to: upstream, len: 0 };
        let mut moved = Moved::default();
        let mut held = false;
        loop {
            let blind = run.extend_blindly();
            pacer.sent(blind);
            moved.payload += blind as u64;
            let unit = match codec.peek(Side::Client, run.rest()) {
                Ok(Some(unit)) => unit,
                Ok(None) => break,
                Err(error) => break moved.error = Some(error),
            };
            match unit.meaning {
                // Answered here, since a ping that meets a closing runtime resets its unsent output.
                Meaning::Ping if run.to.at_boundary() => {
                    let pong = codec.pong(run.rest());
                    run.from.reply(&pong);
                    run.swallow(unit);
                    continue;
                }
                Meaning::Echo(_) => {
                    hold.echoed(now);
                    run.swallow(unit);
                    continue;
                }
                Meaning::Goodbye if delivering && (awaits_tag || !pacer.settled()) => break held = true,
                Meaning::Other if delivering && awaits_tag && codec.ends_resizing(run.rest()) => {
                    break held = true;
                }
                Meaning::Payload(_) | Meaning::Status | Meaning::Ping | Meaning::Goodbye => {}
                Meaning::ConnectionReset(_) | Meaning::Other => {}
            }
            if delivering {
                if let Some(token) = pacer.marker_before(unit.len) {
                    run.insert(&codec.ping(Side::Upstream, token));
                }
                if !pacer.admits(unit.len) {
                    break held = true;
                }
            }
            if let Err(error) = codec.commit(Side::Client, run.rest()) {
                break moved.error = Some(error);
            }
            if unit.meaning == Meaning::Goodbye {
                run.from.said_goodbye = true;
                self.goodbye_sent |= delivering;
                // The runtime reads nothing after it, markers included.
                pacer.stop();
            }
            pacer.sent(run.extend(unit.len));
            moved.count(unit.meaning, run.missing());
        }
        if run.from.source().is_exhausted() && !held && moved.error.is_none() {
            // The last frame is cut short, or there is none. Either way no marker can follow a piece of one.
            held = delivering && run.missing() == 0 && !pacer.settled();
            if !held {
                if !run.rest().is_empty() {
                    run.from.framing = Framing::Opaque;
                }
                pacer.sent(run.extend_blindly());
                pacer.stop();
            }
        }
        run.send();
        if let Some(token) = (held && !pacer.settled()).then(|| pacer.waiting(now)).flatten() {
            run.insert(&codec.ping(Side::Upstream, token));
        }
        self.input = if held { Input::Held } else { Input::Passing };
        if delivering && moved.payload > 0 {
            self.upstream.outlet.payload_queued();
            self.counts.bytes_in += moved.payload;
            self.input_moved(now);
        }
        if let Some(error) = moved.error {
            self.cannot_parse(Side::Client, error, now);
        }
    }

    pub(super) fn forward_output(&mut self, now: Instant) {
        let patience = self.hold_patience();
        let Self { client, upstream, codec, pacer, hold, ending, .. } = self;
        let delivering = client.outlet.is_open();
        let mut run = Run { from: upstream, to: client, len: 0 };
        let mut moved = Moved::default();
        let mut input_moved = false;
        loop {
            moved.payload += run.extend_blindly() as u64;
            let unit = match codec.peek(Side::Upstream, run.rest()) {
                Ok(Some(unit)) => unit,
                Ok(None) => break,
                Err(error) => break moved.error = Some(error),
            };
            match unit.meaning {
                Meaning::Echo(token) => {
                    self.keepalive_unanswered &= token != pacer::NO_MARK;
                    input_moved |= pacer.echoed(token);
                    run.swallow(unit);
                    continue;
                }
                Meaning::ConnectionReset(stream) if self.policy.withhold_resets => {
                    // kubectl keeps the local connection open until its error stream has ended.
                    let mut end = Vec::new();
                    spdy::data(&mut end, stream, true, &[]);
                    run.swallow(unit);
                    run.insert(&end);
                    self.notices.push(Notice::ResetWithheld);
                    continue;
                }
                // A version 5 client would take that for success. It gets our failure when the kubelet closes.
                Meaning::Goodbye if self.dialect.translates_channels() && ending.awaits_finale() => {
                    run.swallow(unit);
                    continue;
                }
                Meaning::Status | Meaning::Goodbye => {
                    let answer = unit.meaning == Meaning::Goodbye && self.goodbye_sent;
                    ending.hear(if answer { Finale::Answer } else { Finale::Over });
                    for token in 0..hold.begin(patience, self.counts.bytes_in, now) {
                        run.insert(&codec.ping(Side::Client, token));
                    }
                    if hold.holding() == Holding::StatusAndFin {
                        break;
                    }
                    run.from.said_goodbye |= unit.meaning == Meaning::Goodbye;
                }
                Meaning::Payload(_) | Meaning::Ping | Meaning::ConnectionReset(_) | Meaning::Other => {}
            }
            if let Err(error) = codec.commit(Side::Upstream, run.rest()) {
                break moved.error = Some(error);
            }
            run.extend(unit.len);
            hold.output(moved.count(unit.meaning, run.missing()));
            // The reply that opens the last stream is such a frame.
            if (unit.meaning, self.told) == (Meaning::Other, Told::StatusToOpen)
                && ending.awaits_finale()
                && let Some(opening) = codec.open_status()
            {
                run.insert(&opening);
                self.told = Told::Nothing;
            }
        }
        run.send();
        if !delivering {
            self.counts.discarded += moved.payload;
        } else if moved.payload > 0 {
            self.client.outlet.payload_queued();
            self.counts.bytes_out += moved.payload;
            self.deadlines.payload_moved(now);
        }
        if input_moved {
            self.input_moved(now);
        }
        if let Some(error) = moved.error {
            self.cannot_parse(Side::Upstream, error, now);
        }
    }

    fn cannot_parse(&mut self, side: Side, error: Error, now: Instant) {
        match error {
            // The peer may know better, but what we cannot read we cannot translate.
            Error::Malformed(_) if !self.dialect.translates_channels() => {
                self.endpoint(side).framing = Framing::Opaque;
                self.pacer.stop();
                self.hold.release();
                self.notices.push(Notice::Unparsed(error));
            }
            Error::Malformed(_) | Error::Oversized(_) => self.refuse(side, error, now),
        }
    }

    /// Ends the session, and passes on nothing more from `side`.
    pub(super) fn refuse(&mut self, side: Side, error: Error, now: Instant) {
        self.endpoint(side).discard();
        self.notices.push(Notice::Refused(error));
        self.end(Reason::ProtocolError, now);
    }
}
