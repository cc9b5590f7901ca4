//! No lost output: the end of a download outlasts a closing kubelet, late pings and a slow reader.

use std::time::Instant;

use crate::support::Stream::{Error, Stdin, Stdout};
use crate::support::*;

/// Like a runtime, closes as soon as its last byte is in the kernel, without reading what has come.
async fn download(Session { client, kubelet, .. }: Session, output: &[u8]) -> Peer {
    let command = async move {
        kubelet.send(Stdout, output).await;
        kubelet.exit(0).await;
    };
    join!(command, client.pinging(client.read_slowly(5)));
    client
}

/// kubernetes/kubernetes#60140, kubernetes/kubernetes#124571, apache/airflow#32111.
#[tokio::test]
async fn a_slow_reader_that_pings_gets_every_byte_then_the_status_then_the_close() {
    let rig = Rig::start(&[]).await;
    let output = pattern(6 * MIB);
    join_all([Wire::SPDY, Wire::WEBSOCKET, Wire::V5].map(async |wire| {
        let client = download(rig.exec(wire).await, &output).await;
        client.assert_exited(0).await;
        assert_same(&client.bytes(Stdout), &output);
        assert_eq!(
            client.frames().iter().rfind(|frame| matches!(frame, Frame::Data(..))),
            Some(&Frame::Data(client.id(Error), Vec::new()))
        );
    }))
    .await;
}

#[tokio::test]
async fn a_forwarded_port_delivers_everything_to_a_slow_reader_in_every_form() {
    let rig = Rig::start(&[]).await;
    let output = pattern(2 * MIB);
    join_all(Wire::PORT_FORWARD.map(async |wire| {
        let Session { client, kubelet, .. } = rig.open(Ask::port_forward(wire).via(Via::Relay)).await;
        let server = async {
            kubelet.send(Stdout, &output).await;
            kubelet.leave(End::CloseNotify).await;
        };
        join!(server, client.pinging(client.read_slowly(5)));
        assert_same(&client.bytes(Stdout), &output);
    }))
    .await;
}

#[tokio::test]
async fn without_hangup_the_same_download_is_cut_short() {
    let pki = Pki::new();
    let (kubelet, ask) = (Kubelet::start(&pki, Version::Http1), Ask::exec(Wire::SPDY));
    let client = Connection::new(dial(kubelet.address, pki.client_config(None), "http/1.1").await.unwrap());
    client.write(ask.request()).await;
    let (client, kubelet) = (ask.peer(client, true), ask.peer(kubelet.request().await.hijack(), false));
    let session = Session { client, kubelet, pod: String::new(), began: Instant::now() };
    let client = download(session, &pattern(2 * MIB)).await;
    assert!(client.received(Stdout) < 2 * MIB && client.received(Error) == 0);
}

#[tokio::test]
async fn pings_are_answered_here_and_never_reach_the_kubelet() {
    let rig = Rig::start(&["--keepalive-interval=0"]).await;
    for ask in [Ask::exec(Wire::SPDY), Ask::exec(Wire::V5), Ask::port_forward(Wire::Tunnel)] {
        let session = rig.open(ask).await;
        session.client.ping().await;
        session.client.read_frame(Frame::Pong(vec![0, 0, 0, 1])).await;
        session.assert_alive().await;
        assert_eq!(session.kubelet.pings(), 0);

        // A ping of the kubelet's is the client's to answer.
        session.kubelet.write(Frame::Ping(vec![0, 0, 0, 2])).await;
        session.client.read_frame(Frame::Ping(vec![0, 0, 0, 2])).await;
        session.kubelet.read_frame(Frame::Pong(vec![0, 0, 0, 2])).await;
    }
}

#[tokio::test]
async fn input_to_a_kubelet_that_has_closed_does_not_stop_its_output() {
    let rig = Rig::start(&[]).await;
    // hangup sees the close only if all of this fits into its buffers.
    let output = pattern(MIB / 4);
    join_all(Wire::USUAL.map(async |wire| {
        let Session { client, kubelet, .. } = rig.exec(wire).await;
        kubelet.send(Stdout, &output).await;
        kubelet.exit(9).await;
        kubelet.read_to_end().await;
        drop(kubelet);
        // All of it is written before any output is read.
        client.send(Stdin, pattern(8 * MIB)).await;
        client.assert_exited(9).await;
        assert_same(&client.bytes(Stdout), &output);
    }))
    .await;
}

#[tokio::test]
async fn both_ways_at_once_with_slow_readers_loses_nothing() {
    let (input, output) = (pattern(6 * MIB + 1), pattern(6 * MIB));
    let asks = [Ask::exec(Wire::SPDY), Ask::exec(Wire::V5), Ask::port_forward(Wire::Tunnel)];
    let rig = Rig::start(&["--threads=2"]).await;
    join_all(asks.map(async |ask| {
        let Session { client, kubelet, .. } = rig.open(ask).await;
        let both_read = eventually("both transfers", async || {
            (kubelet.received(Stdin) >= input.len() && client.received(Stdout) >= output.len()).then_some(())
        });
        let work = async {
            join!(
                client.send(Stdin, &input),
                kubelet.send(Stdout, &output),
                client.read_slowly(2),
                kubelet.read_slowly(1)
            )
        };
        client.pinging(during(work, both_read)).await;
        assert_same(&kubelet.bytes(Stdin), &input);
        assert_same(&client.bytes(Stdout), &output);
    }))
    .await;
}

