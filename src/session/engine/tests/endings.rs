use super::super::sim::{ERROR, STDOUT, encoded, message};
use super::*;
use crate::wire::spdy;
use crate::wire::websocket::{self, Opcode};

#[test]
fn a_kill_fails_the_command_with_its_reason() {
    for setup in EXECS {
        let mut sim = Sim::opened(setup, Via::Translator, Settings::default());
        sim.control(Control::End(Reason::Killed));
        sim.settle();
        assert!(upstream_is_free(&sim));
        assert_failed(&sim, Reason::Killed);
    }
}

#[test]
fn a_real_status_is_never_replaced() {
    for setup in EXECS {
        let mut sim = Sim::opened(setup, Via::Direct, Settings::default());
        let status = status::failure(7, "real");
        let ending = sim.ending(&status);
        // The kubelet dies during its goodbye.
        sim.send(Upstream, &ending[..ending.len() - 2]);
        sim.hang_up(Upstream, End::Broken);
        sim.control(Control::End(Reason::Killed));
        sim.hang_up(Client, End::Closed);
        assert_eq!(sim.client.take(), ending);
        assert_eq!(sim.outcome.unwrap().exit_code, Some(7));
    }
}

#[test]
fn the_greeting_on_the_error_channel_is_no_status() {
    let mut sim = Sim::opened(Setup::WEBSOCKET, Via::Direct, Settings::default());
    sim.send(Upstream, &message(Upstream, Opcode::Binary, &[&[3]]));
    sim.hang_up(Upstream, End::Closed);
    assert_failed(&sim, Reason::UpstreamLost);
}

#[test]
fn inside_a_fragmented_message_the_close_code_carries_the_failure() {
    let mut sim = Sim::opened(Setup::WEBSOCKET, Via::Direct, Settings::default());
    let fragment = b"\x02\x03\x01ab";
    sim.send(Upstream, fragment);
    sim.hang_up(Upstream, End::Closed);
    let why = format!("hangup: {}", Reason::UpstreamLost.message());
    assert_eq!(
        sim.client.take(),
        [fragment.to_vec(), encoded(|out| websocket::close(out, None, 1011, &why))].concat()
    );
}

#[test]
fn with_no_stream_for_a_status_the_close_is_unclean() {
    let mut sim =
        Sim::opened(Setup { subprotocol: "channel.k8s.io", ..Setup::SPDY }, Via::Direct, Settings::default());
    let reset_error_stream = b"\x80\x03\0\x03\0\0\0\x08\0\0\0\x05\0\0\0\x05";
    sim.send(Upstream, reset_error_stream);
    sim.hang_up(Upstream, End::Closed);
    assert_eq!(sim.client.far().fin, Some(false));
    assert_eq!(read(&sim, Client).status, b"");
}

#[test]
fn a_late_ping_never_reaches_the_kubelet_or_ends_the_linger() {
    let mut sim = Sim::opened(Setup::SPDY, Via::Direct, Settings::default());
    sim.send(Client, &sim.client_ping());
    sim.send(Upstream, &sim.ending(SUCCESS));
    sim.hang_up(Upstream, End::Closed);
    sim.send(Client, &sim.client_ping());
    assert_eq!((sim.upstream.take(), read(&sim, Client).pongs), (Vec::<u8>::new(), 1));
    assert_eq!(sim.progress().state, State::Lingering);
}

#[test]
fn a_client_that_floods_pings_and_reads_nothing_is_not_read() {
    let mut sim = Sim::opened(Setup::SPDY, Via::Direct, Settings::default());
    sim.client.far().room = Some(0);
    sim.send(Client, &sim.client_ping().repeat(100_000));
    sim.pass(seconds(10));
    assert!(sim.client.far().to_proxy.len() > 900_000);
    sim.client.far().room = None;
    sim.settle();
    assert_eq!(read(&sim, Client).pongs, 100_000);
}

#[test]
fn what_cannot_be_parsed_is_relayed_as_it_is() {
    let mut sim = Sim::opened(Setup::WEBSOCKET, Via::Direct, Settings::default());
    let strange = b"\xf3\x09 a later version of the protocol";
    for (from, to) in [(Client, Upstream), (Upstream, Client)] {
        sim.send(from, strange);
        assert_eq!(sim.link(to).take(), strange);
    }
    sim.pass(seconds(100));
    sim.hang_up(Upstream, End::Closed);
    assert_eq!((sim.client.take(), sim.upstream.take()), (Vec::<u8>::new(), Vec::<u8>::new()));
    assert!(matches!(sim.events[..], [Event::Unparsed(_), Event::Unparsed(_), Event::LeftUpstream { .. }]));
}

#[test]
fn an_oversized_control_frame_ends_the_session_and_is_not_passed_on() {
    let mut sim = Sim::opened(Setup::SPDY, Via::Direct, Settings::default());
    sim.send(Client, b"\x80\x03\0\x01\0\xff\xff\xff and so on");
    assert_eq!(sim.upstream.take(), encoded(|out| spdy::goaway(out, STDOUT)));
    assert_failed(&sim, Reason::ProtocolError);
}

