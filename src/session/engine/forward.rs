//! Moves whole frames from one peer's inbox to the other peer, in runs as long as possible.

use std::time::{Duration, Instant};

use super::leg::Leg;
use super::peer::Peer;
use super::{Engine, Notice};
use crate::model::Reason;
use crate::wire::Error;
use crate::wire::codec::{Meaning, Side, Unit};

/// The frames at the front of an inbox that are cleared to pass, sent in one piece.
struct Run<'a, L> {
    from: &'a mut Peer<L>,
    to: &'a mut Peer<L>,
    len: usize,
}

impl<L: Leg> Run<'_, L> {
    fn rest(&self) -> &[u8] {
        &self.from.inbox.bytes()[self.len..]
    }

    /// Takes in as much of the next `len` bytes as has come, and returns how much that is.
    fn extend(&mut self, len: usize) -> usize {
        let taken = len.min(self.rest().len());
        self.from.mid_frame = len - taken;
        self.len += taken;
        taken
    }

    /// Takes in bytes that need no parsing: unparsed traffic, or more of a long frame.
    fn extend_blindly(&mut self) -> usize {
        self.extend(if self.from.unparsed { self.rest().len() } else { self.from.mid_frame })
    }

    fn send(&mut self) {
        self.to.send(&self.from.inbox.bytes()[..self.len]);
        self.from.inbox.consume(std::mem::take(&mut self.len));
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
        let Self { client, upstream, codec, pacer, hold, .. } = self;
        // With the kubelet gone, input is still read for its pings and echoes, and dropped.
        let delivering = !upstream.unreachable;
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
                Meaning::Goodbye if delivering && !pacer.settled() => break held = true,
                Meaning::Payload(_) | Meaning::Status | Meaning::Ping | Meaning::Goodbye | Meaning::Other => {
                }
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
                // The runtime reads nothing after it, markers included.
                pacer.disable();
            }
            pacer.sent(run.extend(unit.len));
            moved.count(unit.meaning, run.from.mid_frame);
        }
        if run.from.exhausted && !held && moved.error.is_none() {
            // The last frame is cut short, or there is none. Either way no marker can follow a piece of one.
            held = delivering && run.from.mid_frame == 0 && !pacer.settled();
            if !held {
                pacer.sent(run.extend(run.rest().len()));
                pacer.disable();
            }
        }
        run.send();
        if let Some(token) = held.then(|| pacer.waiting(now)).flatten() {
            run.insert(&codec.ping(Side::Upstream, token));
        }
        self.input_held = held;
        self.upstream.owed_payload |= moved.payload > 0;
        if delivering {
            self.bytes_in += moved.payload;
            if moved.payload > 0 {
                self.discarded = 0;
                self.lifecycle.payload_moved(now);
            }
        }
        if let Some(error) = moved.error {
            self.cannot_parse(Side::Client, error, now);
        }
    }

    pub(super) fn forward_output(&mut self, now: Instant) {
        let patience = self.hold_patience();
        let Self { client, upstream, codec, pacer, hold, .. } = self;
        let delivering = !client.unreachable;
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
                    input_moved |= pacer.echoed(token);
                    self.again |= self.input_held;
                    run.swallow(unit);
                    continue;
                }
                Meaning::Status | Meaning::Goodbye => {
                    self.finished = true;
                    for token in 0..hold.begin(patience, self.bytes_in, now) {
                        run.insert(&codec.ping(Side::Client, token));
                    }
                    if hold.holds_status() {
                        break;
                    }
                    run.from.said_goodbye |= unit.meaning == Meaning::Goodbye;
                }
                Meaning::Payload(_) | Meaning::Ping | Meaning::Other => {}
            }
            if let Err(error) = codec.commit(Side::Upstream, run.rest()) {
                break moved.error = Some(error);
            }
            run.extend(unit.len);
            hold.output(moved.count(unit.meaning, run.from.mid_frame));
            // The reply that opens the last stream is such a frame.
            if unit.meaning == Meaning::Other
                && self.status_to_open
                && !self.finished
                && let Some(opening) = codec.open_status()
            {
                run.insert(&opening);
                self.status_to_open = false;
            }
        }
        run.send();
        self.client.owed_payload |= moved.payload > 0;
        if delivering {
            self.bytes_out += moved.payload;
        } else {
            self.discarded = if input_moved { 0 } else { self.discarded + moved.payload };
        }
        if input_moved || (delivering && moved.payload > 0) {
            self.lifecycle.payload_moved(now);
        }
        if let Some(error) = moved.error {
            self.cannot_parse(Side::Upstream, error, now);
        }
    }

    pub(super) fn hold_patience(&self) -> Duration {
        self.policy.half_close.unwrap_or(Duration::MAX)
    }

    fn cannot_parse(&mut self, side: Side, error: Error, now: Instant) {
        let peer = match side {
            Side::Client => &mut self.client,
            Side::Upstream => &mut self.upstream,
        };
        match error {
            Error::Malformed(_) => {
                peer.unparsed = true;
                self.pacer.disable();
                self.hold.release();
                self.notices.push(Notice::Unparsed(error));
            }
            Error::Oversized(_) => self.refuse(side, error, now),
        }
        self.again = true;
    }

    /// Ends the session, and passes on nothing more from `side`.
    pub(super) fn refuse(&mut self, side: Side, error: Error, now: Instant) {
        let peer = match side {
            Side::Client => &mut self.client,
            Side::Upstream => &mut self.upstream,
        };
        peer.discard();
        self.notices.push(Notice::Refused(error));
        self.end(Reason::ProtocolError, now);
    }
}
