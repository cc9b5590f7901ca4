//! Plain requests, on HTTP/1.1 and HTTP/2 on both legs.

use std::collections::HashSet;
use std::time::Instant;

use h2::Reason;

use crate::support::*;

const LOGS: &str = "/containerLogs/default/box/main?follow=true";
const LOGS_SO_FAR: &str = "/containerLogs/default/box/main";
/// Unlike logs, this may share an HTTP/2 connection to the kubelet.
const METRICS: &str = "/metrics/cadvisor?all";

/// Runs `test` with each pair of versions.
async fn on_both_legs(flags: &[&str], test: impl AsyncFn(&Rig, Version)) {
    join_all(Version::BOTH.map(async |upstream| {
        let rig = Rig::start_with(Pki::new(), upstream, |command| command.args(flags)).await;
        for version in Version::BOTH {
            eprintln!("a client on {version:?}, a kubelet that offers {upstream:?}");
            test(&rig, version).await;
        }
    }))
    .await;
}

#[tokio::test]
async fn requests_and_responses_pass_unchanged() {
    on_both_legs(&[], async |rig, version| {
        let target = "/stats/default/b%6fx/../main//?cmd=a+b%20%2F&cmd=|{}";
        let headers = [("accept", "one"), ("authorization", "Bearer t"), ("accept", "two, three")];
        let client = rig.client(version, None).await;
        let mut call = client.call("POST", target, &headers).await;
        let mut request = rig.kubelet.request().await;
        assert_eq!((request.head.target(), &request.head.line[..5]), (target, "POST "));
        assert_eq!(request.head.all("accept"), ["one", "two, three"]);
        assert_eq!(request.head.all("authorization"), ["Bearer t"]);

        let body = pattern(MIB);
        let upload = async {
            call.body.send(&body).await;
            call.body.send(b"").await;
        };
        assert_same(&join!(upload, request.body.rest()).1.unwrap(), &body);
        let download = async {
            let (head, mut incoming) = call.response().await;
            assert_eq!((head.status(), head.all("warning")), (418, vec!["a", "b"]));
            assert_same(&incoming.rest().await.unwrap(), &body);
        };
        join!(request.answer_with(418, &[("warning", "a"), ("warning", "b")], &body), download);
    })
    .await;
}

#[tokio::test]
async fn http2_is_used_upstream_where_both_ends_have_it_and_connections_are_reused() {
    for upstream in Version::BOTH {
        let rig = Rig::start_with(Pki::new(), upstream, |command| command).await;
        for version in [Version::Http2, Version::Http1] {
            let mut connections = HashSet::new();
            for _ in 0..10 {
                let call = rig.client(version, None).await.get("/metrics").await;
                let request = rig.kubelet.request().await;
                let multiplexed = version == Version::Http2 && upstream == Version::Http2;
                assert_eq!(request.head.line.ends_with("HTTP/2"), multiplexed);
                connections.insert(request.origin.connection);
                request.answer(200, "ok").await;
                assert_eq!(call.answer().await, (200, "ok".into()));
            }
            assert!(connections.len() <= 3, "{connections:?}");
        }
    }
}

#[tokio::test]
async fn a_head_response_keeps_its_length_and_a_redirect_is_not_followed() {
    let rig = Rig::start(&[]).await;
    let client = rig.connect(None).await;
    client.write("HEAD /logs/a HTTP/1.1\r\nHost: node\r\n\r\n").await;
    let kubelet = rig.kubelet.request().await.hijack();
    kubelet.write("HTTP/1.1 200 OK\r\nContent-Length: 77\r\n\r\n").await;
    assert_eq!(client.response().await.all("content-length"), ["77"]);
    drop(kubelet);

    client.write("GET /logs HTTP/1.1\r\nHost: node\r\n\r\n").await;
    rig.kubelet.request().await.answer_with(301, &[("location", "/logs/")], b"").await;
    let head = client.response().await;
    assert_eq!((head.status(), head.all("location")), (301, vec!["/logs/"]));
}

/// kubernetes/kubernetes#94301.
#[tokio::test]
async fn a_followed_log_passes_line_by_line_and_outlasts_every_deadline() {
    let flags =
        ["--upgrade-timeout=2s", "--handshake-timeout=2s", "--idle-timeout=100ms", "--stall-timeout=100ms"];
    let cases =
        Version::BOTH.into_iter().flat_map(|upstream| Version::BOTH.map(|version| (upstream, version)));
    join_all(cases.map(async |(upstream, version)| {
        let rig = Rig::start_with(Pki::new(), upstream, |command| command.args(flags)).await;
        let client = rig.client(version, None).await;
        let call = client.get(LOGS).await;
        let request = rig.kubelet.request().await;
        // The kubelet sends no head before the first line.
        pause(2100).await;
        let mut log = request.stream().await;
        let (_, mut body) = call.response().await;
        for (line, silence) in [("one\n", 0), ("two\n", 400), ("x", 0)] {
            log.send(line.as_bytes()).await;
            assert_eq!(text(&body.chunk().await.unwrap()), line);
            pause(silence).await;
        }
        log.send(b"").await;
        assert_eq!(body.rest().await, Ok(Vec::new()));
    }))
    .await;
}

