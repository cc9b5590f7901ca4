//! The engine on a simulated clock.

mod command;
mod deadlines;
mod endings;
mod late_readers;
mod memory;
mod pacing;
mod read_ahead;
mod rules;
mod shield;
mod translated;

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::sim::reader::PeerReader;
use super::sim::{Setup, Sim, properties, translation};
use super::{Budget, Control, End, Event, Idle, Search, Settings};
use crate::model::{Guard, Reason, State, Via};
use crate::wire::codec::Side::{self, Client, Upstream};
use crate::wire::status;

const EXECS: [Setup; 2] = [Setup::SPDY, Setup::WEBSOCKET];
const SUCCESS: &[u8] = br#"{"status":"Success"}"#;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn stream(sim: &mut Sim, from: Side, frames: usize) {
    let frame = sim.payload(from, &[b'x'; 32 << 10]);
    sim.send(from, &frame.repeat(frames));
}

fn read(sim: &Sim, side: Side) -> PeerReader {
    let mut reader = PeerReader::new(side);
    reader.read(sim);
    reader
}

/// We have closed, or have said goodbye to an upstream that is sure to read it.
fn upstream_is_free(sim: &Sim) -> bool {
    let far = sim.upstream.far();
    far.closed.is_some() || (far.fin.is_some() && sim.engine.closing.deadline().is_some())
}

fn is_unguarded(sim: &Sim) -> bool {
    sim.events.iter().any(|event| matches!(event, Event::LeftUpstream { unguarded: true, .. }))
}

fn reason(sim: &Sim) -> Option<Reason> {
    sim.outcome.map(|outcome| outcome.reason)
}

/// A session whose runtime has echoed once and then stopped reading, with more input behind.
fn blocked_on_stdin(setup: Setup, via: Via, settings: Settings) -> Sim {
    let mut sim = Sim::opened(setup, via, settings);
    stream(&mut sim, Client, 1);
    PeerReader::new(Upstream).keep_up(&mut sim);
    stream(&mut sim, Client, 40);
    sim
}

fn assert_failed(sim: &Sim, why: Reason) {
    let client = read(sim, Client);
    assert_eq!(status::exit_code(&client.status), Some(255));
    let line = format!("hangup: {}", why.message());
    assert_eq!(
        String::from_utf8_lossy(&client.frames).matches(&line).count(),
        2,
        "once as a line, once in the status"
    );
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(10_250), failure_persistence: None, ..Config::default() })]

    #[test]
    fn relays_every_byte(script in prop::collection::vec(any::<u8>(), 0..300)) {
        properties::relays_every_byte(&script);
    }

    #[test]
    fn keeps_the_window(script in prop::collection::vec(any::<u8>(), 0..200)) {
        properties::keeps_the_window(&script);
    }

    #[test]
    fn always_closes(script in prop::collection::vec(any::<u8>(), 0..200)) {
        properties::always_closes(&script);
    }

    #[test]
    fn translation_keeps_bytes_and_order(script in prop::collection::vec(any::<u8>(), 0..300)) {
        translation::keeps_bytes_and_order(&script);
    }

    #[test]
    fn translation_survives_anything(script in prop::collection::vec(any::<u8>(), 0..300)) {
        translation::survives_anything(&script);
    }
}
