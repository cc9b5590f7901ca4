//! Past a limit the answer is quick and names the cause, and what is open goes on.

use tokio::net::TcpStream;

use crate::support::Stream::{Stdin, Stdout};
use crate::support::*;

#[track_caller]
fn assert_refused((status, body): (u16, String), expected: u16, flag: &str) {
    assert!(status == expected && body.starts_with("hangup: ") && body.contains(flag), "{status} {body}");
}

#[tokio::test]
async fn sessions_are_capped_in_all_and_per_pod_while_plain_requests_go_on() {
    let rig = Rig::start(&["--max-sessions=3", "--max-sessions-per-pod=2"]).await;
    let in_pod = |pod| Ask::exec(Wire::SPDY).pod(pod);
    let busy = [rig.open(in_pod("busy")).await, rig.open(in_pod("busy")).await];
    assert_refused(rig.refusal(&in_pod("busy")).await, 429, "(--max-sessions-per-pod)");
    let other = rig.open(in_pod("other")).await;
    for _ in 0..30 {
        assert_refused(rig.refusal(&in_pod("third")).await, 503, "(--max-sessions)");
    }
    rig.assert_serving().await;
    assert_eq!(rig.hangup.get("/readyz").await.0, 200);
    assert_eq!(rig.hangup.metric("hangup_refusals_total max_sessions").await, 30.0);
    assert_fields(
        &rig.hangup.audited("refused", "busy").await,
        json!({"reason": "max_sessions_per_pod", "status": 429}),
    );

    other.finish(0).await;
    rig.closed("other").await;
    rig.open(in_pod("third")).await.assert_alive().await;
    join_all(busy.iter().map(Session::assert_alive)).await;
}

#[tokio::test]
async fn a_request_that_never_reaches_the_kubelet_takes_no_sessions_place() {
    let rig = Rig::start(&["--max-sessions=1", "--upgrade-timeout=0"]).await;
    let _unfinished =
        rig.ask(&Ask { headers: "Transfer-Encoding: chunked\r\n".into(), ..Ask::exec(Wire::SPDY) }).await;
    rig.hangup.rests().await;
    let client = rig.ask(&Ask::exec(Wire::SPDY)).await;
    tokio::select! {
        _ = rig.kubelet.request() => {}
        head = client.response() => panic!("{}", head.line),
    }
}

#[tokio::test]
async fn past_the_connection_limit_only_strangers_are_closed() {
    let rig = Rig::start(&["--max-connections=2", "--handshake-timeout=0"]).await;
    let mut sessions = Vec::new();
    for _ in 0..3 {
        sessions.push(rig.exec(Wire::SPDY).await);
        rig.hangup.metric_reaches("hangup_connections", 0).await;
    }
    let granted = [rig.client(Version::Http1, None).await, rig.client(Version::Http2, None).await];
    for client in &granted {
        rig.caller_seen(client).await;
    }
    let mut crowd = Vec::new();
    for _ in 0..300 {
        crowd.push(TcpStream::connect(rig.hangup.address().await).await.unwrap());
    }
    rig.hangup.metric_reaches("hangup_connection_errors_total overload", 300 - 256).await;
    rig.exec(Wire::V5).await.finish(0).await;
    for client in &granted {
        assert_eq!(rig.caller_seen(client).await, "anonymous");
    }
    join_all(sessions.iter().map(Session::assert_alive)).await;
    drop((granted, crowd));
    rig.hangup.metric_reaches("hangup_connections", 0).await;
}

#[tokio::test]
async fn requests_in_flight_are_capped() {
    let rig = Rig::start(&["--max-requests=1"]).await;
    let client = rig.client(Version::Http2, None).await;
    rig.caller_seen(&client).await;
    let call = client.get("/containerLogs/default/box/main?follow=true").await;
    let mut log = rig.kubelet.request().await.stream().await;
    assert_refused(client.get("/pods").await.answer().await, 503, "--max-requests");
    rig.exec(Wire::SPDY).await.finish(0).await;
    log.send(b"").await;
    drop(log);
    call.answer().await;
    assert_eq!(rig.caller_seen(&client).await, "anonymous");
}

#[tokio::test]
async fn a_head_past_the_limit_gets_431_and_one_below_it_passes() {
    let rig = Rig::start(&["--max-header-bytes=200000"]).await;
    for version in Version::BOTH {
        let client = rig.client(version, None).await;
        let token = "t".repeat(150_000);
        let call = client.call("GET", "/pods", &[("authorization", &token)]).await;
        let request = rig.kubelet.request().await;
        assert!(request.head.all("authorization") == [&token]);
        request.answer(200, "").await;
        call.answer().await;
        let call = client.call("GET", "/pods", &[("authorization", &"t".repeat(210_000))]).await;
        assert_eq!(call.answer().await.0, 431, "{version:?}");
    }
    let ask = Ask { query: format!("command={}", "x".repeat(2_000_000)), ..Ask::exec(Wire::SPDY) };
    assert!([414, 431].contains(&rig.ask(&ask).await.response().await.status()));
}

