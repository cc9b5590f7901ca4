use std::sync::Arc;

use super::super::read_ahead::ROUND;
use super::*;

const FRAME: usize = 32 << 10;
const MIB_IN_FRAMES: usize = 32;

/// A session whose runtime takes nothing, and whose client has `mib` more to send.
fn blocked(budget: &Arc<Budget>, via: Via, mib: usize) -> Sim {
    let mut sim = Sim::sharing(budget, Setup::SPDY.with(Guard::Takeover), via, Settings::default()).open();
    sim.upstream.far().room = Some(100_000);
    stream(&mut sim, Client, mib * MIB_IN_FRAMES);
    // The first sample is the last to show progress.
    sim.pass(seconds(5));
    sim
}

fn roomy() -> Arc<Budget> {
    Budget::new(256 << 20)
}

fn leave(sim: &mut Sim) {
    sim.client.far().has_left = true;
    sim.hang_up(Client, End::Unclean);
}

fn assert_delivers(sim: &mut Sim, mib: usize) {
    sim.upstream.far().room = None;
    sim.settle();
    assert_eq!(sim.upstream.take().len(), mib * MIB_IN_FRAMES * (FRAME + 8));
}

#[test]
fn a_client_that_wrote_and_left_is_sent_nothing_and_its_input_arrives() {
    for via in [Via::Direct, Via::Relay, Via::Translator] {
        let mut sim = blocked(&roomy(), via, 6);
        leave(&mut sim);
        sim.pass(seconds(299));
        assert_delivers(&mut sim, 6);
    }
}

#[test]
fn a_close_behind_blocked_input_is_found_at_the_deadline() {
    for via in [Via::Direct, Via::Relay, Via::Translator] {
        let mut sim = blocked(&roomy(), via, 12);
        leave(&mut sim);
        sim.pass(seconds(299));
        assert_eq!(sim.progress().state, State::Open);
        sim.pass(seconds(1));
        assert_eq!(reason(&sim), Some(Reason::BlindStallTimeout));
    }
}

#[test]
fn a_live_client_is_never_cut_however_much_it_has_to_send() {
    for (via, mib) in [(Via::Translator, 6), (Via::Translator, 70), (Via::Relay, 40)] {
        let mut sim = blocked(&roomy(), via, mib);
        sim.pass(seconds(3600));
        assert!(sim.progress().buffered < 2 * ROUND + (4 << 20));
        assert_eq!(read(&sim, Client).probes > 0, mib > 32);
        assert_delivers(&mut sim, mib);
    }
}

#[test]
fn a_client_that_leaves_after_the_deadline_is_noticed() {
    for (mib, within) in [(6, 0), (44, 300)] {
        let mut sim = blocked(&roomy(), Via::Translator, mib);
        sim.pass(seconds(310));
        sim.hang_up(Client, End::Unclean);
        sim.pass(seconds(within));
        assert!(upstream_is_free(&sim));
    }
}

#[test]
fn with_no_room_a_probe_finds_a_dead_client_but_not_before_the_deadline() {
    let mut sim = blocked(&Budget::new(0), Via::Relay, 12);
    leave(&mut sim);
    sim.pass(seconds(299));
    assert_eq!(sim.progress().state, State::Open);
    sim.pass(seconds(1));
    assert_eq!(reason(&sim), Some(Reason::BlindStallTimeout));
}

#[test]
fn behind_a_translator_a_session_waits_for_room_and_is_counted() {
    let budget = roomy();
    let mut other = budget.account();
    other.hold(256 << 20, 0);
    let mut sim = blocked(&budget, Via::Translator, 12);
    sim.hang_up(Client, End::Unclean);
    sim.pass(seconds(3600));
    assert_eq!((upstream_is_free(&sim), sim.events.last()), (false, Some(&Event::Undecided)));
    drop(other);
    sim.pass(seconds(1));
    assert!(upstream_is_free(&sim));
}

#[test]
fn a_quiet_client_gives_back_the_room_that_it_did_not_need() {
    let budget = roomy();
    let mut sim = blocked(&budget, Via::Translator, 6);
    sim.pass(seconds(300));
    assert!(budget.used() > ROUND);
    sim.pass(seconds(1));
    assert!(budget.used() < 10 << 20);
}

#[test]
fn a_runtime_that_reads_slowly_keeps_the_input_of_a_departed_client_coming() {
    let mut sim = blocked(&roomy(), Via::Translator, 1);
    leave(&mut sim);
    for _ in 0..10 {
        sim.pass(seconds(200));
        sim.upstream.far().health.acknowledged += 1;
    }
    sim.pass(seconds(299));
    assert!(!upstream_is_free(&sim));
    // The last read shows at the next sample.
    sim.pass(seconds(6));
    assert!(upstream_is_free(&sim));
}

#[test]
fn a_taken_over_session_takes_in_what_the_kubelets_buffers_would_have() {
    for (output_room, mib, unread_mib) in [(None, 7, 0), (None, 20, 11), (Some(0), 60, 0)] {
        let mut sim = Sim::opened(Setup::SPDY.with(Guard::Takeover), Via::Relay, Settings::default());
        (sim.upstream.far().room, sim.client.far().room) = (Some(0), output_room);
        stream(&mut sim, Upstream, 1);
        stream(&mut sim, Client, mib * MIB_IN_FRAMES);
        sim.pass(seconds(10));
        assert_eq!(sim.client.far().to_proxy.len() >> 20, unread_mib);
        assert_delivers(&mut sim, mib);
    }
}

#[test]
fn observe_neither_probes_nor_cuts() {
    let settings = Settings { observe: true, ..Settings::default() };
    for (mib, observed) in [(6, true), (40, false)] {
        let mut sim = Sim::opened(Setup::SPDY.with(Guard::None), Via::Relay, settings);
        sim.upstream.far().room = Some(100_000);
        stream(&mut sim, Client, mib * MIB_IN_FRAMES);
        leave(&mut sim);
        sim.pass(seconds(3600));
        assert_eq!(sim.events.contains(&Event::Observed(Reason::BlindStallTimeout)), observed);
        assert_delivers(&mut sim, mib);
    }
}