#[tokio::test]
async fn frames_that_arrive_a_byte_at_a_time_pass_whole() {
    let rig = Rig::start(&[]).await;
    for ask in [Ask::exec(Wire::SPDY), Ask::exec(Wire::V5), Ask::port_forward(Wire::Tunnel)] {
        let Session { client, kubelet, .. } = rig.open(ask).await;
        for (from, to, stream) in [(&client, &kubelet, Stdin), (&kubelet, &client, Stdout)] {
            for byte in from.encode(&Frame::Data(from.id(stream), b"slowly".into())) {
                from.connection.write([byte]).await;
                pause(1).await;
            }
            assert_eq!(to.read(stream, 6).await, b"slowly");
        }
    }
}

/// tokio-rs/tls#66, rustls/rustls#1637.
#[tokio::test]
async fn a_last_byte_under_back_pressure_arrives_and_a_bare_fin_is_recorded() {
    let rig = Rig::start(&["--keepalive-interval=0"]).await;
    let output = pattern(8 * MIB + 1);
    for (end, unclean) in [(End::CloseNotify, false), (End::BareFin, true)] {
        let Session { client, kubelet, pod, .. } = rig.exec(Wire::SPDY).await;
        let late_read = async {
            rig.hangup.rests().await;
            client.read(Stdout, output.len()).await
        };
        assert_same(&join!(kubelet.send(Stdout, &output), late_read).1, &output);
        kubelet.report(0).await;
        kubelet.connection.finish(end).await;
        client.assert_exited(0).await;
        assert_fields(&rig.closed(&pod).await, json!({"reason": "completed", "unclean": unclean}));
    }
}

#[tokio::test]
async fn behind_a_translator_the_status_waits_for_a_slow_reader() {
    let rig = Rig::start(&[]).await;
    // Our own failure must outlast the reader too.
    join_all([true, false].map(async |exits| {
        let Session { client, kubelet, .. } = rig.open(Ask::exec(Wire::SPDY).via(Via::Translator)).await;
        client.echoes.set(false);
        join!(kubelet.send(Stdout, pattern(2 * MIB)), client.read(Stdout, 2 * MIB));
        if exits {
            kubelet.report(3).await;
        }
        kubelet.leave(End::CloseNotify).await;
        client.read_until("a ping", || client.pings() > 0).await;
        during(client.read_to_end(), rig.hangup.rests()).await;
        assert_eq!(client.text(Error), " ");

        let echoed = Instant::now();
        client.echo_pings_so_far().await;
        match exits {
            true => client.assert_exited(3).await,
            false => client.assert_cut("was lost").await,
        }
        assert_waited(echoed, 500);
    }))
    .await;
}

#[tokio::test]
async fn behind_a_relay_only_the_close_waits_for_the_reader() {
    let rig = Rig::start(&["--half-close-timeout=0"]).await;
    join_all(Wire::USUAL.map(async |wire| {
        let Session { client, kubelet, .. } = rig.open(Ask::exec(wire).via(Via::Relay)).await;
        client.ping().await;
        client.echoes.set(false);
        join!(kubelet.send(Stdout, pattern(MIB)), client.read(Stdout, MIB));
        kubelet.exit(3).await;
        client.read(Error, 2).await;
        during(async { panic!("closed early, with {:?}", client.read_to_end().await) }, rig.hangup.rests())
            .await;
        client.echo_pings_so_far().await;
        client.assert_exited(3).await;
    }))
    .await;
}

#[tokio::test]
async fn the_hold_is_bounded_and_short_commands_are_not_held() {
    let rig = Rig::start(&["--half-close-timeout=1s"]).await;
    let cases = [
        (Via::Translator, 2 * MIB, true),
        (Via::Relay, MIB, true),
        (Via::Translator, 100 * KIB, false),
        (Via::Relay, KIB, false),
        (Via::Direct, 2 * MIB, false),
    ];
    join_all(cases.map(async |(via, len, held)| {
        let session = rig.open(Ask::exec(Wire::SPDY).via(via)).await;
        session.client.echoes.set(false);
        join!(session.kubelet.send(Stdout, pattern(len)), session.client.read(Stdout, len));
        session.finish(3).await;
        assert_eq!(session.client.pings() > 0, held, "{len} bytes via {via:?}");
    }))
    .await;
}

/// kubernetes-sigs/apiserver-network-proxy#255.
#[tokio::test]
async fn stalled_sessions_hold_up_no_others() {
    let rig = Rig::start(&[]).await;
    let (output, input) = (rig.exec(Wire::SPDY).await, rig.exec(Wire::SPDY).await);
    let others = async {
        rig.hangup.rests().await;
        let sessions = join_all((0..40).map(|at| rig.exec(Wire::USUAL[at % 2]))).await;
        join_all(sessions.iter().map(Session::assert_alive)).await;
        rig.assert_serving().await;
        assert_eq!(rig.hangup.metric("hangup_sessions open").await, 42.0);
    };
    during(async { join!(output.kubelet.flood(Stdout), input.client.flood(Stdin)) }, others).await;
}
