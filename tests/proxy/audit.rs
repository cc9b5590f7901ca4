//! One line when a session opens, closes or is refused, with nothing in it that should not be.

use std::mem::discriminant;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

/// Readers rely on these lines. Fields may be added to the format, so never edit the file.
const VERSION_1: &str = include_str!("audit-v1.jsonl");

#[tokio::test]
async fn every_field_of_version_1_is_still_written() {
    let rig = Rig::start(&["--audit-commands"]).await;
    let ask = Ask { caller: Some(rig.pki.cluster.client("alice")), ..Ask::exec(Wire::SPDY) };
    let session = rig.open(ask.via(Via::Relay).pod("box")).await;
    session.assert_alive().await;
    session.finish(3).await;
    let _refused =
        rig.ask(&Ask { headers: "Authorization: Bearer t\r\n".into(), ..Ask::attach(Wire::V5) }).await;
    rig.kubelet.request().await.answer(401, "Unauthorized").await;

    for line in VERSION_1.lines() {
        let mut expected: Value = serde_json::from_str(line).unwrap();
        let written = rig.hangup.audited(expected["event"].as_str().unwrap(), "box").await;
        for name in ["time", "id", "peer", "duration_seconds"] {
            if let Some(example) = expected.as_object_mut().unwrap().remove(name) {
                assert_eq!(discriminant(&written[name]), discriminant(&example), "{name} in {written}");
            }
        }
        assert_fields(&written, expected);
        written["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    }
    let open = rig.hangup.audited("open", "box").await;
    let peer = session.client.connection.local_address().to_string();
    assert_fields(&rig.closed("box").await, json!({"id": open["id"], "peer": peer}));
}

#[tokio::test]
async fn a_command_run_without_an_upgrade_is_recorded_even_if_its_caller_leaves() {
    let rig = Rig::start(&["--audit-commands"]).await;
    let client = rig.client(Version::Http2, Some(&rig.pki.cluster.client("alice"))).await;
    let call = client.call("POST", "/%72un/default/box/1234/main?cmd=cat+%2Fsecret", &[]).await;
    rig.kubelet.request().await.answer(200, "output").await;
    assert_eq!(call.answer().await, (200, "output".into()));
    let expected = json!({
        "status": 200, "caller": "alice", "kind": "exec", "protocol": "http", "container": "main",
        "command": ["cat", "/secret"],
    });
    assert_fields(&rig.hangup.audited("run", "box").await, expected);

    let leaving = rig.connect(None).await;
    leaving.write("POST /run/default/left/main?cmd=id HTTP/1.1\r\nHost: node\r\n\r\n").await;
    let _unanswered = rig.kubelet.request().await;
    drop(leaving);
    assert_fields(&rig.hangup.audited("run", "left").await, json!({"status": null, "command": ["id"]}));
}

/// opencontainers/runc#3359.
#[tokio::test]
async fn when_a_shells_client_is_killed_the_line_says_that_the_shell_may_live_on() {
    let rig = Rig::start(&[]).await;
    let fds = rig.hangup.fds();
    for (end, reason) in [(End::BareFin, "client_closed"), (End::Reset, "client_lost")] {
        let Session { client, kubelet, pod, .. } = rig.open(Ask::tty(Wire::SPDY)).await;
        client.leave(end).await;
        kubelet.follow().await;
        let expected =
            json!({"reason": reason, "tty": true, "process_may_be_running": true, "unclean": true});
        assert_fields(&rig.closed(&pod).await, expected);
    }
    rig.hangup.fds_fall_to(fds).await;
}

/// The command never exited, and the client never heard that it had.
#[tokio::test]
async fn a_client_that_has_gone_is_not_recorded_as_told_of_a_failure() {
    let rig = Rig::start(&[]).await;
    for wire in Wire::USUAL {
        let Session { client, kubelet, pod, .. } = rig.exec(wire).await;
        client.leave(End::CloseNotify).await;
        kubelet.follow().await;
        let expected = json!({"reason": "client_closed", "exit_code": null, "failure_reported": false});
        assert_fields(&rig.closed(&pod).await, expected);
    }
}

#[tokio::test]
async fn no_token_or_argument_reaches_any_log_or_metric() {
    const SECRET: &str = "c2VjcmV0";
    let rig = Rig::start(&["--log-level=debug", "--max-sessions=1"]).await;
    let headers = format!(
        "Authorization: Bearer {SECRET}\r\nSec-WebSocket-Protocol: base64url.bearer.authorization.k8s.io.{SECRET}\r\n"
    );
    let ask =
        Ask { headers, query: format!("command={SECRET}&input=1&output=1&error=1"), ..Ask::exec(Wire::V5) };
    let client = rig.ask(&ask).await;
    drop(rig.kubelet.request().await);
    assert_eq!(client.response().await.status(), 502);
    let session = rig.open(ask.clone()).await;
    assert_eq!(rig.refusal(&ask).await.0, 503);
    let malformed = Ask { headers: format!("Authorization : {SECRET}\r\n"), ..ask };
    assert_eq!(rig.ask(&malformed).await.response().await.status(), 400);
    session.client.connection.write([b"\xf3", SECRET.as_bytes()].concat()).await;
    rig.hangup.logged("relaying a stream unread").await;
    let seen = [rig.hangup.get("/metrics").await.1, rig.operate(&["sessions", "-o", "json"]).await].concat();
    drop(session);
    rig.hangup.terminate();
    rig.hangup.exit().await;
    assert_eq!(rig.hangup.audit("open")[0]["auth"], "token");
    assert!(rig.hangup.stderr().contains("DEBUG"));
    assert!(![seen, rig.hangup.stderr(), rig.hangup.stdout()].concat().contains(SECRET));
}

#[tokio::test]
async fn control_characters_reach_no_log_or_terminal() {
    let hostile = "a%1B%5B2J%0A%0D%07%C2%9B%E2%80%AE%FFz";
    let rig = Rig::start(&["--audit-commands", "--log-format=json"]).await;
    let caller = Some(rig.pki.cluster.client("a\x1b[2J\nz"));
    let ask = Ask { caller, query: format!("command={hostile}"), ..Ask::exec(Wire::WebSocket("unknown")) };
    let _session = rig.upgrade(ask.pod(hostile)).await;
    let open = eventually("the audit line", async || rig.hangup.audit("open").pop()).await;
    let warning = rig.hangup.logged("relaying a stream unread").await;
    let table = rig.operate(&["sessions"]).await;
    assert_eq!(table.lines().count(), 2, "{table}");
    let fields = [&open["pod"], &open["caller"], &open["command"][0], &warning["pod"]];
    for shown in fields.map(|field| field.as_str().unwrap()).into_iter().chain(table.lines().skip(1)) {
        assert!(
            shown.contains("[2J") && !shown.contains(|c: char| c.is_control() || c == '\u{202e}'),
            "{shown:?}"
        );
    }
}

#[tokio::test]
async fn a_blocked_audit_log_blocks_no_traffic() {
    let (_never_read, pipe) = std::io::pipe().unwrap();
    let rig =
        Rig::start_with(Pki::new(), Version::Http1, |command| command.arg("--audit-commands").stdout(pipe))
            .await;
    // Each byte is spelt out, so that a line has over 100 KB.
    let query = format!("command={}&", "%1B".repeat(256)).repeat(64) + "output=1";
    for _ in 0..28 {
        rig.open(Ask { query: query.clone(), ..Ask::exec(Wire::V5) }).await.finish(0).await;
    }
    assert!(rig.hangup.metric("hangup_log_lines_dropped_total audit").await > 0.0);
    rig.hangup.terminate();
    assert!(rig.hangup.exit().await.success());
}

#[tokio::test]
async fn an_audit_file_is_private_and_complete_at_the_exit() {
    let pki = Pki::new();
    let path = pki.path("audit.log");
    let rig = Rig::start_with(pki, Version::Http1, |command| command.arg("--audit-log").arg(&path)).await;
    rig.exec(Wire::V5).await.finish(0).await;
    rig.hangup.terminate();
    rig.hangup.exit().await;
    assert_eq!(
        (std::fs::read_to_string(&path).unwrap().lines().count(), rig.hangup.stdout()),
        (2, String::new())
    );
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn the_line_has_the_address_that_the_last_hop_added_as_a_claim() {
    let rig = Rig::start(&[]).await;
    let headers = format!("X-Forwarded-For: {}, 192.0.2.7\r\n", "a".repeat(1000));
    for (ask, address, agent) in [
        (Ask { headers, ..Ask::exec(Wire::SPDY).via(Via::Relay) }, json!("192.0.2.7"), "kubectl/v1.34.3"),
        (Ask::exec(Wire::SPDY), Value::Null, "test"),
    ] {
        let session = rig.open(ask).await;
        let line = rig.hangup.audited("open", &session.pod).await;
        assert_fields(&line, json!({"claimed_address": address, "claimed_user_agent": agent}));
    }
}
