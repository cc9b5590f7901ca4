use super::super::sim::translation::{EXEC, TranslatedSim};
use super::super::sim::{encoded, message};
use super::*;
use crate::wire::spdy;
use crate::wire::websocket::Opcode;

/// The command prints 128 KiB and ends.
fn finish(sim: &mut Sim) {
    stream(sim, Upstream, 4);
    sim.send(Upstream, &sim.ending(SUCCESS));
    sim.hang_up(Upstream, End::Closed);
}

#[test]
fn a_websocket_client_that_never_pings_is_sent_nothing_that_it_must_answer() {
    let mut sim = Sim::opened(Setup::WEBSOCKET, Via::Relay, Settings::default());
    finish(&mut sim);
    assert_eq!(sim.client.far().fin, None);
    sim.pass(seconds(30));
    let client = read(&sim, Client);
    assert_eq!((client.pings, &client.status[..], sim.client.far().fin), (0, SUCCESS, Some(true)));
}

#[test]
fn a_client_that_pings_is_waited_for_until_the_session_is_idle_and_holds_no_runtime() {
    for setup in EXECS {
        let mut sim = Sim::opened(setup, Via::Relay, Settings::default());
        finish(&mut sim);
        sim.pass(seconds(5));
        sim.send(Client, &sim.client_ping());
        sim.pass(seconds(4 * 3600 - 6));
        assert!(upstream_is_free(&sim) && sim.client.far().fin.is_none());
        sim.pass(seconds(1));
        sim.hang_up(Client, End::Closed);
        assert_eq!((reason(&sim), sim.client.far().fin), (Some(Reason::Completed), Some(true)));
    }
}

#[test]
fn a_lag_of_a_while_ago_does_not_delay_the_status() {
    for (quiet, delayed) in [(0, true), (15, false)] {
        let mut sim = Sim::opened(Setup::SPDY, Via::Translator, Settings::default());
        for _ in 0..15 {
            sim.client.far().room = Some(0);
            stream(&mut sim, Upstream, 32);
            sim.pass(seconds(1));
            sim.client.far().room = None;
            sim.settle();
        }
        sim.pass(seconds(quiet));
        sim.send(Upstream, &[sim.payload(Upstream, b"exit"), sim.ending(SUCCESS)].concat());
        let mut client = PeerReader::new(Client);
        client.keep_up(&mut sim);
        assert_eq!(client.status.is_empty(), delayed);
    }
}

#[test]
fn a_websocket_upload_to_a_command_that_reads_late_moves_in_every_minute() {
    let mut sim = TranslatedSim::opened(EXEC.with(Guard::Takeover), Via::Relay, Settings::default()).sim;
    sim.upstream.far().room = Some(100_000);
    sim.send(Client, &message(Client, Opcode::Ping, &[]));
    sim.send(Client, &message(Client, Opcode::Binary, &[&[0; 32 << 10]]).repeat(40 * 32));
    sim.pass(seconds(10));
    for _ in 0..4 {
        let before = sim.client.far().to_proxy.len();
        sim.pass(seconds(59));
        assert!((3 << 20..9 << 20).contains(&(before - sim.client.far().to_proxy.len())));
    }
}

#[test]
fn a_goaway_shows_that_the_command_has_ended_only_where_success_has_no_status() {
    for (subprotocol, ended) in [("v4.channel.k8s.io", false), ("v2.channel.k8s.io", true)] {
        let mut sim = Sim::opened(Setup { subprotocol, ..Setup::SPDY }, Via::Direct, Settings::default());
        sim.send(Upstream, &encoded(|out| spdy::goaway(out, 0)));
        sim.hang_up(Upstream, End::Closed);
        sim.hang_up(Client, End::Closed);
        assert_eq!(sim.outcome.unwrap().command_ended, ended);
    }
}
