//! No false success: a command's own status passes, and a missing one becomes a failure.

use crate::support::Stream::{Error, Resize, Stderr, Stdin, Stdout};
use crate::support::*;

const LOST: &str = "was lost";

#[tokio::test]
async fn exit_codes_pass_unchanged_on_every_protocol() {
    let rig = Rig::start(&[]).await;
    for wire in Wire::EXEC {
        for code in [0, 1, 137, 255] {
            let session = rig.exec(wire).await;
            session.assert_alive().await;
            session.finish(code).await;
            let exit_code = wire.has_json_status().then_some(code);
            let expected = json!({"reason": "completed", "exit_code": exit_code, "failure_reported": false});
            assert_fields(&rig.closed(&session.pod).await, expected);
        }
    }
}

/// kubernetes/kubectl#1726, cri-o/cri-o#9954.
#[tokio::test]
async fn a_kubelet_that_vanishes_fails_the_command_on_every_protocol() {
    let rig = Rig::start(&[]).await;
    let fds = rig.hangup.fds();
    for ask in Wire::EXEC.into_iter().flat_map(|wire| [Ask::exec(wire), Ask::attach(wire)]) {
        for end in [End::CloseNotify, End::BareFin, End::Reset] {
            let Session { client, kubelet, pod, .. } = rig.open(ask.clone()).await;
            kubelet.send(Stdout, "half of it").await;
            kubelet.leave(end).await;
            client.assert_cut(LOST).await;
            assert_eq!(client.text(Stdout), "half of it");
            let expected = json!({"reason": "upstream_lost", "exit_code": 255, "failure_reported": true});
            assert_fields(&rig.closed(&pod).await, expected);
        }
    }
    assert_eq!(rig.hangup.metric("hangup_failures_reported_total upstream_lost").await, 54.0);
    rig.hangup.fds_fall_to(fds).await;
}

#[tokio::test]
async fn on_a_terminal_the_reason_goes_to_stdout() {
    let rig = Rig::start(&[]).await;
    for wire in Wire::EXEC {
        let Session { client, kubelet, .. } = rig.open(Ask::tty(wire)).await;
        kubelet.leave(End::BareFin).await;
        client.assert_failed(LOST).await;
        let screen = client.text(Stdout);
        assert!(screen.starts_with("\r\nhangup: ") && screen.ends_with("\r\n"), "{screen:?}");
        assert_eq!(client.received(Stderr), 0);
    }
}

#[tokio::test]
async fn without_stderr_the_reason_stays_out_of_the_output() {
    let rig = Rig::start(&[]).await;
    for wire in Wire::USUAL {
        let ask =
            Ask { query: "command=tar&output=1".into(), streams: vec![Error, Stdout], ..Ask::exec(wire) };
        let Session { client, kubelet, .. } = rig.open(ask).await;
        kubelet.leave(End::BareFin).await;
        client.assert_failed(LOST).await;
        assert_eq!((client.received(Stdout), client.received(Stderr)), (0, 0));
    }
}

#[tokio::test]
async fn streams_are_found_by_their_headers_in_any_order() {
    let rig = Rig::start(&[]).await;
    for streams in
        [[Stderr, Stdout, Stdin, Error], [Stdout, Error, Stderr, Stdin], [Stdin, Stderr, Error, Stdout]]
    {
        let ask = Ask { streams: streams.into(), ..Ask::exec(Wire::SPDY) };
        let Session { client, kubelet, .. } = rig.open(ask.clone()).await;
        kubelet.send(Stdout, "output").await;
        kubelet.leave(End::BareFin).await;
        client.assert_cut(LOST).await;
        assert_eq!(client.text(Stdout), "output");

        let session = rig.open(ask).await;
        session.finish(3).await;
        assert_eq!(rig.closed(&session.pod).await["exit_code"], 3);
    }
    let ask = Ask { streams: vec![Resize, Stdout, Stdin, Error], ..Ask::tty(Wire::SPDY) };
    let Session { client, kubelet, .. } = rig.open(ask).await;
    kubelet.leave(End::BareFin).await;
    client.assert_failed(LOST).await;
}

