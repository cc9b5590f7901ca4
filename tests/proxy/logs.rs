//! A followed log goes on after a break, or its last line says why not.

use h2::Reason;

use crate::support::*;

const PATH: &str = "/containerLogs/default/box/main";
const ONE: &str = "2020-01-01T00:00:01.000000000Z one\n";
const TWO: &str = "2020-01-01T00:00:02.000000000Z two\n";
const THREE: &str = "2020-01-01T00:00:03.000000000Z three\n";

/// Follows a log until the caller has the first line and a part of the second, and then breaks the kubelet's response.
async fn broken_log(rig: &Rig, client: &Client) -> Incoming {
    let call = client.call("GET", &format!("{PATH}?follow=true"), &[("authorization", "Bearer t")]).await;
    let mut log = asked(rig, "follow=true&timestamps=true").await.stream().await;
    let (_, mut body) = call.response().await;
    for (sent, got) in [(ONE, "one\n"), (&TWO[..33], "tw")] {
        log.send(sent.as_bytes()).await;
        assert_eq!(text(&body.chunk().await.unwrap()), got);
    }
    log.abort(Reason::INTERNAL_ERROR).await;
    body
}

async fn asked(rig: &Rig, query: &str) -> Request {
    let request = rig.kubelet.request().await;
    assert_eq!(request.head.target(), format!("{PATH}?{query}"));
    request
}

/// Answers as a kubelet whose file holds `lines`, with no end to a followed log.
async fn serve_log(rig: &Rig, lines: &str) {
    let mut open = Vec::new();
    loop {
        let request = rig.kubelet.request().await;
        if request.head.target().contains("follow=true") {
            let mut log = request.stream().await;
            log.send(lines.as_bytes()).await;
            open.push(log);
        } else {
            request.answer(200, lines).await;
        }
    }
}

/// What comes before the abort.
async fn until_cut(body: &mut Incoming) -> String {
    let mut got = Vec::new();
    while let Ok(chunk) = body.chunk().await {
        assert!(!chunk.is_empty(), "the log ended as if it were whole, after {:?}", text(&got));
        got.extend(chunk);
    }
    text(&got)
}

#[tokio::test]
async fn a_log_resumes_in_mid_line_as_the_same_caller() {
    let rig = Rig::start(&[]).await;
    for version in Version::BOTH {
        let client = rig.client(version, Some(&rig.pki.cluster.client("alice"))).await;
        let mut body = broken_log(&rig, &client).await;
        asked(&rig, "timestamps=true&follow=true&tailLines=2000").await.answer(404, "no pods yet").await;
        let kubelet = async {
            loop {
                let request = rig.kubelet.request().await;
                assert_eq!(request.caller(), "CN=alice, O=testers");
                assert_eq!(request.head.all("authorization"), ["Bearer t"]);
                request.answer(200, [ONE, TWO, THREE, "an error"].concat()).await;
            }
        };
        assert_eq!(text(&during(kubelet, body.rest()).await.unwrap()), "o\nthree\nan error");
    }
    assert_eq!(rig.hangup.metric("hangup_log_resumes_total resumed").await, 2.0);
    rig.hangup.metric_reaches("hangup_followed_logs", 0).await;
}

#[tokio::test]
async fn a_refused_caller_gets_only_the_last_line() {
    let rig = Rig::start(&[]).await;
    for version in Version::BOTH {
        let mut body = broken_log(&rig, &rig.client(version, None).await).await;
        rig.kubelet.request().await.answer(403, [ONE, TWO].concat()).await;
        let expected =
            "\nhangup: this log is incomplete: the kubelet went away, and now refuses this caller\n";
        assert_eq!(until_cut(&mut body).await, expected);
    }
}

#[tokio::test]
async fn a_quiet_file_without_the_overlap_ends_the_log() {
    let rig = Rig::start(&[]).await;
    let mut body = broken_log(&rig, &rig.client(Version::Http2, None).await).await;
    let got = during(serve_log(&rig, ONE), until_cut(&mut body)).await;
    assert!(got.starts_with("\nhangup: ") && got.contains("rotated"), "{got}");
}

#[tokio::test]
async fn a_kubelet_that_follows_a_file_which_it_has_just_rotated_is_noticed() {
    let rig = Rig::start(&[]).await;
    let mut body = broken_log(&rig, &rig.client(Version::Http2, None).await).await;
    let mut log = rig.kubelet.request().await.stream().await;
    log.send([ONE, TWO].concat().as_bytes()).await;
    let got = during(serve_log(&rig, THREE), until_cut(&mut body)).await;
    assert!(got.starts_with("o\nhangup: ") && got.contains("rotated"), "{got}");
}

#[tokio::test]
async fn what_cannot_be_exact_passes_unchanged_and_says_when_it_breaks() {
    for (flag, caller, query) in [
        ("--resume-logs=on", "alice", "sinceSeconds=5&follow=true"),
        ("--resume-logs=on", "of-an-old-kubelet", "follow=true"),
        ("--resume-logs=off", "alice", "follow=true"),
    ] {
        let rig = Rig::start(&[flag]).await;
        let client = rig.client(Version::Http2, Some(&rig.pki.cluster.client(caller))).await;
        let call = client.get(&format!("{PATH}?{query}")).await;
        let mut log = asked(&rig, query).await.stream().await;
        let (_, mut body) = call.response().await;
        log.send(ONE.as_bytes()).await;
        log.abort(Reason::INTERNAL_ERROR).await;
        let got = until_cut(&mut body).await;
        assert!(got.starts_with(&format!("{ONE}hangup: ")) && got.ends_with("cannot be resumed\n"), "{got}");
    }
}

#[tokio::test]
async fn a_kill_ends_a_draining_process_even_if_a_reader_has_stopped() {
    let rig = Rig::start(&["--drain-timeout=0"]).await;
    let mut logs = Vec::new();
    for version in [Version::Http1, Version::Http2, Version::Http2] {
        let call = rig.client(version, None).await.get(&format!("{PATH}?follow=true")).await;
        let mut log = rig.kubelet.request().await.stream().await;
        let body = call.response().await.1;
        log.send(ONE.as_bytes()).await;
        logs.push((log, body));
    }
    let (mut unread_log, _unread) = logs.pop().unwrap();
    // More than the stream's window.
    unread_log.send(&[b'x'; 100 * KIB]).await;
    rig.hangup.terminate();
    rig.hangup.logged("draining").await;
    let list =
        async || serde_json::from_str::<Value>(&rig.operate(&["sessions", "-o", "json"]).await).unwrap();
    let first = eventually("the first line", async || {
        Some(list().await["sessions"][0].clone()).filter(|first| first["bytes_out"] == 4)
    });
    let expected = json!({"kind": "logs", "pod": "box", "state": "following", "process_draining": true});
    assert_fields(&first.await, expected);
    assert_eq!(rig.operate(&["kill", "--all", "--reason", "up\nkeep"]).await.lines().count(), 3);
    for (log, body) in &mut logs {
        log.cancelled().await;
        let got = until_cut(body).await;
        assert!(got.ends_with("was killed by the node's operator: up\\nkeep\n"), "{got}");
    }
    drop(logs);
    assert!(rig.hangup.exit().await.success());
}
