//! Where a session's own socket cannot be found, as here, input is held in hangup rather than in the kubelet.

use std::time::Instant;

use crate::support::Stream::{Stdin, Stdout};
use crate::support::*;

const WINDOW: usize = 512 * KIB;

fn every_framing() -> [Ask; 6] {
    let [spdy, channels, tunnel] = Wire::PORT_FORWARD.map(Ask::port_forward);
    [Ask::exec(Wire::SPDY), Ask::exec(Wire::WEBSOCKET), Ask::attach(Wire::SPDY), spdy, channels, tunnel]
}

/// The runtime echoes one ping and then reads no more. The kubelet goes on reading, to show what it is sent.
async fn block_runtime(kubelet: &Peer) {
    kubelet.read_until("the first marker", || kubelet.pings() > 0).await;
    kubelet.echoes.set(false);
}

#[tokio::test]
async fn a_runtime_that_does_not_read_is_sent_one_window_and_later_the_rest() {
    let rig = Rig::start(&[]).await;
    let input = pattern(2 * MIB);
    join_all(every_framing().map(async |ask| {
        let Session { client, kubelet, .. } = rig.open(ask).await;
        let runtime = async {
            block_runtime(&kubelet).await;
            during(kubelet.read_to_end(), rig.hangup.rests()).await;
            assert!(kubelet.received(Stdin) <= WINDOW, "{}", kubelet.received(Stdin));
            // The markers so far are never answered.
            kubelet.echoes.set(true);
            assert_same(&kubelet.read(Stdin, input.len()).await, &input);
            kubelet.send(Stdout, "done").await;
        };
        join!(client.send(Stdin, &input), runtime, client.read(Stdout, 4));
        assert_eq!(client.pongs(), 0, "an echo of a marker reached the client");
    }))
    .await;
}

#[tokio::test]
async fn small_sessions_and_pacing_off_see_no_marker() {
    for (flag, len) in [("--pacing=on", 8 * KIB), ("--pacing=off", 3 * MIB)] {
        let rig = Rig::start(&[flag, "--keepalive-interval=0"]).await;
        for ask in every_framing() {
            let (Session { client, kubelet, .. }, input) = (rig.open(ask).await, pattern(len));
            assert_same(&join!(client.send(Stdin, &input), kubelet.read(Stdin, len)).1, &input);
            assert_eq!(kubelet.pings(), 0);
        }
    }
}

#[tokio::test]
async fn a_peer_that_never_echoes_gets_everything_and_is_counted() {
    let rig = Rig::start(&[]).await;
    let input = pattern(MIB);
    join_all(every_framing().map(async |ask| {
        let Session { client, kubelet, .. } = rig.open(ask).await;
        kubelet.echoes.set(false);
        assert_same(&join!(client.send(Stdin, &input), kubelet.read(Stdin, MIB)).1, &input);
    }))
    .await;
    assert_eq!(rig.hangup.metric("hangup_pacing_suspensions_total no_echo").await, 6.0);
}