#[tokio::test]
async fn death_in_the_middle_of_a_frame_corrupts_nothing() {
    let rig = Rig::start(&[]).await;
    for wire in Wire::EXEC {
        for (stream, len, kept) in
            [(Stdout, 100, 1), (Stdout, 100, 50), (Stdout, MIB, MIB / 2), (Error, 60, 30)]
        {
            let Session { client, kubelet, .. } = rig.exec(wire).await;
            kubelet.send(Stdout, "whole").await;
            let frame = kubelet.encode(&Frame::Data(kubelet.id(stream), vec![b'x'; len]));
            kubelet.connection.write(&frame[..kept]).await;
            kubelet.leave(End::CloseNotify).await;
            client.assert_cut(LOST).await;
            assert_eq!(client.text(Stdout), "whole");
        }
    }
}

#[tokio::test]
async fn a_real_status_is_never_replaced() {
    let rig = Rig::start(&[]).await;
    let status = r#"{"status":"Failure","message":"no such file","reason":"InternalError"}"#;
    for wire in Wire::EXEC {
        let Session { client, kubelet, pod, .. } = rig.exec(wire).await;
        kubelet.send(Error, &status[..20]).await;
        kubelet.send(Error, &status[20..]).await;
        kubelet.leave(End::BareFin).await;
        client.follow().await;
        assert_eq!((client.text(Error), client.text(Stderr)), (status.into(), String::new()));
        assert!(matches!(client.frames().last(), Some(Frame::GoAway | Frame::Close(1000, _))));
        assert_fields(&rig.closed(&pod).await, json!({"reason": "completed", "failure_reported": false}));
    }
}

#[tokio::test]
async fn behind_an_apiserver_a_spdy_status_is_begun_at_once_so_that_a_crash_is_no_success() {
    let (on, off) = join!(Rig::start(&[]), Rig::start(&["--require-status=off"]));
    let mut sessions = Vec::new();
    for (rig, wire, via, expected) in [
        (&on, Wire::SPDY, Via::Relay, " "),
        (&on, Wire::SPDY, Via::Translator, " "),
        (&on, Wire::SPDY, Via::Direct, ""),
        (&on, Wire::Spdy("v3.channel.k8s.io"), Via::Relay, ""),
        (&on, Wire::V5, Via::Relay, ""),
        (&off, Wire::SPDY, Via::Relay, ""),
    ] {
        let session = rig.open(Ask::exec(wire).via(via)).await;
        session.assert_alive().await;
        sessions.push((session, expected));
    }
    [&on, &off].iter().for_each(|rig| rig.hangup.signal(rustix::process::Signal::KILL));
    for (Session { client, .. }, expected) in sessions {
        client.read_to_end().await;
        assert_eq!(client.text(Error), expected, "{:?}", client.wire);
    }
}

#[tokio::test]
async fn the_servers_opening_message_on_the_error_channel_is_no_status() {
    let rig = Rig::start(&[]).await;
    for wire in Wire::EXEC.into_iter().filter(|wire| wire.has_channels()) {
        let ask = Ask { query: "command=cat&input=1".into(), ..Ask::exec(wire) };
        let Session { client, kubelet, .. } = rig.upgrade(ask).await;
        kubelet.write(Frame::Data(kubelet.id(Error), Vec::new())).await;
        kubelet.leave(End::CloseNotify).await;
        client.assert_failed(LOST).await;
    }
}

#[tokio::test]
async fn death_inside_a_fragmented_message_closes_with_an_error_code() {
    let rig = Rig::start(&[]).await;
    let Session { client, kubelet, .. } = rig.exec(Wire::V5).await;
    let fragment = websocket_frame(0x02, false, b"\x01the start");
    kubelet.connection.write(&fragment).await;
    kubelet.leave(End::CloseNotify).await;
    assert_eq!(client.connection.read(fragment.len()).await, Ok(fragment));
    assert!(matches!(client.next().await, Some(Frame::Close(1011, why)) if why.contains(LOST)));
}

#[tokio::test]
async fn where_no_status_fits_the_close_is_not_an_orderly_one() {
    let rig = Rig::start(&[]).await;
    // The first version resets its error stream at the start.
    let reset = rig.exec(Wire::Spdy("channel.k8s.io")).await;
    reset.kubelet.write(Frame::Reset(reset.kubelet.id(Error), 5)).await;
    let unopened = rig.upgrade(Ask::exec(Wire::SPDY)).await;
    for (Session { client, kubelet, .. }, line) in [(reset, true), (unopened, false)] {
        kubelet.leave(End::CloseNotify).await;
        assert_ne!(client.follow().await, End::CloseNotify);
        assert!(!client.frames().contains(&Frame::GoAway));
        assert_eq!((client.received(Error), client.text(Stderr).contains(LOST)), (0, line));
    }
}
