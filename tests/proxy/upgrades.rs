//! The step from HTTP to a session. Only the kubelet's 101 makes a tunnel.

use crate::support::Stream::{Stdin, Stdout};
use crate::support::*;

/// envoyproxy/gateway#7554.
#[tokio::test]
async fn each_upgrade_gets_an_http1_connection_of_its_own() {
    let rig = Rig::start(&[]).await;
    let mut used = std::collections::HashSet::new();
    for version in [Version::Http2, Version::Http1] {
        let call = rig.client(version, None).await.get("/pods").await;
        let request = rig.kubelet.request().await;
        used.insert(request.origin.connection);
        request.answer(200, "").await;
        call.answer().await;
    }
    for wire in Wire::USUAL {
        let ask = Ask::exec(wire);
        let client = rig.ask(&ask).await;
        let request = rig.kubelet.request().await;
        assert_eq!(request.head.line, ask.request().lines().next().unwrap());
        assert!(used.insert(request.origin.connection));
        let kubelet = request.hijack();
        kubelet.write(ask.acceptance()).await;
        assert_eq!(client.response().await.status(), 101);
    }
}

/// dotnet/yarp#467, kubernetes/kubernetes#117722.
#[tokio::test]
async fn repeated_headers_stay_apart_and_an_empty_body_is_not_a_frame() {
    let rig = Rig::start(&[]).await;
    let versions = ["v4.channel.k8s.io", "v3.channel.k8s.io", "v2.channel.k8s.io", "channel.k8s.io"];
    let offers: String =
        versions[1..].iter().map(|name| format!("X-Stream-Protocol-Version: {name}\r\n")).collect();
    for (framing, body) in
        [("", ""), ("Content-Length: 0\r\n", ""), ("Transfer-Encoding: chunked\r\n", "0\r\n\r\n")]
    {
        let ask = Ask { headers: format!("{offers}{framing}"), ..Ask::exec(Wire::SPDY) };
        let client = rig.ask(&ask).await;
        client.write(body).await;
        let request = rig.kubelet.request().await;
        assert_eq!(request.head.all("x-stream-protocol-version"), versions);
        assert_eq!(
            (request.head.all("upgrade"), request.head.all("connection")),
            (vec!["SPDY/3.1"], vec!["Upgrade"])
        );
        assert!(request.head.all("transfer-encoding").is_empty());
        let kubelet = request.hijack();
        kubelet.write(ask.acceptance().replace("\r\n\r\n", "\r\nWarning: a\r\nWarning: b\r\n\r\n")).await;
        let head = client.response().await;
        assert_eq!((head.all("warning"), head.all("connection")), (vec!["a", "b"], vec!["Upgrade"]));
        let frame = spdy_data(3, false, b"first");
        client.write(&frame).await;
        assert_eq!(kubelet.read(frame.len()).await, Ok(frame));
    }
}

#[tokio::test]
async fn tells_its_deadlines_only_when_asked_and_after_the_kubelets_101() {
    const ASKS: &str = "Hangup-Deadlines: 1\r\n";
    let rig = Rig::start(&["--blind-stall-timeout=20s", "--idle-timeout-tty=30s"]).await;
    for (asks, accepted, told) in [
        (ASKS, true, &["version=1 upgrade=30s half-close=30s blind-stall=20s idle=30s"][..]),
        ("", true, &[]),
        (ASKS, false, &[]),
    ] {
        let ask = Ask { headers: asks.into(), ..Ask::tty(Wire::SPDY) };
        let client = rig.ask(&ask).await;
        let kubelet = rig.kubelet.request().await.hijack();
        let refusal = "HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n";
        kubelet.write(if accepted { ask.acceptance() } else { refusal.into() }).await;
        let response = client.response().await;
        assert_eq!(response.all("hangup-deadlines"), told);
        assert_eq!(response.all("hangup-version"), &[env!("CARGO_PKG_VERSION")][..told.len()]);
    }
}

