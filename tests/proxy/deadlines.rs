//! Each deadline ends what it should, no sooner than it should, and says so.

use std::time::Instant;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::Stream::{Stdin, Stdout};
use crate::support::*;

#[tokio::test]
async fn an_unfinished_handshake_or_head_is_dropped() {
    let rig = Rig::start(&["--handshake-timeout=2s"]).await;
    let began = Instant::now();
    let before_tls = async |bytes: &[u8]| {
        let mut stream = TcpStream::connect(rig.address).await.unwrap();
        stream.write_all(bytes).await.unwrap();
        let _ = patiently("the close", stream.read_to_end(&mut Vec::new())).await;
        assert_waited(began, 2000);
    };
    let after_tls = async |start: &str, drip: &str| {
        let connection = rig.connect(None).await;
        connection.write(start).await;
        let dripping = async {
            while connection.try_write(drip.as_bytes()).await.is_ok() {
                pause(100).await;
            }
        };
        assert_eq!(text(&during(dripping, connection.read_to_end()).await.0), "");
        assert_waited(began, 2000);
    };
    let second_request = async {
        let client = rig.client(Version::Http1, None).await;
        rig.caller_seen(&client).await;
        let Client::Http1(connection) = client else { unreachable!() };
        let began = Instant::now();
        connection.write("GET /pods HTTP/1.1\r\nHost").await;
        connection.read_to_end().await;
        assert_waited(began, 2000);
    };
    join!(
        before_tls(b""),
        before_tls(b"\x16\x03\x01"),
        after_tls("", ""),
        after_tls("GET /", "a"),
        after_tls("GET / HTTP/1.1\r\nX: ", "a"),
        second_request,
    );
    rig.hangup.metric_reaches("hangup_connection_errors_total handshake_timeout", 6).await;
}

#[tokio::test]
async fn an_exec_that_opens_no_stream_is_ended_but_a_port_forward_is_not() {
    let rig = Rig::start(&["--upgrade-timeout=2s"]).await;
    let forward = rig.upgrade(Ask::port_forward(Wire::PORT_FORWARD[0])).await;
    let exec = rig.upgrade(Ask::exec(Wire::SPDY)).await;
    join!(exec.client.pinging(exec.client.follow()), exec.kubelet.read_to_end());
    assert_waited(exec.began, 2000);
    assert_eq!(rig.closed(&exec.pod).await["reason"], "upgrade_timeout");
    forward.open_stream(1, "error").await;
}

/// tokio-rs/tokio#4556, kubernetes/kubernetes#67659.
#[tokio::test]
async fn a_side_that_never_closes_is_reaped_after_the_other_has() {
    let rig = Rig::start(&["--half-close-timeout=1s"]).await;
    let fds = rig.hangup.fds();
    let stubborn_kubelet = async |wire| {
        let session = rig.exec(wire).await;
        session.client.connection.finish(End::CloseNotify).await;
        join!(session.kubelet.read_to_end(), session.client.assert_cut("--half-close-timeout"));
        assert_waited(session.began, 1000);
        session
    };
    let stubborn_client = async |wire| {
        let session = rig.exec(wire).await;
        session.kubelet.exit(3).await;
        assert_eq!(session.client.pinging(rig.closed(&session.pod)).await["exit_code"], 3);
        assert_waited(session.began, 1000);
        session
    };
    let only_a_goodbye = async |wire| {
        let session = rig.exec(wire).await;
        session.kubelet.report(0).await;
        assert_eq!(rig.closed(&session.pod).await["reason"], "half_close_timeout");
        session
    };
    let _still_open_at_our_end = join!(
        join_all(Wire::USUAL.map(&stubborn_kubelet)),
        join_all(Wire::USUAL.map(&stubborn_client)),
        join_all(Wire::USUAL.map(&only_a_goodbye)),
    );
    rig.hangup.fds_fall_to(fds).await;
}

/// shadowsocks/shadowsocks-rust#1195.
#[tokio::test]
async fn output_that_trickles_on_after_a_half_close_is_not_cut() {
    let rig = Rig::start(&["--half-close-timeout=1500ms"]).await;
    join_all(Wire::USUAL.map(async |wire| {
        let session = rig.exec(wire).await;
        session.client.connection.finish(End::CloseNotify).await;
        for _ in 0..35 {
            session.kubelet.send(Stdout, ".").await;
            pause(100).await;
        }
        session.finish(4).await;
        assert_eq!(session.client.received(Stdout), 35);
    }))
    .await;
}