#[tokio::test]
async fn frames_larger_than_the_window_pass_unchanged() {
    let rig = Rig::start(&[]).await;
    for wire in Wire::USUAL {
        let Session { client, kubelet, .. } = rig.exec(wire).await;
        for len in [3 * MIB, 1, WINDOW, 64 * KIB, MIB] {
            for (from, to, stream) in [(&client, &kubelet, Stdin), (&kubelet, &client, Stdout)] {
                let frame = Frame::Data(from.id(stream), pattern(len));
                let read = async {
                    while let Some(got) = to.next().await {
                        if let Frame::Data(..) = got {
                            return got == frame;
                        }
                    }
                    false
                };
                assert!(join!(from.write(frame.clone()), patiently("a frame", read)).1, "{len} on {wire:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_client_that_writes_everything_before_it_reads_is_not_wedged() {
    let rig = Rig::start(&[]).await;
    let (input, output) = (pattern(12 * MIB), pattern(12 * MIB + 1));
    join_all(Wire::USUAL.map(async |wire| {
        let Session { client, kubelet, .. } = rig.exec(wire).await;
        let user = async {
            rig.hangup.rests().await;
            client.send(Stdin, &input).await;
            client.read(Stdout, output.len()).await
        };
        let (got_output, (), got_input) =
            join!(user, kubelet.send(Stdout, &output), kubelet.read(Stdin, input.len()));
        assert_same(&got_output, &output);
        assert_same(&got_input, &input);
    }))
    .await;
    assert!(rig.hangup.metric("hangup_pacing_suspensions_total output_blocked").await >= 2.0);
}

#[tokio::test]
async fn a_marker_in_flight_when_output_blocks_wedges_nobody() {
    let rig = Rig::start(&[]).await;
    let (input, output) = (pattern(12 * MIB), pattern(10 * MIB));
    join_all(Wire::USUAL.map(async |wire| {
        let Session { client, kubelet, .. } = rig.exec(wire).await;
        let user = async {
            client.send(Stdin, &input).await;
            client.read(Stdout, output.len()).await
        };
        // Its next echo waits behind its output, and it reads nothing meanwhile.
        let runtime = async {
            kubelet.read(Stdin, 64 * KIB).await;
            join!(kubelet.send(Stdout, &output), kubelet.read(Stdin, input.len())).1
        };
        let (got_output, got_input) = join!(user, runtime);
        assert_same(&got_output, &output);
        assert_same(&got_input, &input);
    }))
    .await;
}

#[tokio::test]
async fn a_client_that_uploads_and_leaves_loses_nothing() {
    let rig = Rig::start(&["--half-close-timeout=1s", "--keepalive-interval=0"]).await;
    let input = pattern(MIB);
    join_all(every_framing().map(async |ask| {
        let Session { client, kubelet, pod, .. } = rig.open(ask).await;
        let user = async {
            client.send(Stdin, &input).await;
            client.leave(End::CloseNotify).await;
        };
        let runtime = async {
            block_runtime(&kubelet).await;
            pause(1500).await;
            kubelet.echoes.set(true);
            kubelet.follow().await;
        };
        join!(user, runtime);
        assert_same(&kubelet.bytes(Stdin), &input);
        assert_eq!(rig.closed(&pod).await["bytes_in"], MIB);
    }))
    .await;
}

/// The client's FIN is stuck behind its input, so only reading on or a write can show that it has gone.
#[tokio::test]
async fn a_client_killed_behind_blocked_input_is_found() {
    let rig = Rig::start(&["--blind-stall-timeout=2s", "--keepalive-interval=0"]).await;
    let fds = rig.hangup.fds();
    join_all(every_framing().map(async |ask| {
        let Session { client, kubelet, pod, began } = rig.open(ask).await;
        let blocked = async {
            block_runtime(&kubelet).await;
            rig.hangup.rests().await;
        };
        during(client.flood(Stdin), blocked).await;
        drop(client);
        kubelet.read_to_end().await;
        assert_waited(began, 2000);
        assert!(kubelet.received(Stdin) <= WINDOW);
        rig.closed(&pod).await;
    }))
    .await;
    rig.hangup.fds_fall_to(fds).await;
    assert_eq!(rig.hangup.metric("hangup_unguarded_closes_total").await, 0.0);
}

#[tokio::test]
async fn with_no_room_to_read_on_probes_come_late_and_leave_a_live_client_alone() {
    let rig =
        Rig::start(&["--blind-stall-timeout=1500ms", "--max-buffered-bytes=1", "--keepalive-interval=0"])
            .await;
    let input = pattern(MIB);
    join_all(every_framing().map(async |ask| {
        let Session { client, kubelet, .. } = rig.open(ask).await;
        let began = Instant::now();
        let runtime = async {
            block_runtime(&kubelet).await;
            client.read_until("a probe", || client.probes() > 0).await;
            assert_waited(began, 1500);
            client.read_until("another probe", || client.probes() > 1).await;
            kubelet.echoes.set(true);
            kubelet.read(Stdin, MIB).await
        };
        assert_same(&join!(client.send(Stdin, &input), runtime).1, &input);
        assert_eq!(client.pings(), 0);
    }))
    .await;
}

#[tokio::test]
async fn a_close_that_may_leave_the_kubelet_blocked_is_counted() {
    let rig = Rig::start(&["--pacing=off", "--stall-timeout=500ms"]).await;
    let session = rig.exec(Wire::SPDY).await;
    let blocked = async {
        session.kubelet.read(Stdin, MIB).await;
        session.client.assert_cut("--stall-timeout").await;
    };
    during(session.client.flood(Stdin), blocked).await;
    rig.hangup.metric_reaches("hangup_unguarded_closes_total", 1).await;
}