/// golang/go#80875.
#[tokio::test]
async fn bytes_that_come_with_either_head_arrive_once() {
    let rig = Rig::start(&["--pacing=off"]).await;
    for len in [1, 3000, 40 * KIB] {
        let (ask, payload) = (Ask::exec(Wire::V5), pattern(len));
        let frame = |channel: u8| websocket_frame(0x82, channel == 0, &[&[channel], &payload[..]].concat());
        let client = rig.connect(None).await;
        client.write([ask.request().into_bytes(), frame(0)].concat()).await;
        let kubelet = rig.kubelet.request().await.hijack();
        kubelet.write([ask.acceptance().into_bytes(), frame(1)].concat()).await;
        assert_eq!(client.response().await.status(), 101);
        let (client, kubelet) = (ask.peer(client, true), ask.peer(kubelet, false));
        join!(client.read(Stdout, len), kubelet.read(Stdin, len));
        join!(kubelet.exit(0), client.assert_exited(0), kubelet.read_to_end());
        assert_same(&client.bytes(Stdout), &payload);
        assert_same(&kubelet.bytes(Stdin), &payload);
    }
}

#[tokio::test]
async fn a_whole_session_may_come_with_the_101() {
    let rig = Rig::start(&[]).await;
    let ask = Ask::exec(Wire::WebSocket("channel.k8s.io"));
    for end in [End::CloseNotify, End::BareFin] {
        let client = rig.ask(&ask).await;
        let kubelet = rig.kubelet.request().await.hijack();
        let frames = [websocket_frame(0x82, false, b"\x01hi"), websocket_frame(0x88, false, b"\x03\xe8")];
        kubelet.write([ask.acceptance().into_bytes(), frames.concat()].concat()).await;
        kubelet.finish(end).await;
        assert_eq!(client.response().await.status(), 101);
        let client = ask.peer(client, true);
        client.assert_exited(0).await;
        assert_eq!(client.text(Stdout), "hi");
    }
}

/// CVE-2018-1002105, kubernetes/kubernetes#71411.
#[tokio::test]
async fn a_refused_upgrade_is_one_response_and_never_a_tunnel() {
    let rig = Rig::start(&[]).await;
    let smuggled = "POST /run/default/box/main?cmd=id HTTP/1.1\r\nHost: node\r\n\r\n";
    for wire in Wire::USUAL {
        for status in [200, 302, 403, 500] {
            let ask = Ask { caller: Some(rig.pki.cluster.client("apiserver")), ..Ask::exec(wire) };
            let client = rig.connect(ask.caller.as_ref()).await;
            client.write(ask.request() + smuggled).await;
            let kubelet = rig.kubelet.request().await.hijack();
            let refusal = ask.acceptance().replace("101", &status.to_string());
            kubelet.write(refusal.replace("\r\n\r\n", "\r\nContent-Length: 2\r\n\r\nno")).await;
            let head = client.response().await;
            assert_eq!((head.status(), head.all("connection")), (status, vec!["close"]));
            let _ = client.try_write(smuggled.as_bytes()).await;
            assert_eq!(text(&client.read_to_end().await.0), "no");
            assert_eq!(text(&kubelet.read_to_end().await.0), "");
        }
    }
    rig.assert_serving().await;
    assert_eq!(rig.hangup.metric("hangup_sessions_opened_total").await, 0.0);
}

/// kubernetes/kubernetes#126608. The runtime's WebSocket server refuses with no length, and closes.
#[tokio::test]
async fn a_refused_websocket_is_counted_and_the_fallback_to_spdy_works() {
    let rig = Rig::start(&[]).await;
    let client = rig.client(Version::Http1, None).await;
    let call =
        client.call("GET", "/exec/n/p/c", &[("Connection", "Upgrade"), ("Upgrade", "websocket")]).await;
    let kubelet = rig.kubelet.request().await.hijack();
    kubelet.write("HTTP/1.1 403 Forbidden\r\n\r\nno such protocol").await;
    kubelet.finish(End::CloseNotify).await;
    assert_eq!(call.answer().await, (403, "no such protocol".into()));
    rig.exec(Wire::SPDY).await.finish(0).await;
    assert_eq!(rig.hangup.metric("hangup_upgrades_refused_total websocket 4xx").await, 1.0);
    assert_eq!(rig.hangup.metric("hangup_upgrades_refused_total spdy").await, 0.0);
}

