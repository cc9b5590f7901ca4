//! Idle means idle: only payload counts, and a session that may stay does stay.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::Stream::{Resize, Stdin, Stdout};
use crate::support::*;

const IDLE: &str = "--idle-timeout";

/// containerd/containerd#5563, kubernetes/kubernetes#131992, kubernetes-client/python#1840.
#[tokio::test]
async fn an_idle_session_ends_on_every_protocol_although_pings_flow() {
    let rig = Rig::start(&["--idle-timeout=2s", "--keepalive-interval=200ms"]).await;
    join_all(Wire::EXEC.map(async |wire| {
        let Session { client, kubelet, pod, began } = rig.exec(wire).await;
        join!(client.pinging(client.assert_cut(IDLE)), kubelet.read_to_end());
        assert_waited(began, 2000);
        assert!(client.pongs() > 0 && kubelet.pings() > 0);
        // A kubelet that translates version 5 lets go only at a bare close.
        let goodbye = matches!(kubelet.frames().last(), Some(Frame::GoAway | Frame::Close(1000, _)));
        assert_eq!(goodbye, wire != Wire::V5);
        assert_fields(
            &rig.closed(&pod).await,
            json!({"reason": "idle_timeout", "process_may_be_running": true, "goodbye_sent": goodbye}),
        );
    }))
    .await;
}

#[tokio::test]
async fn one_byte_either_way_restarts_the_timer() {
    let rig = Rig::start(&["--idle-timeout=2s"]).await;
    let cases = Wire::USUAL.into_iter().flat_map(|wire| [(wire, Stdin), (wire, Stdout)]);
    join_all(cases.map(async |(wire, stream)| {
        let Session { client, kubelet, .. } = rig.exec(wire).await;
        let (from, to) = if stream == Stdin { (&client, &kubelet) } else { (&kubelet, &client) };
        pause(500).await;
        let sent = Instant::now();
        from.send(stream, "x").await;
        to.read(stream, 1).await;
        client.assert_cut(IDLE).await;
        assert_waited(sent, 2000);
    }))
    .await;
}

#[tokio::test]
async fn a_reader_that_is_still_taking_output_from_the_kernel_is_not_idle() {
    let rig = Rig::start(&["--idle-timeout=2s", "--stall-timeout=2s"]).await;
    let session = rig.exec(Wire::SPDY).await;
    session.kubelet.send(Stdout, pattern(1536 * KIB)).await;
    while session.client.received(Stdout) < 1536 * KIB {
        session.client.next().await.unwrap();
        pause(60).await;
    }
    session.finish(0).await;
}

#[tokio::test]
async fn each_kind_has_its_own_timeout() {
    let kinds = ["tty", "exec", "attach", "port-forward"];
    join_all(kinds.map(async |kind| {
        let rig = Rig::start(&["--idle-timeout=0", &format!("--idle-timeout-{kind}=1s")]).await;
        let sessions = join_all(
            [Ask::tty, Ask::exec, Ask::attach, Ask::port_forward].map(|ask| rig.open(ask(Wire::WEBSOCKET))),
        )
        .await;
        let chosen = &sessions[kinds.iter().position(|other| *other == kind).unwrap()];
        chosen.client.follow().await;
        assert_waited(chosen.began, 1000);
        assert_eq!(rig.closed(&chosen.pod).await["reason"], "idle_timeout");
        pause(300).await;
        join_all(sessions.iter().filter(|other| other.pod != chosen.pod).map(Session::assert_alive)).await;
    }))
    .await;
}