/// Sends 20 MiB and a status, to a client that takes `pause` over each MiB.
fn download(via: Via, pause: Duration) -> (Sim, PeerReader) {
    let mut sim = Sim::opened(Setup::SPDY, via, Settings::default());
    for _ in 0..20 {
        sim.client.far().room = Some(0);
        stream(&mut sim, Upstream, 32);
        sim.pass(pause);
        sim.client.far().room = None;
        sim.settle();
        drop(sim.client.take());
    }
    sim.send(Upstream, &sim.ending(SUCCESS));
    sim.hang_up(Upstream, End::Closed);
    let client = read(&sim, Client);
    (sim, client)
}

#[test]
fn behind_a_translator_the_status_waits_for_a_slow_reader_but_the_kubelet_does_not() {
    let (mut sim, mut client) = download(Via::Translator, seconds(1));
    assert!(upstream_is_free(&sim));
    sim.pass(seconds(3));
    client.keep_up(&mut sim);
    sim.pass(seconds(6));
    client.read(&sim);
    assert_eq!(client.status, b"");
    sim.pass(seconds(8));
    client.read(&sim);
    assert_eq!(client.status, SUCCESS);
}

#[test]
fn a_deadline_after_the_command_has_ended_does_not_cost_its_status() {
    let settings =
        Settings { stall: Some(seconds(2)), idle: Idle::all(Some(seconds(2))), ..Settings::default() };
    for (via, room) in
        [(Via::Translator, None), (Via::Translator, Some(2 << 20)), (Via::Direct, Some(2 << 20))]
    {
        let mut sim = Sim::opened(Setup::SPDY, via, settings);
        sim.client.far().room = room;
        let frames = sim.payload(Upstream, &[0; 32 << 10]).repeat(64);
        sim.upstream.far().end = Some(End::Closed);
        sim.send(Upstream, &[frames, sim.ending(SUCCESS)].concat());
        sim.pass(seconds(31));
        sim.client.far().room = None;
        sim.hang_up(Client, End::Closed);
        assert_eq!(read(&sim, Client).status, SUCCESS);
    }
}

#[test]
fn a_fast_reader_waits_for_nothing_but_its_echo() {
    let (mut sim, mut client) = download(Via::Translator, Duration::from_millis(2));
    client.keep_up(&mut sim);
    assert_eq!(client.status, SUCCESS);
}

#[test]
fn a_client_that_never_echoes_still_gets_its_status() {
    let (mut sim, mut client) = download(Via::Translator, seconds(1));
    sim.pass(seconds(120));
    client.read(&sim);
    assert_eq!(client.status, SUCCESS);
}

#[test]
fn behind_a_relay_only_the_fin_waits() {
    let (mut sim, mut client) = download(Via::Relay, seconds(1));
    sim.pass(seconds(40));
    assert_eq!((&client.status[..], sim.client.far().fin), (SUCCESS, None));
    client.keep_up(&mut sim);
    assert_eq!(sim.client.far().fin, Some(true));
}

#[test]
fn short_commands_and_direct_callers_see_no_ping() {
    let (sim, client) = download(Via::Direct, seconds(1));
    assert_eq!((client.pings, sim.client.far().fin), (0, Some(true)));
    let mut sim = Sim::opened(Setup::SPDY, Via::Translator, Settings::default());
    sim.send(Upstream, &sim.ending(SUCCESS));
    assert_eq!(sim.client.take(), sim.ending(SUCCESS));
}

#[test]
fn behind_a_relay_the_fin_also_waits_after_a_cut_or_much_input() {
    for from in [Upstream, Client] {
        let mut sim = Sim::opened(Setup::SPDY, Via::Relay, Settings::default());
        stream(&mut sim, from, 2);
        sim.control(Control::End(Reason::Killed));
        sim.pass(seconds(10));
        let mut client = read(&sim, Client);
        assert!(upstream_is_free(&sim));
        assert_eq!((status::exit_code(&client.status), sim.client.far().fin), (Some(255), None));
        client.keep_up(&mut sim);
        assert_eq!(sim.client.far().fin, Some(true));
    }
}

#[test]
fn the_status_is_begun_once_and_only_when_every_stream_is_open() {
    let mut sim = Sim::new(Setup { query: "output=1", ..Setup::SPDY }, Via::Relay, Settings::default());
    sim.open_stream(ERROR, "error");
    assert_eq!(read(&sim, Client).status, b"");
    sim.open_stream(STDOUT, "stdout");
    sim.send(Upstream, &encoded(|out| spdy::data(out, STDOUT, true, &[])));
    assert_eq!(read(&sim, Client).status, status::OPENING);
    sim.send(Upstream, &sim.ending(SUCCESS));
    assert_eq!(sim.client.take(), sim.ending(SUCCESS));
}

