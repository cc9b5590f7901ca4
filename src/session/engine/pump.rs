//! Moves one direction's frames from its source to its destination. The gate makes every choice.

use std::task::Context;
use std::time::Instant;

use super::endpoint::{Framing, Want};
use super::gate::{Gate, HoldReason, Ruling};
use super::leg::Leg;
use super::messages::Event;
use super::peers::Peers;
use crate::wire::Error;
use crate::wire::codec::{Meaning, Side, Unit};

/// Reads once at most, and forwards what has come. Returns whether anything changed.
///
/// After an error the frames ahead of the bad one have been forwarded, and the session must end.
pub fn run<L: Leg>(
    from: Side,
    want: Want,
    peers: &mut Peers<L>,
    gate: &mut Gate,
    events: &mut Vec<Event>,
    cx: &mut Context<'_>,
    now: Instant,
) -> Result<bool, Error> {
    let read = peers.endpoint(from).read(cx, want);
    let mut moved = false;
    let held = loop {
        match forward(from, peers, gate, events, now) {
            Ok(Forwarded::Something) => {}
            Ok(Forwarded::Nothing(held)) => break Ok(held),
            Err(error @ Error::Malformed(_)) if gate.relays_unread(from, peers) => {
                peers.endpoint(from).framing = Framing::Opaque;
                events.push(Event::Unparsed(error));
            }
            Err(error @ (Error::Malformed(_) | Error::Oversized(_))) => break Err(error),
        }
        moved = true;
    };
    peers.send_admitted(from);
    moved |= gate.set_held(from, held.unwrap_or(None));
    held.and(read).map(|read| read || moved)
}

enum Forwarded {
    Something,
    /// More bytes are needed, or the gate holds the next frame back.
    Nothing(Option<HoldReason>),
}

/// Deals with the next frame, or with the next bytes that need no parsing.
fn forward<L: Leg>(
    from: Side,
    peers: &mut Peers<L>,
    gate: &mut Gate,
    events: &mut Vec<Event>,
    now: Instant,
) -> Result<Forwarded, Error> {
    let Peers { client, upstream, codec, .. } = peers;
    let source = if from == Side::Client { client } else { upstream };
    let unread = source.inbox.unread();
    let (unit, ruling) = match source.framing {
        Framing::Inside(len) if !unread.is_empty() => return Ok(pass(from, payload(len), peers, gate, now)),
        Framing::Opaque if !unread.is_empty() => {
            return Ok(pass(from, payload(unread.len()), peers, gate, now));
        }
        Framing::Inside(_) | Framing::Opaque => return Ok(Forwarded::Nothing(None)),
        Framing::Boundary => match codec.peek(from, unread)? {
            Some(unit) => (Some(unit), gate.admit(from, unit, peers, events, now)),
            None if source.source().is_exhausted() => (None, gate.admit_end(from, peers)),
            None => return Ok(Forwarded::Nothing(None)),
        },
    };
    let unread = peers.endpoint(from).inbox.unread().len();
    match (ruling, unit) {
        (Ruling::Hold(reason), _) => return Ok(Forwarded::Nothing(Some(reason))),
        (Ruling::Pass | Ruling::Drop, None) if unread == 0 => return Ok(Forwarded::Nothing(None)),
        (Ruling::Pass, None) => peers.endpoint(from).framing = Framing::Opaque,
        (Ruling::Pass, Some(unit)) => {
            let source = if from == Side::Client { &peers.client } else { &peers.upstream };
            peers.codec.commit(from, source.inbox.unread())?;
            pass(from, unit, peers, gate, now);
        }
        (Ruling::Drop, unit) => {
            peers.send_admitted(from);
            peers.endpoint(from).inbox.consume(unit.map_or(unread, |unit| unit.len));
        }
    }
    Ok(Forwarded::Something)
}

/// Lets as much of `unit` through as has come. The rest is counted when it follows.
fn pass<L: Leg>(from: Side, unit: Unit, peers: &mut Peers<L>, gate: &mut Gate, now: Instant) -> Forwarded {
    let source = peers.endpoint(from);
    let len = source.inbox.admit(unit.len);
    let missing = unit.len - len;
    if source.framing != Framing::Opaque {
        source.framing = if missing == 0 { Framing::Boundary } else { Framing::Inside(missing) };
    }
    let meaning = match unit.meaning {
        Meaning::Payload(bytes) => Meaning::Payload(bytes.saturating_sub(missing)),
        whole => whole,
    };
    peers.passed(from, meaning, now);
    gate.passed(from, Unit { meaning, len }, peers);
    Forwarded::Something
}

fn payload(len: usize) -> Unit {
    Unit { meaning: Meaning::Payload(len), len }
}
