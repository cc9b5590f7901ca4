//! After SIGTERM, what is open may finish, and what does not is failed with a reason.

use std::time::Instant;

use crate::support::Stream::Stdout;
use crate::support::*;

const WHY: &str = "shutting down";

async fn begin_drain(rig: &Rig) {
    rig.hangup.terminate();
    rig.hangup.logged("draining").await;
}

/// programatik29/axum-server#40, tokio-rs/axum#3831.
#[tokio::test]
async fn sessions_that_finish_in_time_do_so_and_a_second_signal_fails_the_rest() {
    let rig = Rig::start(&[]).await;
    let sessions = join_all((0..50).map(|at| rig.exec(Wire::EXEC[at % Wire::EXEC.len()]))).await;
    begin_drain(&rig).await;
    assert_eq!(rig.hangup.get("/readyz").await.0, 503);
    join_all(sessions.iter().map(Session::assert_alive)).await;
    join_all(sessions[..25].iter().map(|session| session.finish(2))).await;
    rig.hangup.metric_reaches("hangup_sessions_closed_total completed", 25).await;

    rig.hangup.terminate();
    join_all(sessions[25..].iter().map(|session| session.client.assert_cut(WHY))).await;
    assert!(rig.hangup.exit().await.success());
    for (at, session) in sessions.iter().enumerate() {
        assert_eq!(rig.closed(&session.pod).await["reason"], if at < 25 { "completed" } else { "shutdown" });
    }
}

#[tokio::test]
async fn at_the_timeout_sessions_fail_logs_abort_and_a_stuck_reader_holds_nothing_up() {
    let rig = Rig::start(&["--drain-timeout=1s"]).await;
    let (quiet, stuck) = (rig.exec(Wire::SPDY).await, rig.exec(Wire::SPDY).await);
    let mut logs = Vec::new();
    for version in Version::BOTH {
        let call = rig.client(version, None).await.get("/containerLogs/default/box/main?follow=true").await;
        logs.push((rig.kubelet.request().await.stream().await, call.response().await.1));
    }
    let began = Instant::now();
    begin_drain(&rig).await;
    join!(quiet.client.assert_cut(WHY), stuck.kubelet.flood(Stdout));
    assert_waited(began, 1000);
    for (_, body) in &mut logs {
        assert!(text(&body.chunk().await.unwrap()).ends_with(&format!("{WHY}\n")));
        assert_eq!(body.chunk().await, Err(Aborted));
    }
    assert!(rig.hangup.exit().await.success());
    assert_eq!(rig.closed(&stuck.pod).await["reason"], "shutdown");
}

#[tokio::test]
async fn terminals_alone_are_warned_and_only_of_a_drain_that_will_soon_cut_them() {
    for (flags, warned) in
        [(&["--drain-timeout=5m"][..], true), (&["--drain-timeout=0"], false), (&[], false)]
    {
        let rig = Rig::start(flags).await;
        let terminals = join_all(Wire::USUAL.map(|wire| rig.open(Ask::tty(wire)))).await;
        let script = rig.exec(Wire::SPDY).await;
        begin_drain(&rig).await;
        for Session { client, kubelet, .. } in &terminals {
            if warned {
                assert!(text(&client.read(Stdout, 1).await).contains("will be closed in 5m"));
            }
            join!(kubelet.exit(0), client.assert_exited(0));
            assert_eq!(client.text(Stdout).contains("hangup:"), warned);
        }
        script.finish(0).await;
        assert_eq!(script.client.text(Stdout) + &script.client.text(Stream::Stderr), "");
    }
}

#[tokio::test]
async fn requests_under_way_are_answered_and_idle_connections_hold_nothing_up() {
    let rig = Rig::start(&["--drain-timeout=0"]).await;
    let (mut idle, mut calls) = (Vec::new(), Vec::new());
    for version in Version::BOTH {
        idle.push(rig.client(version, None).await);
        rig.caller_seen(idle.last().unwrap()).await;
        calls.push((rig.client(version, None).await.get("/pods").await, rig.kubelet.request().await));
    }
    let (ask, accepted) = (Ask::exec(Wire::V5), rig.connect(None).await);
    begin_drain(&rig).await;
    for (call, request) in calls {
        request.answer(200, "late").await;
        assert_eq!(call.answer().await, (200, "late".into()));
    }
    accepted.write(ask.request()).await;
    let kubelet = rig.kubelet.request().await.hijack();
    pause(300).await;
    kubelet.write(ask.acceptance()).await;
    let head = accepted.response().await;
    assert_eq!((head.status(), head.all("connection")), (101, vec!["Upgrade"]));
    assert!(rig.hangup.running());

    let (client, kubelet) = (ask.peer(accepted, true), ask.peer(kubelet, false));
    join!(kubelet.exit(0), client.assert_exited(0));
    assert!(rig.hangup.exit().await.success());
}

#[tokio::test]
async fn a_status_that_is_held_for_a_slow_reader_is_sent_before_the_exit() {
    let rig = Rig::start(&["--drain-timeout=1ms"]).await;
    let Session { client, kubelet, .. } = rig.open(Ask::exec(Wire::SPDY).via(Via::Translator)).await;
    client.echoes.set(false);
    join!(kubelet.send(Stdout, pattern(2 * MIB)), client.read(Stdout, 2 * MIB));
    kubelet.exit(7).await;
    client.read_until("a ping", || client.pings() > 0).await;
    rig.hangup.terminate();
    client.assert_exited(7).await;
}

/// Log rotation and closing terminals send it, and a process that died of it would fail every session in silence.
#[tokio::test]
async fn sighup_is_not_a_crash() {
    let rig = Rig::start(&[]).await;
    let session = rig.exec(Wire::SPDY).await;
    rig.hangup.signal(rustix::process::Signal::HUP);
    session.assert_alive().await;
    session.finish(3).await;
}