#[tokio::test]
async fn an_http2_connection_is_told_its_stream_limit() {
    let rig = Rig::start(&["--max-http2-streams=7"]).await;
    let client = rig.client(Version::Http2, None).await;
    rig.caller_seen(&client).await;
    let Client::Http2(sender) = client else { unreachable!() };
    assert_eq!(sender.current_max_send_streams(), 7);
}

/// CVE-2023-26964, hyperium/hyper#2877.
#[tokio::test]
async fn a_flood_of_cancelled_streams_is_bounded_and_others_are_served() {
    let rig = Rig::start(&[]).await;
    rig.assert_serving().await;
    let (memory, fds) = (rig.hangup.memory(), rig.hangup.fds());
    let frame = |kind: u8, flags: u8, id: u32, body: &[u8]| {
        [&[0, 0, body.len() as u8, kind, flags], &id.to_be_bytes()[..], body].concat()
    };
    let get_and_cancel = |id| [frame(1, 5, id, b"\x82\x87\x84\x01\x04node"), frame(3, 0, id, &[0, 0, 0, 8])];
    let flood: Vec<_> = (1..20_000).step_by(2).flat_map(get_and_cancel).collect();
    let client = Connection::new(dial(rig.address, rig.pki.client_config(None), "h2").await.unwrap());
    client.write([b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(), frame(4, 0, 0, b"")].concat()).await;
    let _ = client.try_write(&flood.concat()).await;
    client.read_to_end().await;
    assert!(rig.hangup.memory() < memory + 16 * MIB && rig.hangup.fds() < fds + 10);

    let call = rig.client(Version::Http2, None).await.get("/pods").await;
    let request = eventually("the real request", async || {
        Some(rig.kubelet.request().await).filter(|request| request.head.target() == "/pods")
    });
    request.await.answer(200, "served").await;
    assert_eq!(call.answer().await, (200, "served".into()));
}

#[tokio::test]
async fn with_its_buffers_full_it_still_takes_new_sessions_and_loses_nothing() {
    let rig = Rig::start(&["--max-buffered-bytes=1000"]).await;
    let stalled = rig.exec(Wire::SPDY).await;
    let input = pattern(MIB);
    let meanwhile = async {
        stalled.kubelet.read_until("a marker", || stalled.kubelet.pings() > 0).await;
        rig.hangup.metric_reaches("hangup_memory_tight", 1).await;
        let other = rig.exec(Wire::SPDY).await;
        assert_same(&join!(other.kubelet.send(Stdout, &input), other.client.read(Stdout, MIB)).1, &input);
        assert_same(&stalled.kubelet.read(Stdin, MIB).await, &input);
    };
    join!(stalled.client.send(Stdin, &input), meanwhile);
    rig.hangup.metric_reaches("hangup_buffered_bytes", 0).await;
    assert_eq!(rig.hangup.metric("hangup_memory_tight").await, 0.0);
    rig.exec(Wire::SPDY).await.finish(0).await;
}

#[tokio::test]
async fn running_out_of_fds_is_survived() {
    let rig = Rig::start(&[]).await;
    let (session, early) = (rig.exec(Wire::SPDY).await, rig.connect(None).await);
    let fds = rig.hangup.fds();
    rig.hangup.limit_fds(fds + 10);
    let crowd = join_all((0..40).map(|_| TcpStream::connect(rig.address))).await;
    eventually("the last fd", async || (rig.hangup.fds() >= fds + 10).then_some(())).await;
    rig.hangup.rests().await;
    session.assert_alive().await;
    early.write(Ask::exec(Wire::SPDY).request()).await;
    let status = early.response().await.status();
    assert!(
        [500, 503].contains(&status) && text(&early.read_to_end().await.0).contains("too many open files")
    );

    drop((crowd, early));
    rig.hangup.fds_fall_to(fds - 1).await;
    rig.hangup.rests().await;
    rig.exec(Wire::V5).await.finish(0).await;
    session.finish(0).await;
    assert!(rig.hangup.metric("hangup_connection_errors_total accept").await > 0.0);
}