#[tokio::test]
async fn a_terminal_is_warned_first_and_resizing_it_is_not_activity() {
    let rig = Rig::start(&["--idle-timeout=2s"]).await;
    join_all(Wire::USUAL.map(async |wire| {
        let Session { client, kubelet, began, .. } = rig.open(Ask::tty(wire)).await;
        let resizing = async {
            let size = client.encode(&Frame::Data(client.id(Resize), br#"{"Width":80,"Height":24}"#.into()));
            while client.connection.try_write(&size).await.is_ok() {
                pause(100).await;
            }
        };
        let user = async {
            assert!(text(&client.read(Stdout, 1).await).contains("hangup: this session is idle"));
            assert_waited(began, 1000);
            client.assert_failed(IDLE).await;
        };
        join!(during(resizing, user), kubelet.read_to_end());
        assert_eq!(client.text(Stdout).matches("\r\nhangup: ").count(), 2, "{}", client.text(Stdout));
        assert!(kubelet.received(Resize) > 0);
    }))
    .await;
}

#[tokio::test]
async fn observe_counts_deadlines_and_ends_nothing() {
    let rig =
        Rig::start(&["--observe", "--idle-timeout=0", "--idle-timeout-tty=500ms", "--stall-timeout=500ms"])
            .await;
    let (idle, stalled) = (rig.open(Ask::tty(Wire::SPDY)).await, rig.exec(Wire::SPDY).await);
    let observed = async {
        for reason in ["idle_timeout", "stall_timeout"] {
            let selector = format!("hangup_observed_cuts_total {reason}");
            eventually(&selector, async || (rig.hangup.metric(&selector).await > 0.0).then_some(())).await;
        }
        rig.hangup.rests().await;
    };
    during(stalled.kubelet.flood(Stdout), observed).await;
    assert_eq!(rig.hangup.metric("hangup_observed_cuts_total idle_timeout").await, 1.0);
    rig.hangup.logged("without --observe this session would end now").await;
    idle.assert_alive().await;
    join!(idle.finish(0), stalled.finish(0));
}

/// gitlab-org/gitlab-runner!1775.
#[tokio::test]
async fn attaching_to_write_one_line_delivers_exactly_that_line() {
    let rig = Rig::start(&[]).await;
    for wire in [Wire::SPDY, Wire::V5] {
        let Session { client, kubelet, pod, .. } = rig.open(Ask::attach(wire)).await;
        client.send(Stdin, "./build.sh\n").await;
        client.leave(End::CloseNotify).await;
        kubelet.follow().await;
        assert_eq!(kubelet.text(Stdin), "./build.sh\n");
        assert_eq!(rig.closed(&pod).await["reason"], "client_closed");
    }
}

/// Relays to `target`, and drops a flow that has been silent for `limit`.
async fn impatient_hop(target: SocketAddr, limit: Duration) -> SocketAddr {
    async fn relay(mut near: TcpStream, mut far: TcpStream, limit: Duration) -> Option<()> {
        let (mut from_near, mut from_far) = (vec![0; 16 * KIB], vec![0; 16 * KIB]);
        loop {
            let (bytes, to) = tokio::select! {
                biased;
                len = near.read(&mut from_near) => (&from_near[..len.ok()?], &mut far),
                len = far.read(&mut from_far) => (&from_far[..len.ok()?], &mut near),
                () = tokio::time::sleep(limit) => return None,
            };
            to.write_all(bytes).await.ok().filter(|()| !bytes.is_empty())?;
        }
    }
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            tokio::spawn(relay(near, TcpStream::connect(target).await.unwrap(), limit));
        }
    });
    address
}

/// actions/runner-container-hooks#228, kubernetes/kubernetes#128314, kube-rs/kube#1888.
#[tokio::test]
async fn a_quiet_session_survives_hops_that_drop_idle_flows() {
    let limit = Duration::from_secs(2);
    join_all([("200ms", true), ("0", false)].map(async |(interval, survives)| {
        let pki = Pki::new();
        let kubelet = Kubelet::start(&pki, Version::Http1);
        let upstream = impatient_hop(kubelet.address, limit).await;
        let hangup = Hangup::spawn(Hangup::command(&pki, upstream).args(["--keepalive-interval", interval]));
        let address = impatient_hop(hangup.address().await, limit).await;
        let rig = Rig::new(hangup, address, kubelet, pki);
        join_all(Wire::USUAL.map(async |wire| {
            // This client neither pings nor reads until the command is over.
            let session = rig.exec(wire).await;
            during(session.kubelet.read_to_end(), pause(3000)).await;
            if survives {
                session.finish(1).await;
                assert_eq!(session.client.pings(), 0);
            } else {
                session.kubelet.read_to_end().await;
            }
        }))
        .await;
    }))
    .await;
}