/// kubernetes/kubernetes#64315.
#[tokio::test]
async fn a_client_that_leaves_a_silent_log_cancels_it_upstream() {
    on_both_legs(&[], async |rig, version| {
        for target in [LOGS, METRICS] {
            let client = rig.client(version, None).await;
            let mut call = client.get(target).await;
            let request = rig.kubelet.request().await;
            call.body.abort(Reason::CANCEL).await;
            request.cancelled().await;

            let client = rig.client(version, None).await;
            let mut call = client.get(target).await;
            let mut log = rig.kubelet.request().await.stream().await;
            let _response = call.try_response().await.unwrap();
            call.body.abort(Reason::CANCEL).await;
            log.cancelled().await;
        }
    })
    .await;
}

#[tokio::test]
async fn an_aborted_response_reaches_the_client_as_an_abort() {
    on_both_legs(&[], async |rig, version| {
        let shared =
            [Reason::INTERNAL_ERROR, Reason::CANCEL, Reason::NO_ERROR].map(|reason| (METRICS, reason));
        for (target, reason) in shared.into_iter().chain([(LOGS_SO_FAR, Reason::INTERNAL_ERROR)]) {
            let client = rig.client(version, None).await;
            let call = client.get(target).await;
            let mut log = rig.kubelet.request().await.stream().await;
            let (_, mut body) = call.response().await;
            log.send(b"a line\n").await;
            assert_eq!(text(&body.chunk().await.unwrap()), "a line\n");
            log.abort(reason).await;
            assert_eq!(body.chunk().await, Err(Aborted), "after {reason:?}");
        }
    })
    .await;
}

#[tokio::test]
async fn lines_that_come_just_before_an_abort_are_delivered() {
    let rig = Rig::start_with(Pki::new(), Version::Http1, |command| command).await;
    for version in Version::BOTH {
        let client = rig.client(version, None).await;
        let call = client.get(LOGS_SO_FAR).await;
        let mut log = rig.kubelet.request().await.stream().await;
        let (_, mut body) = call.response().await;
        log.send(b"last words\n").await;
        log.abort(Reason::INTERNAL_ERROR).await;
        assert_eq!(body.chunk().await, Ok(b"last words\n".into()), "{version:?}");
        assert_eq!(body.chunk().await, Err(Aborted));
    }
}

#[tokio::test]
async fn an_aborted_upload_reaches_the_kubelet_as_an_abort() {
    on_both_legs(&[], async |rig, version| {
        for (target, reason) in [
            ("/run/default/box/main", Reason::CANCEL),
            (METRICS, Reason::CANCEL),
            (METRICS, Reason::NO_ERROR),
        ] {
            let client = rig.client(version, None).await;
            let mut call = client.call("POST", target, &[]).await;
            call.body.send(b"cmd=rm+-r+/data").await;
            let mut request = rig.kubelet.request().await;
            assert_eq!(text(&request.body.chunk().await.unwrap()), "cmd=rm+-r+/data");
            call.body.abort(reason).await;
            assert_eq!(request.body.chunk().await, Err(Aborted), "after {reason:?}");
        }
    })
    .await;
}

#[tokio::test]
async fn more_logs_and_other_responses_can_be_open_than_one_kubelet_connection_has_streams() {
    let rig = Rig::start(&[]).await;
    let clients = join_all([Version::Http2; 3].map(|version| rig.client(version, None))).await;
    let calls = join_all(
        (0..520).map(async |at| clients[at % 3].get(&format!("{}&n={at}", [LOGS, METRICS][at % 2])).await),
    )
    .await;
    let mut logs = Vec::new();
    for _ in &calls {
        let request = rig.kubelet.request().await;
        let target = request.head.target().to_owned();
        let mut log = request.stream().await;
        log.send(target.as_bytes()).await;
        logs.push(log);
    }
    let mut bodies = Vec::new();
    for (at, call) in calls.into_iter().enumerate() {
        let (_, mut body) = call.response().await;
        assert_eq!(text(&body.chunk().await.unwrap()), format!("{}&n={at}", [LOGS, METRICS][at % 2]));
        bodies.push(body);
    }
    assert_eq!(rig.caller_seen(&clients[0]).await, "anonymous");
    drop(bodies);
    join_all(logs.iter_mut().map(|log| log.cancelled())).await;
}

#[tokio::test]
async fn unread_responses_hold_up_no_other_request_on_their_connection() {
    let rig = Rig::start(&[]).await;
    let client = rig.client(Version::Http2, None).await;
    let mut unread = Vec::new();
    for _ in 0..20 {
        let call = client.get(METRICS).await;
        let mut log = rig.kubelet.request().await.stream().await;
        log.send(&pattern(MIB)).await;
        unread.push((call.response().await.1, log));
    }
    rig.hangup.rests().await;
    assert_eq!(rig.caller_seen(&client).await, "anonymous");
    let (body, log) = &mut unread[7];
    log.send(b"").await;
    assert_same(&body.rest().await.unwrap(), &pattern(MIB));
}