#[tokio::test]
async fn the_end_of_stdin_starts_no_timer() {
    let rig = Rig::start(&["--half-close-timeout=200ms"]).await;
    join_all([Wire::SPDY, Wire::V5].map(async |wire| {
        let session = rig.exec(wire).await;
        let stdin = session.client.id(Stdin);
        let end =
            if wire.has_channels() { Frame::Data(255, vec![0]) } else { Frame::Data(stdin, Vec::new()) };
        session.client.write(end.clone()).await;
        assert_eq!(session.kubelet.next().await, Some(end));
        pause(800).await;
        session.finish(0).await;
    }))
    .await;
}

/// kubernetes/kubectl#1208.
#[tokio::test]
async fn a_client_whose_host_has_died_is_reaped() {
    join_all([("500ms", false), ("0", false), ("0", true)].map(async |(keepalive, flooded)| {
        let rig = Rig::start(&["--dead-peer-timeout=2s", "--keepalive-interval", keepalive]).await;
        let session = rig.exec(Wire::SPDY).await;
        session.client.connection.go_dark();
        let output = async {
            if flooded {
                session.kubelet.flood(Stdout).await;
            }
        };
        during(output, session.kubelet.follow()).await;
        assert_waited(session.began, 1900);
        let expected =
            json!({"reason": "dead_peer", "failure_reported": false, "process_may_be_running": true});
        assert_fields(&rig.closed(&session.pod).await, expected);
    }))
    .await;
}

#[tokio::test]
async fn a_dead_kubelet_fails_the_command_and_a_dead_log_reader_is_dropped() {
    let rig = Rig::start(&["--dead-peer-timeout=2s"]).await;
    let client = rig.client(Version::Http1, None).await;
    let call = client.get("/containerLogs/default/box/main?follow=true").await;
    let mut log = rig.kubelet.request().await.stream().await;
    let _body = call.response().await;
    let Client::Http1(connection) = &client else { unreachable!() };
    connection.go_dark();
    log.send(b"a line\n").await;

    let exec = async |wire| {
        let session = rig.exec(wire).await;
        session.kubelet.connection.go_dark();
        session.client.assert_cut("--dead-peer-timeout").await;
        assert_waited(session.began, 1900);
    };
    join!(join_all(Wire::USUAL.map(exec)), log.cancelled());
}

#[tokio::test]
async fn a_reader_that_pauses_for_longer_than_the_dead_peer_timeout_loses_nothing() {
    let rig = Rig::start(&["--dead-peer-timeout=1s", "--half-close-timeout=1s"]).await;
    // The smaller output has all left the kubelet before the reader wakes.
    let cases = Wire::USUAL.into_iter().flat_map(|wire| [(wire, MIB), (wire, 12 * MIB)]);
    join_all(cases.map(async |(wire, len)| {
        let (session, output) = (rig.exec(wire).await, pattern(len));
        let write = async {
            session.kubelet.send(Stdout, &output).await;
            session.kubelet.exit(0).await;
        };
        let read = async {
            pause(3000).await;
            session.client.assert_exited(0).await;
        };
        join!(write, read);
        assert_same(&session.client.bytes(Stdout), &output);
    }))
    .await;
}

#[tokio::test]
async fn blocked_input_is_cut_only_once_its_client_has_gone() {
    let rig = Rig::start(&["--blind-stall-timeout=1s"]).await;
    let input = pattern(8 * MIB);
    let upload = async |(via, leaves)| {
        let Session { client, kubelet, pod, began } = rig.open(Ask::exec(Wire::SPDY).via(via)).await;
        let runtime = kubelet.read_until("a marker", || kubelet.pings() > 0);
        // More than the kernel holds, so this ends only if hangup reads on.
        join!(client.send(Stdin, &input), runtime);
        if leaves {
            client.leave(End::CloseNotify).await;
            assert_eq!(rig.closed(&pod).await["reason"], "blind_stall_timeout");
            return assert_waited(began, 1000);
        }
        pause(2500).await;
        assert_same(&kubelet.read(Stdin, input.len()).await, &input);
        join!(kubelet.exit(0), client.assert_exited(0));
    };
    let cases =
        [Via::Direct, Via::Relay, Via::Translator].into_iter().flat_map(|via| [(via, true), (via, false)]);
    join_all(cases.map(upload)).await;
}

