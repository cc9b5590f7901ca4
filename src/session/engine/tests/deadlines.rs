use super::*;
use crate::model::TcpHealth;

fn idle_after(timeout: u64) -> Settings {
    Settings { idle: Idle::all(Some(seconds(timeout))), ..Settings::default() }
}

#[test]
fn pings_do_not_restart_the_idle_timer_but_one_byte_does() {
    for (setup, side) in [(Setup::SPDY, Client), (Setup::WEBSOCKET, Upstream), (Setup::TUNNEL, Client)] {
        let mut sim = Sim::opened(setup, Via::Relay, idle_after(100));
        sim.pass(seconds(99));
        sim.send(side, &sim.payload(side, b"x"));
        for _ in 0..99 {
            sim.pass(seconds(1));
            sim.send(Client, &sim.client_ping());
            PeerReader::new(Upstream).keep_up(&mut sim);
        }
        assert!(!upstream_is_free(&sim));
        sim.pass(seconds(1));
        assert!(upstream_is_free(&sim));
        sim.hang_up(Client, End::Closed);
        sim.hang_up(Upstream, End::Closed);
        assert_eq!(reason(&sim), Some(Reason::IdleTimeout));
    }
}

#[test]
fn our_own_keepalives_filling_a_frozen_client_do_not_restart_the_idle_timer() {
    let mut sim = Sim::opened(Setup::WEBSOCKET, Via::Relay, idle_after(100));
    sim.client.far().room = Some(5);
    sim.pass(seconds(100));
    assert!(upstream_is_free(&sim));
}

#[test]
fn a_terminal_is_warned_a_minute_ahead() {
    let mut sim = Sim::opened(Setup::TTY, Via::Relay, idle_after(900));
    sim.pass(seconds(839));
    assert_eq!(read(&sim, Client).frames, b"");
    sim.pass(seconds(1));
    assert!(String::from_utf8_lossy(&read(&sim, Client).frames).contains("will be closed in 1m"));
    sim.pass(seconds(60));
    assert_failed(&sim, Reason::IdleTimeout);
}

#[test]
fn observe_reports_each_quiet_spell_once_and_ends_nothing() {
    let mut sim = Sim::opened(Setup::TTY, Via::Relay, Settings { observe: true, ..idle_after(10) });
    sim.pass(seconds(100));
    assert_eq!(read(&sim, Client).frames, b"");
    sim.send(Client, &sim.payload(Client, b"x"));
    sim.pass(seconds(100));
    assert_eq!(sim.events, vec![Event::Observed(Reason::IdleTimeout); 2]);
    assert!(!upstream_is_free(&sim));
}

#[test]
fn an_exec_must_open_a_stream_but_a_port_forward_need_not() {
    for (setup, cut) in [(Setup::SPDY, true), (Setup::PORT_FORWARD, false), (Setup::WEBSOCKET, false)] {
        let mut sim = Sim::new(setup, Via::Direct, Settings::default());
        sim.pass(seconds(29));
        assert!(!upstream_is_free(&sim));
        sim.pass(seconds(1));
        assert_eq!(upstream_is_free(&sim), cut);
    }
}

#[test]
fn a_spdy_client_hears_nothing_before_it_has_spoken() {
    let mut sim = Sim::new(Setup::PORT_FORWARD, Via::Direct, Settings::default());
    sim.pass(seconds(100));
    assert_eq!(sim.client.take(), b"");
}

#[test]
fn a_quiet_session_is_kept_alive_both_ways() {
    for setup in EXECS {
        let mut sim = Sim::opened(setup, Via::Direct, Settings::default());
        let mut runtime = PeerReader::new(Upstream);
        for _ in 0..4 {
            sim.pass(seconds(15));
            runtime.keep_up(&mut sim);
        }
        assert_eq!((read(&sim, Client).probes, runtime.pings), (4, 4));
        sim.pass(seconds(600));
        assert_eq!(
            read(&sim, Upstream).pings,
            1,
            "pings must not pile up in a runtime that is not answering"
        );
    }
}

#[test]
fn a_reader_that_stops_is_cut_only_by_a_stall_timeout_and_told_when_it_returns() {
    for stall in [None, Some(seconds(100))] {
        let mut sim = Sim::opened(Setup::SPDY, Via::Relay, Settings { stall, ..Settings::default() });
        sim.client.far().room = Some(0);
        stream(&mut sim, Upstream, 100);
        sim.pass(seconds(10));
        assert!(sim.upstream.far().to_proxy.len() > 90 * (32 << 10));
        sim.pass(seconds(180));
        assert_eq!(upstream_is_free(&sim), stall.is_some());
        sim.client.far().room = None;
        sim.settle();
        if stall.is_some() {
            assert_failed(&sim, Reason::StallTimeout);
        }
    }
}

#[test]
fn a_reader_that_drains_the_kernel_slowly_is_neither_stalled_nor_half_closed() {
    let mut sim =
        Sim::opened(Setup::SPDY, Via::Direct, Settings { stall: Some(seconds(20)), ..Settings::default() });
    sim.client.far().health.unsent = 1 << 20;
    stream(&mut sim, Upstream, 1);
    sim.send(Upstream, &sim.ending(SUCCESS));
    sim.hang_up(Upstream, End::Closed);
    for _ in 0..100 {
        sim.client.far().health.acknowledged += 100;
        sim.pass(seconds(10));
    }
    assert_eq!(sim.progress().state, State::Lingering);
    sim.client.far().health.unsent = 0;
    sim.pass(seconds(36));
    assert_eq!(reason(&sim), Some(Reason::HalfCloseTimeout));
}

#[test]
fn a_host_that_answers_nothing_is_dead_but_one_with_a_full_window_is_not() {
    for (unanswered, silence, dead) in [(1, 900, false), (14, 899, false), (2, 900, true)] {
        let mut sim = Sim::opened(Setup::SPDY, Via::Relay, Settings::default());
        sim.client.far().health =
            TcpHealth { unsent: 1, unanswered, silence: seconds(silence), ..TcpHealth::default() };
        sim.send(Upstream, &sim.payload(Upstream, b"x"));
        sim.pass(seconds(6));
        assert_eq!(sim.upstream.far().fin.is_some(), dead);
        sim.hang_up(Upstream, End::Closed);
        assert_eq!(reason(&sim), dead.then_some(Reason::DeadPeer));
    }
}

#[test]
fn after_a_fin_a_trickle_goes_on_and_silence_is_reaped() {
    let mut sim = Sim::opened(Setup::SPDY, Via::Direct, Settings::default());
    sim.hang_up(Client, End::Closed);
    for _ in 0..10 {
        sim.pass(seconds(29));
        sim.send(Upstream, &sim.payload(Upstream, b"x"));
    }
    assert_eq!(sim.client.take(), sim.payload(Upstream, b"x").repeat(10));
    sim.pass(seconds(30));
    assert_eq!(reason(&sim), Some(Reason::HalfCloseTimeout));
}

#[test]
fn a_client_has_30_s_to_ask_for_a_stream_and_the_runtime_any_time_to_accept_it() {
    let mut silent = Sim::new(Setup::SPDY, Via::Relay, Settings::default());
    silent.pass(seconds(29));
    assert!(!upstream_is_free(&silent));
    silent.pass(seconds(1));
    assert!(upstream_is_free(&silent));

    for answer in [None, Some(seconds(30))] {
        let mut sim = Sim::new(translation::EXEC, Via::Relay, Settings { answer, ..Settings::default() });
        sim.settle();
        sim.pass(seconds(3600));
        assert_eq!(upstream_is_free(&sim), answer.is_some());
    }
}