/// kubernetes/kubernetes#67659, golang/vulndb#4108.
#[tokio::test]
async fn fds_and_tasks_are_back_at_their_start_after_thousands_of_sessions() {
    const SESSIONS: usize = 2000;
    const AT_ONCE: usize = 8;
    let rig = Rig::start(&["--half-close-timeout=200ms", "--audit-log=off"]).await;
    let (fds, tasks) = (rig.hangup.fds(), rig.hangup.metric("hangup_tasks").await);
    let asks = [
        Ask::exec(Wire::SPDY),
        Ask::attach(Wire::V5),
        Ask::tty(Wire::WEBSOCKET),
        Ask::port_forward(Wire::Tunnel),
    ];
    let run = async |first: usize| {
        // Peers that never close.
        let mut kept = std::collections::VecDeque::new();
        for at in (first..SESSIONS).step_by(AT_ONCE) {
            let Session { client, kubelet, .. } = rig.upgrade(asks[at / 7 % asks.len()].clone()).await;
            let end = [End::CloseNotify, End::BareFin, End::Reset][at % 7 % 3];
            let (leaving, staying) = if at % 7 < 3 { (client, kubelet) } else { (kubelet, client) };
            leaving.send(Stdout, "bye").await;
            leaving.leave(end).await;
            kept.push_back(staying);
            kept.drain(..kept.len().saturating_sub(25));
        }
        kept
    };
    let _kept = join_all((0..AT_ONCE).map(run)).await;
    rig.hangup.metric_reaches("hangup_sessions_closed_total", SESSIONS).await;
    rig.hangup.fds_fall_to(fds).await;
    for (gauge, start) in
        [("tasks", tasks as usize), ("sessions", 0), ("connections", 0), ("buffered_bytes", 0)]
    {
        rig.hangup.metric_reaches(&format!("hangup_{gauge}"), start).await;
    }
    assert_eq!(rig.hangup.metric("hangup_sessions_opened_total").await, SESSIONS as f64);
    assert_eq!(rig.hangup.metric("hangup_session_duration_seconds_count").await, SESSIONS as f64);
}

#[tokio::test]
async fn only_so_many_strangers_may_send_a_large_head_and_a_known_caller_always_may() {
    let rig = Rig::start(&["--handshake-timeout=0", "--max-header-bytes=200000"]).await;
    let strangers = join_all((0..64).map(|_| rig.connect(None))).await;
    rig.hangup.rests().await;
    let ask = Ask { query: format!("command={}", "x".repeat(100_000)), ..Ask::exec(Wire::V5) };
    assert_eq!(rig.ask(&ask).await.response().await.status(), 431);
    rig.open(Ask { caller: Some(rig.pki.cluster.client("apiserver")), ..ask.clone() }).await.finish(0).await;
    drop(strangers);
    rig.hangup.metric_reaches("hangup_connections", 0).await;
    rig.open(ask).await.finish(0).await;
}

#[tokio::test]
async fn a_stranger_that_does_not_read_its_refusals_takes_no_requests_place() {
    let rig = Rig::start(&["--max-requests=2"]).await;
    let stream = dial(rig.address, rig.pki.client_config(None), "h2").await.unwrap();
    let (sender, connection) =
        h2::client::Builder::new().initial_window_size(0).handshake(stream).await.unwrap();
    tokio::spawn(connection);
    let (stranger, mut unread) = (Client::Http2(sender), Vec::new());
    for _ in 0..2 {
        let call = stranger.get("/pods").await;
        rig.kubelet.request().await.answer(401, "Unauthorized").await;
        unread.push(call.response().await);
    }
    rig.hangup.rests().await;
    let call =
        rig.client(Version::Http1, Some(&rig.pki.cluster.client("apiserver"))).await.get("/pods").await;
    tokio::select! {
        _ = rig.kubelet.request() => {}
        answer = call.answer() => panic!("{answer:?}"),
    }
}

#[tokio::test]
async fn stalled_sessions_and_responses_each_hold_about_half_a_mebibyte() {
    const EACH: usize = 8;
    let rig = Rig::start(&[]).await;
    let assert_bounded = async |what: &str, before: usize| {
        rig.hangup.rests().await;
        let each = rig.hangup.memory().saturating_sub(before) / EACH;
        assert!(each < 768 * KIB, "{each} bytes for each {what}");
    };
    let sessions = join_all([Wire::SPDY; EACH].map(|wire| rig.exec(wire))).await;
    let before = rig.hangup.memory();
    during(
        join_all(sessions.iter().map(|session| session.kubelet.flood(Stdout))),
        assert_bounded("session", before),
    )
    .await;

    let (mut logs, chunk) = (Vec::new(), pattern(64 * KIB));
    for _ in 0..EACH {
        let call = rig.client(Version::Http1, None).await.get("/containerLogs/default/box/main").await;
        logs.push((rig.kubelet.request().await.stream().await, call));
    }
    let before = rig.hangup.memory();
    let floods = logs.iter_mut().map(async |(log, _)| {
        loop {
            log.send(&chunk).await;
        }
    });
    during(join_all(floods), assert_bounded("response", before)).await;
}