/// kubernetes/kubernetes#135245.
#[tokio::test]
async fn refusals_leave_no_fds_though_neither_side_closes() {
    let rig = Rig::start(&[]).await;
    let fds = rig.hangup.fds();
    let mut unclosed = Vec::new();
    for _ in 0..40 {
        let client = rig.ask(&Ask::exec(Wire::SPDY)).await;
        let kubelet = rig.kubelet.request().await.hijack();
        kubelet
            .write("HTTP/1.1 500 Internal Server Error\r\nContent-Length: 19\r\n\r\ncontainer not found")
            .await;
        assert_eq!(client.response().await.status(), 500);
        assert_eq!(text(&client.read(19).await.unwrap()), "container not found");
        unclosed.push((client, kubelet));
    }
    rig.hangup.fds_fall_to(fds).await;
    assert_eq!(rig.hangup.metric("hangup_upgrades_refused_total spdy 5xx").await, 40.0);
}

#[tokio::test]
async fn a_101_for_anything_but_what_was_asked_is_a_502() {
    let rig = Rig::start(&[]).await;
    let h2c = "GET /pods HTTP/1.1\r\nHost: node\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n";
    for (sent, upgrades, switched) in [
        (Ask::exec(Wire::SPDY).request(), 1, "websocket"),
        (Ask::exec(Wire::V5).request(), 1, "h2c"),
        (h2c.into(), 0, "h2c"),
        ("GET /pods HTTP/1.1\r\nHost: node\r\n\r\n".into(), 0, "websocket"),
    ] {
        let client = rig.connect(None).await;
        client.write(sent).await;
        let request = rig.kubelet.request().await;
        assert_eq!(
            (request.head.all("upgrade").len(), request.head.all("http2-settings").len()),
            (upgrades, 0)
        );
        let kubelet = request.hijack();
        kubelet.write(format!("HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: {switched}\r\n\r\n")).await;
        assert_eq!(client.response().await.status(), 502);
        assert_eq!(text(&kubelet.read_to_end().await.0), "");
    }
}

#[tokio::test]
async fn a_client_that_leaves_before_the_101_frees_the_kubelet() {
    let rig = Rig::start(&["--max-sessions=1"]).await;
    for (pod, early) in [("silent", ""), ("hasty", "bytes ahead of the 101")] {
        let client = rig.connect(None).await;
        client.write(Ask::exec(Wire::SPDY).pod(pod).request() + early).await;
        let request = rig.kubelet.request().await;
        drop(client);
        request.cancelled().await;
        assert_eq!(rig.hangup.audited("refused", pod).await["reason"], "client_lost");
    }
    rig.exec(Wire::SPDY).await.finish(0).await;
}

#[tokio::test]
async fn a_command_line_of_200_kb_passes() {
    let rig = Rig::start(&[]).await;
    for (wire, len) in [
        (Wire::SPDY, 200_000),
        (Wire::V5, 200_000),
        (Wire::V5, 64_900),
        (Wire::V5, 65_500),
        (Wire::V5, 1_000_000),
    ] {
        let script = "echo+%22hi%22%3B".repeat(len / 16);
        let ask = Ask { query: format!("command={script}&input=1&output=1&error=1"), ..Ask::exec(wire) };
        let client = rig.ask(&ask).await;
        let request = rig.kubelet.request().await;
        assert!(ask.request().starts_with(&format!("{}\r\n", request.head.line)), "{len}");
        let kubelet = request.hijack();
        kubelet.write(ask.acceptance()).await;
        assert_eq!(client.response().await.status(), 101);
        // The flags behind the command were read too.
        drop(kubelet);
        if wire.has_channels() {
            ask.peer(client, true).assert_cut("was lost").await;
        }
    }
}

/// Go takes these as they are, and hand-written clients send them so.
#[tokio::test]
async fn a_command_with_unescaped_punctuation_passes() {
    let rig = Rig::start(&[]).await;
    let mut changed = Vec::new();
    for command in ["a|b", "{a}", "a\\b^`c`", "100%", "\"a\"", "a>b", "a<b", "é", "a#b"] {
        let ask = Ask { query: format!("command={command}&output=1"), ..Ask::exec(Wire::V5) };
        let client = rig.ask(&ask).await;
        let seen = tokio::select! {
            request = rig.kubelet.request() => request.head.line,
            refusal = client.response() => refusal.line,
        };
        changed.extend((!ask.request().starts_with(&seen)).then_some((command, seen)));
    }
    assert_eq!(changed, []);
}