/// cri-o/cri-o#6699.
#[tokio::test]
async fn a_stalled_session_holds_little_and_is_cut_with_its_reason() {
    let rig = Rig::start(&["--stall-timeout=1500ms"]).await;
    let quiet = rig.exec(Wire::SPDY).await;
    let memory = rig.hangup.memory();
    let unread_output = async |wire| {
        let session = rig.exec(wire).await;
        session.kubelet.flood(Stdout).await;
        assert_waited(session.began, 1500);
        assert!(rig.hangup.memory() < memory + 8 * MIB);
        session.client.assert_cut("--stall-timeout").await;
        assert_eq!(rig.closed(&session.pod).await["reason"], "stall_timeout");
    };
    let unread_input = async |wire| {
        let session = rig.exec(wire).await;
        during(session.client.flood(Stdin), session.client.assert_cut("--stall-timeout")).await;
        assert_waited(session.began, 1500);
    };
    join!(join_all(Wire::USUAL.map(unread_output)), join_all(Wire::USUAL.map(unread_input)));
    quiet.finish(0).await;
}

/// On SPDY, an end with no status reads as success, however little of the output came.
#[tokio::test]
async fn a_deadline_that_passes_after_the_command_has_ended_still_leaves_a_status() {
    join_all(["--stall-timeout=1s", "--idle-timeout=1500ms"].map(async |flag| {
        let rig = Rig::start(&[flag]).await;
        // More than the client's socket takes, and little enough for hangup to read up to the status.
        let (session, output) = (rig.exec(Wire::SPDY).await, pattern(250 * KIB));
        session.kubelet.send(Stdout, &output).await;
        session.kubelet.exit(7).await;
        pause(2500).await;
        session.client.assert_exited(7).await;
        assert_same(&session.client.bytes(Stdout), &output);
    }))
    .await;
}

/// A translating apiserver invents a success when the status is missing.
#[tokio::test]
async fn a_deadline_that_passes_while_the_status_is_held_does_not_lose_it() {
    let rig = Rig::start(&["--idle-timeout=2s", "--half-close-timeout=2500ms"]).await;
    let session = rig.open(Ask::exec(Wire::SPDY).via(Via::Translator)).await;
    session.client.echoes.set(false);
    let command = async {
        session.kubelet.send(Stdout, pattern(2 * MIB)).await;
        session.kubelet.exit(7).await;
    };
    join!(command, session.client.assert_exited(7));
}

#[tokio::test]
async fn a_host_that_dies_while_bytes_wait_is_found_too() {
    let rig = Rig::start(&["--dead-peer-timeout=1s", "--blind-stall-timeout=1s"]).await;
    join_all([Stdout, Stdin].map(async |stream| {
        let Session { client, kubelet, pod, .. } = rig.exec(Wire::SPDY).await;
        let dies = async {
            if stream == Stdin {
                kubelet.read_until("a marker", || kubelet.pings() > 0).await;
            }
            rig.hangup.rests().await;
            client.connection.go_dark();
            kubelet.echoes.set(false);
            kubelet.follow().await;
            rig.closed(&pod).await
        };
        let line = during(if stream == Stdin { &client } else { &kubelet }.flood(stream), dies).await;
        assert!(["dead_peer", "blind_stall_timeout"].contains(&line["reason"].as_str().unwrap()), "{line}");
    }))
    .await;
}

#[tokio::test]
async fn connections_that_never_send_a_request_do_not_hold_up_a_drain() {
    let rig = Rig::start(&["--drain-timeout=0"]).await;
    let _silent = (TcpStream::connect(rig.address).await.unwrap(), rig.connect(None).await);
    rig.hangup.metric_reaches("hangup_connections", 2).await;
    rig.hangup.terminate();
    assert!(rig.hangup.exit().await.success());
}
