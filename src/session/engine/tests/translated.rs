use super::super::sim::translation::{EXEC, SUCCESS, TranslatedSim};
use super::super::sim::{encoded, message};
use super::*;
use crate::wire::spdy;
use crate::wire::websocket::Opcode;

fn opened() -> TranslatedSim {
    TranslatedSim::opened(EXEC, Via::Relay, Settings::default())
}

fn send(peers: &mut TranslatedSim, payload: &[u8]) {
    peers.sim.send(Client, &message(Client, Opcode::Binary, &[payload]));
    peers.read();
}

#[test]
fn opens_the_streams_of_the_query_and_greets_as_a_runtime_does() {
    for (query, streams, greeting) in [
        ("input=1&output=1&error=1", &["error", "stdin", "stdout", "stderr"][..], 1),
        ("output=1&error=1&tty=1", &["error", "stdout", "resize"], 1),
        ("error=1", &["error", "stderr"], 2),
        ("input=1", &["error", "stdin"], 3),
    ] {
        let peers = TranslatedSim::new(Setup { query, ..EXEC }, Via::Relay, Settings::default());
        assert_eq!(peers.streams.iter().map(|(name, _)| name).collect::<Vec<_>>(), streams);
        assert_eq!(peers.output, [(greeting, Vec::new())]);
    }
}

#[test]
fn input_waits_for_the_runtimes_replies_even_if_its_client_has_left() {
    let mut peers = TranslatedSim::new(EXEC, Via::Relay, Settings::default());
    send(&mut peers, b"\0early");
    peers.sim.hang_up(Client, End::Closed);
    peers.read();
    assert!(peers.input.is_empty() && !peers.goaway);
    peers.reply();
    assert_eq!(peers.input, [(peers.id("stdin"), Some(b"early".to_vec()))]);
    assert!(peers.goaway);
}

#[test]
fn a_runtime_that_never_replies_fails_the_command_at_the_operators_timeout() {
    let settings = Settings { answer: Some(seconds(30)), ..Settings::default() };
    let mut peers = TranslatedSim::new(EXEC, Via::Relay, settings);
    peers.sim.pass(seconds(30));
    peers.read();
    assert_eq!(peers.close, Some(1011));
}

#[test]
fn drops_what_kubernetes_own_translator_drops() {
    let mut peers = opened();
    for payload in [
        &b""[..],
        b"\0",
        b"\x01out",
        b"\x04{}",
        b"\x09?",
        b"\xff\x01",
        b"\xff\x04",
        b"\xff\0",
        b"\0late",
        b"\xff\0",
    ] {
        send(&mut peers, payload);
    }
    assert_eq!((&peers.input[..], peers.close), (&[(peers.id("stdin"), None)][..], None));
}

#[test]
fn a_malformed_frame_from_either_side_ends_the_session_with_a_reason() {
    let unmasked = message(Upstream, Opcode::Binary, &[b"\0x"]);
    let huge = b"\x82\xff\0\0\0\0\x40\0\0\0mask!".to_vec();
    let signals =
        [&b"\xff"[..], b"\xff\x05", b"\xff\0\0"].map(|signal| message(Client, Opcode::Binary, &[signal]));
    let from_client =
        [unmasked, huge, message(Client, Opcode::Continuation, &[b"\0x"]), b"\x83\x80....".to_vec()];
    let from_runtime = [&b"\x80\x09 a later version"[..], b"\x80\x03\0\x02\0\xff\xff\xff"];
    let cases = signals.iter().chain(&from_client).map(|bytes| (Client, &bytes[..]));
    for (side, bytes) in cases.chain(from_runtime.map(|bytes| (Upstream, bytes))) {
        let mut peers = opened();
        peers.sim.send(side, bytes);
        peers.read();
        assert_eq!((peers.exit_code(), peers.close), (Some(255), Some(1000)), "{bytes:?}");
        assert!(String::from_utf8_lossy(&peers.output[0].1).contains(Reason::ProtocolError.message()));
    }
}

#[test]
fn a_goaway_with_no_status_is_no_success() {
    let mut peers = opened();
    peers.sim.send(Upstream, &encoded(|out| spdy::goaway(out, 0)));
    peers.sim.hang_up(Upstream, End::Closed);
    peers.read();
    assert_eq!(peers.exit_code(), Some(255));
}

#[test]
fn output_that_follows_the_status_goes_ahead_of_it() {
    let mut peers = opened();
    let frames =
        [peers.data("error", &SUCCESS[..9]), peers.data("stdout", b"late"), peers.ending(&SUCCESS[9..])];
    peers.sim.send(Upstream, &frames.concat());
    peers.read();
    assert_eq!(peers.output, [(1, b"late".to_vec()), (3, SUCCESS.to_vec())]);
}

#[test]
fn however_the_client_leaves_the_runtime_gets_a_goaway() {
    for end in [None, Some(End::Unclean), Some(End::Broken)] {
        let mut peers = opened();
        match end {
            None => peers.sim.send(Client, &message(Client, Opcode::Close, &[&1000u16.to_be_bytes()])),
            Some(end) => peers.sim.hang_up(Client, end),
        }
        peers.sim.hang_up(Upstream, End::Closed);
        peers.read();
        assert!(peers.goaway && peers.sim.outcome.is_some_and(|outcome| !outcome.command_ended));
        // One that only half-closed must not take that for success.
        assert_eq!(peers.exit_code(), (end == Some(End::Unclean)).then_some(255));
    }
}

#[test]
fn a_pong_goes_out_with_every_256_kib_of_output() {
    let mut peers = opened();
    peers.sim.send(Upstream, &peers.data("stdout", &[0; 32 << 10]).repeat(32));
    peers.read();
    assert_eq!(peers.pongs, 4);
}

#[test]
fn a_client_whose_ping_is_stuck_behind_its_input_gets_pongs_and_one_that_never_pings_gets_none() {
    for pings in [true, false] {
        let mut peers = TranslatedSim::opened(EXEC.with(Guard::Takeover), Via::Relay, Settings::default());
        peers.sim.upstream.far().room = Some(100_000);
        let input = message(Client, Opcode::Binary, &[&[0; 32 << 10]]).repeat(200);
        peers.sim.send(Client, &[input, message(Client, Opcode::Ping, &[]).repeat(pings.into())].concat());
        for _ in 0..5 {
            peers.sim.pass(seconds(30));
            peers.read();
            assert_eq!(std::mem::take(&mut peers.pongs) > 0, pings);
        }
    }
}
