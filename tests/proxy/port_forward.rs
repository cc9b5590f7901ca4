//! Port-forward over SPDY, over WebSocket channels, and as SPDY tunnelled in WebSocket.

use crate::support::Stream::{Error, Stdin, Stdout};
use crate::support::*;

const OVER_SPDY: [Wire; 2] = [Wire::PORT_FORWARD[0], Wire::Tunnel];

#[tokio::test]
async fn bytes_pass_both_ways_in_every_form_and_are_counted() {
    let rig = Rig::start(&[]).await;
    let (input, output) = (pattern(MIB + 1), pattern(MIB + 2));
    for (wire, protocol) in Wire::PORT_FORWARD.into_iter().zip(["spdy", "websocket", "tunnel"]) {
        let Session { client, kubelet, pod, .. } = rig.open(Ask::port_forward(wire)).await;
        assert_same(&join!(client.send(Stdin, &input), kubelet.read(Stdin, input.len())).1, &input);
        assert_same(&join!(kubelet.send(Stdout, &output), client.read(Stdout, output.len())).1, &output);
        let goodbye = if let Wire::Spdy(_) = wire { Frame::GoAway } else { Frame::Close(1000, "bye".into()) };
        client.write(goodbye.clone()).await;
        kubelet.read_frame(goodbye).await;
        kubelet.leave(End::CloseNotify).await;
        client.follow().await;
        assert_eq!(client.received(Error), 0);
        let expected = json!({
            "kind": "portforward", "protocol": protocol, "reason": "client_closed",
            "bytes_in": input.len(), "bytes_out": output.len(), "process_may_be_running": false,
        });
        assert_fields(&rig.closed(&pod).await, expected);
    }
}

#[tokio::test]
async fn pings_are_not_payload_even_inside_the_tunnel() {
    let rig = Rig::start(&["--idle-timeout=2s", "--keepalive-interval=200ms"]).await;
    join_all(Wire::PORT_FORWARD.map(async |wire| {
        let Session { client, kubelet, pod, began } = rig.open(Ask::port_forward(wire)).await;
        join!(client.pinging(client.follow()), kubelet.read_to_end());
        assert_waited(began, 2000);
        assert!(client.pongs() > 0);
        assert_fields(
            &rig.closed(&pod).await,
            json!({"reason": "idle_timeout", "bytes_in": 0, "bytes_out": 0}),
        );
    }))
    .await;
}

#[tokio::test]
async fn a_lost_kubelet_ends_it_as_loudly_as_each_form_allows() {
    let rig = Rig::start(&[]).await;
    for wire in Wire::PORT_FORWARD {
        let Session { client, kubelet, pod, .. } = rig.open(Ask::port_forward(wire)).await;
        let port = if wire.has_channels() { &b"P\0"[..] } else { b"" };
        kubelet.send(Error, port).await;
        kubelet.send(Stdout, "whole").await;
        kubelet.connection.write(&kubelet.encode(&Frame::Data(kubelet.id(Stdout), vec![0; 100]))[..60]).await;
        kubelet.leave(End::BareFin).await;
        client.follow().await;
        assert_eq!(client.text(Stdout), "whole");
        match (wire, client.frames().pop().unwrap()) {
            (Wire::Spdy(_), last) => assert_eq!(last, Frame::GoAway),
            (_, last) => {
                assert!(matches!(&last, Frame::Close(1011, why) if why.contains("was lost")), "{last:?}")
            }
        }
        assert_eq!(client.text(Error).starts_with("P\0hangup: "), wire.has_channels());
        assert_eq!(rig.closed(&pod).await["reason"], "upstream_lost");
    }
}

#[tokio::test]
async fn the_tunnels_own_pings_and_close_are_honoured() {
    let rig = Rig::start(&[]).await;
    let Session { client, kubelet, pod, .. } = rig.open(Ask::port_forward(Wire::Tunnel)).await;
    client.connection.write(websocket_frame(0x89, true, b"outer")).await;
    client.read_frame(Frame::Pong(b"outer".into())).await;
    kubelet.send(Stdout, "the end").await;
    kubelet.write(Frame::Close(1000, "done".into())).await;
    client.follow().await;
    assert_eq!(
        (client.text(Stdout), client.frames().pop()),
        ("the end".into(), Some(Frame::Close(1000, "done".into())))
    );
    assert_eq!(rig.closed(&pod).await["reason"], "completed");
}

/// kubernetes/kubernetes#74551.
#[tokio::test]
async fn an_aborted_download_passes_its_reset_and_spoils_no_later_connection() {
    let rig = Rig::start(&[]).await;
    for wire in OVER_SPDY {
        let session = rig.open(Ask::port_forward(wire)).await;
        let Session { client, kubelet, .. } = &session;
        let abort = async {
            client.read(Stdout, MIB).await;
            client.write(Frame::Reset(client.id(Stdout), 5)).await;
            kubelet.read_frame(Frame::Reset(client.id(Stdout), 5)).await;
        };
        during(kubelet.flood(Stdout), abort).await;
        join!(kubelet.write(Frame::Reset(1, 3)), client.read_frame(Frame::Reset(1, 3)));
        for id in (5..45).step_by(2) {
            session.open_stream(id, "data").await;
            kubelet.write(Frame::Data(id, b"hello".into())).await;
            assert_eq!(client.next().await, Some(Frame::Data(id, b"hello".into())));
        }
    }
}

/// kubernetes/kubernetes#100283.
#[tokio::test]
async fn memory_stays_flat_over_many_short_connections() {
    const BATCH: u32 = 1000;
    let rig = Rig::start(&[]).await;
    let Session { client, kubelet, .. } = rig.open(Ask::port_forward(OVER_SPDY[0])).await;
    let headers = [("port", "80"), ("streamtype", "data")];
    let mut memory = 0;
    for batch in 0..20 {
        let ids = (0..BATCH).map(|at| 5 + 2 * (batch * BATCH + at));
        let frames = ids.clone().flat_map(|id| {
            [client.opening(id, &headers), Frame::Data(id, b"GET".into()), Frame::Reset(id, 5)]
        });
        let bytes = frames.map(|frame| client.encode(&frame)).collect::<Vec<_>>().concat();
        let last = Frame::Reply(ids.max().unwrap());
        let replies = async { while client.next().await.unwrap() != last {} };
        during(
            async { join!(client.connection.write(bytes), kubelet.read_to_end()) },
            patiently("replies", replies),
        )
        .await;
        if batch == 2 {
            memory = rig.hangup.memory();
        }
    }
    assert!(rig.hangup.memory() < memory + 256 * KIB, "from {memory} to {}", rig.hangup.memory());
}