#[test]
fn our_own_cut_says_goodbye_to_the_runtime_and_a_clients_leaving_does_not() {
    for setup in EXECS {
        let mut sim = Sim::opened(setup, Via::Relay, Settings::default());
        let ending = sim.ending(b"");
        sim.control(Control::End(Reason::Shutdown));
        sim.hang_up(Client, End::Closed);
        let goodbye = read(&sim, Upstream).frames;
        match setup.websocket {
            true => {
                assert_eq!(websocket::WebSocketHead::parse(&goodbye).unwrap().unwrap().opcode, Opcode::Close)
            }
            false => assert!(goodbye.len() == 16 && ending.ends_with(&goodbye)),
        }
        // Output that crosses the goodbye is read, so that our close is no reset.
        stream(&mut sim, Upstream, 3);
        assert_eq!((sim.outcome, sim.upstream.far().to_proxy.len()), (None, 0));
        sim.pass(seconds(1));
        assert_eq!(sim.upstream.far().closed, Some(false));
        assert!(sim.outcome.is_some_and(|outcome| outcome.goodbye_sent && !outcome.command_ended));

        let mut sim = Sim::opened(setup, Via::Relay, Settings::default());
        sim.hang_up(Client, End::Unclean);
        sim.hang_up(Upstream, End::Closed);
        assert_eq!((sim.upstream.take(), sim.outcome.unwrap().goodbye_sent), (Vec::new(), false));
    }
}

#[test]
fn the_answer_to_a_clients_close_does_not_mean_that_the_command_has_ended() {
    let mut sim = Sim::opened(Setup::WEBSOCKET, Via::Relay, Settings::default());
    for side in [Client, Upstream] {
        sim.send(side, &message(side, Opcode::Close, &[&1000u16.to_be_bytes()]));
    }
    sim.hang_up(Upstream, End::Closed);
    sim.hang_up(Client, End::Closed);
    let outcome = sim.outcome.unwrap();
    assert_eq!((outcome.reason, outcome.command_ended), (Reason::ClientClosed, false));
}

#[test]
fn a_held_status_delays_a_reader_that_has_everything_by_under_15_seconds() {
    for pause in [seconds(1), seconds(30)] {
        let (mut sim, mut client) = download(Via::Translator, pause);
        sim.pass(seconds(30));
        client.keep_up(&mut sim);
        assert_eq!(client.status, b"");
        sim.pass(seconds(14));
        client.read(&sim);
        assert_eq!(client.status, SUCCESS);
    }
}

#[test]
fn a_resumable_copy_ends_as_on_a_stock_cluster_only_when_the_kubelet_is_lost() {
    let copy = Setup {
        query: "output=1&error=1&command=sh&command=-c&command=tar+cf+-+/a+|+tail+-c%2B0",
        ..Setup::SPDY
    };
    let open = || {
        let mut sim = Sim::new(copy, Via::Relay, Settings::default());
        [(ERROR, "error"), (STDOUT, "stdout"), (1, "stderr")]
            .iter()
            .for_each(|(id, role)| sim.open_stream(*id, role));
        sim
    };
    let mut sim = open();
    sim.hang_up(Upstream, End::Broken);
    assert_eq!((read(&sim, Client).status, sim.client.far().fin), (Vec::new(), Some(true)));

    let mut sim = open();
    sim.control(Control::End(Reason::Shutdown));
    sim.settle();
    assert_failed(&sim, Reason::Shutdown);
}

#[test]
fn only_the_report_of_a_reset_connection_is_withheld_from_a_port_forward() {
    let start =
        "error forwarding port 80 to pod 1f, uid : failed to execute portforward in network namespace: ";
    let reset = format!("{start}read tcp4 127.0.0.1:1->127.0.0.1:80: read: connection reset by peer");
    let refused = format!("{start}dial tcp4 127.0.0.1:80: connect: connection refused");
    for (stream, text, withhold_resets, withheld) in [
        (ERROR, &reset, true, true),
        (ERROR, &reset, false, false),
        (ERROR, &refused, true, false),
        (STDOUT, &reset, true, false),
    ] {
        let mut sim =
            Sim::opened(Setup::PORT_FORWARD, Via::Relay, Settings { withhold_resets, ..Settings::default() });
        let frame = encoded(|out| spdy::data(out, stream, false, text.as_bytes()));
        sim.send(Upstream, &frame);
        let end = encoded(|out| spdy::data(out, stream, true, &[]));
        assert_eq!(sim.client.take(), if withheld { end } else { frame });
        assert_eq!(sim.events.contains(&Event::ResetWithheld), withheld);
    }
}

#[test]
fn behind_a_relay_the_fin_outwaits_a_slow_reader_whose_output_the_buffers_swallowed() {
    let mut sim = Sim::opened(Setup::SPDY, Via::Relay, Settings::default());
    stream(&mut sim, Upstream, 150);
    sim.send(Upstream, &sim.ending(SUCCESS));
    sim.hang_up(Upstream, End::Closed);
    // 5 MB at 50 kB/s.
    sim.pass(seconds(100));
    assert_eq!(sim.client.far().fin, None);
    sim.pass(seconds(60));
    assert_eq!(sim.client.far().fin, Some(true));
}