#[tokio::test]
async fn a_pooled_connection_that_dies_is_replaced_but_a_post_is_never_repeated() {
    let rig = Rig::start(&[]).await;
    let client = rig.client(Version::Http1, None).await;
    let on_a_warm_connection = async |method| {
        rig.caller_seen(&client).await;
        rig.hangup.rests().await;
        let mut call = client.call(method, "/run/default/box/main", &[]).await;
        if method == "POST" {
            call.body.send(b"").await;
        }
        drop(rig.kubelet.request().await);
        call
    };
    let call = on_a_warm_connection("GET").await;
    rig.kubelet.request().await.answer(200, "again").await;
    assert_eq!(call.answer().await, (200, "again".into()));
    let (status, why) = on_a_warm_connection("POST").await.answer().await;
    let as_go_says = why.contains("unexpected EOF") || why.contains("connection reset by peer");
    assert!(status == 502 && as_go_says && !why.contains("dialing"), "{status} {why}");
}

#[tokio::test]
async fn an_unreachable_kubelet_gives_500_and_a_silent_one_504() {
    let pki = Pki::new();
    let bound = || {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        socket
    };
    let (refusing, never_accepting) = (bound(), bound().listen(16).unwrap());
    let (impostor, mute) =
        (Kubelet::start(&Pki::new(), Version::Http2), Kubelet::start(&pki, Version::Http2));
    let cases = [
        (
            refusing.local_addr().unwrap(),
            500,
            "error dialing backend: hangup: cannot reach the kubelet: connection refused",
            "30s",
        ),
        (impostor.address, 500, "does not have the certificate of --tls-cert", "30s"),
        (never_accepting.local_addr().unwrap(), 504, "--upgrade-timeout", "500ms"),
        (mute.address, 504, "--upgrade-timeout", "500ms"),
    ];
    join_all(cases.map(async |(upstream, status, why, timeout)| {
        let hangup = Hangup::spawn(Hangup::command(&pki, upstream).args(["--upgrade-timeout", timeout]));
        let address = hangup.address().await;
        for (version, upgrade) in [(Version::Http1, false), (Version::Http2, false), (Version::Http1, true)] {
            let client = Client::connect(address, pki.client_config(None), version).await;
            let headers = [("connection", "Upgrade"), ("upgrade", "websocket")];
            let began = Instant::now();
            let answer =
                client.call("GET", "/pods", if upgrade { &headers } else { &[] }).await.answer().await;
            assert!(
                answer.0 == status && answer.1.contains("hangup: ") && answer.1.contains(why),
                "{answer:?}"
            );
            assert_waited(began, if status == 504 { 500 } else { 0 });
        }
        assert_eq!(hangup.get("/healthz").await.0, 200);
        if status == 500 {
            assert_eq!(hangup.get("/readyz").await.0, 503);
        }
    }))
    .await;
}

/// The kubelet flushes each line, so a log is many small frames between those of other responses.
#[tokio::test]
async fn an_unread_log_of_short_lines_costs_little_and_harms_no_other() {
    const LINES: usize = 600;
    let rig = Rig::start(&[]).await;
    let client = rig.client(Version::Http2, None).await;
    let mut streams = Vec::new();
    for _ in 0..2 {
        let call = client.get(LOGS).await;
        streams.push((rig.kubelet.request().await.stream().await, call.response().await.1));
    }
    let [(unread_log, unread), (busy_log, busy)] = &mut streams[..] else { unreachable!() };
    let (line, bulk) = ([b'x'; 40], pattern(8 * KIB));
    unread_log.send(&pattern(80 * KIB)).await;
    rig.hangup.rests().await;
    let memory = rig.hangup.memory();
    for at in 0..LINES {
        unread_log.send(&line).await;
        busy_log.send(&bulk).await;
        let mut left = bulk.len();
        while left > 0 {
            left -= busy.chunk().await.unwrap_or_else(|_| panic!("aborted after {at} lines")).len();
        }
    }
    assert!(rig.hangup.memory() < memory + 2 * MIB, "from {memory} to {}", rig.hangup.memory());
    unread_log.send(b"").await;
    assert_eq!(unread.rest().await.unwrap().len(), 80 * KIB + LINES * line.len());
}

#[tokio::test]
async fn a_burst_of_short_lines_to_a_paused_reader_arrives_whole() {
    let rig = Rig::start(&[]).await;
    let client = rig.client(Version::Http2, None).await;
    let call = client.get(LOGS).await;
    let mut log = rig.kubelet.request().await.stream().await;
    let (_, mut body) = call.response().await;
    log.send(&pattern(80 * KIB)).await;
    for _ in 0..3000 {
        log.send(b"a short line\n").await;
    }
    log.send(b"").await;
    rig.hangup.rests().await;
    assert_eq!(body.rest().await.map(|body| body.len()), Ok(80 * KIB + 39_000));
}
