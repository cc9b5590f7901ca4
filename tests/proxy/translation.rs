//! WebSocket v5 and the port-forward tunnel end in hangup, and the kubelet is asked the same in SPDY.

use crate::support::Stream::{Stderr, Stdin, Stdout};
use crate::support::*;

/// The example of RFC 6455.
const HANDSHAKE: &str = "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n";
const ACCEPT: &str = "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=";

fn with_handshake(ask: Ask, more: &str) -> Ask {
    Ask { headers: format!("{HANDSHAKE}{more}"), ..ask }
}

/// `inner` is what the kubelet must be asked for.
async fn translated(rig: &Rig, outer: Ask, inner: Ask) -> (Peer, Peer) {
    let outer = with_handshake(outer, "Authorization: Bearer secret\r\n");
    let client = rig.ask(&outer).await;
    let request = rig.kubelet.request().await;
    let head = &request.head;
    assert!(outer.request().starts_with(&format!("GET {} ", head.target())) && head.line.starts_with("GET "));
    assert_eq!((head.all("upgrade"), head.all("authorization")), (vec!["SPDY/3.1"], vec!["Bearer secret"]));
    assert_eq!(head.all("x-stream-protocol-version"), [inner.wire.subprotocol()]);
    assert!(head.all("sec-websocket-key").is_empty() && head.all("sec-websocket-protocol").is_empty());
    let kubelet = request.hijack();
    kubelet.write(inner.acceptance()).await;
    let response = client.response().await;
    assert_eq!((response.status(), response.all("sec-websocket-accept")), (101, vec![ACCEPT]));
    assert_eq!(response.all("sec-websocket-protocol"), [outer.wire.subprotocol()]);
    (outer.peer(client, true), inner.peer(kubelet, false))
}

#[tokio::test]
async fn an_exec_carries_its_bytes_and_status_over() {
    let rig = Rig::start(&[]).await;
    let (client, kubelet) = translated(&rig, Ask::exec(Wire::V5), Ask::exec(Wire::SPDY)).await;
    let data = pattern(3 * MIB);
    assert_same(&join!(client.send(Stdin, &data), kubelet.read(Stdin, data.len())).1, &data);
    let command = async {
        kubelet.send(Stdout, &data).await;
        kubelet.send(Stderr, "warning").await;
        kubelet.exit(7).await;
    };
    join!(command, client.follow());
    assert_same(&client.bytes(Stdout), &data);
    assert_eq!(
        (client.text(Stderr), client.frames().pop()),
        ("warning".into(), Some(Frame::Close(1000, String::new())))
    );
    assert!(client.text(Stream::Error).contains(r#""message":"7""#));
    assert_fields(
        &rig.closed("box").await,
        json!({"exit_code": 7, "protocol": "websocket", "translated": true}),
    );
    assert_eq!(rig.hangup.metric("hangup_translations_total translated").await, 1.0);
}

#[tokio::test]
async fn a_tunnel_is_unwrapped() {
    let rig = Rig::start(&[]).await;
    let [outer, inner] = [Wire::Tunnel, Wire::PORT_FORWARD[0]].map(Ask::port_forward);
    let (client, kubelet) = translated(&rig, outer, inner).await;
    let session = Session { client, kubelet, pod: "box".into(), began: std::time::Instant::now() };
    session.open_stream(3, "data").await;
    session.assert_alive().await;
    session.kubelet.leave(End::Reset).await;
    session.client.follow().await;
    assert!(matches!(session.client.frames().last(), Some(Frame::Close(1011, _))));
}

#[tokio::test]
async fn the_kubelets_refusal_is_relayed_as_it_is() {
    let rig = Rig::start(&[]).await;
    for status in [401, 403, 404, 500] {
        let client = rig.ask(&with_handshake(Ask::exec(Wire::V5), "")).await;
        rig.kubelet.request().await.answer(status, "the kubelet's words").await;
        assert_eq!(client.response().await.status(), status);
        assert!(text(&client.read_to_end().await.0).contains("the kubelet's words"));
    }
}

#[tokio::test]
async fn a_runtime_that_refuses_spdy_is_asked_again_as_the_client_did() {
    let rig = Rig::start(&[]).await;
    let ask = with_handshake(Ask::exec(Wire::V5), "");
    let client = rig.ask(&ask).await;
    rig.kubelet.request().await.answer(400, "the Upgrade header does not include websocket").await;
    let request = rig.kubelet.request().await;
    assert_eq!(request.head.all("sec-websocket-protocol"), [Wire::V5.subprotocol()]);
    let kubelet = request.hijack();
    kubelet.write(ask.acceptance()).await;
    assert_eq!(client.response().await.status(), 101);
    // Such a runtime sends no status for exit 0.
    let (client, kubelet) = (ask.peer(client, true), ask.peer(kubelet, false));
    kubelet.write(Frame::Close(1000, String::new())).await;
    join!(kubelet.leave(End::CloseNotify), client.follow());
    assert_eq!(client.frames(), [Frame::Close(1000, String::new())]);
    assert_eq!(rig.hangup.metric("hangup_translations_total spdy_refused").await, 1.0);
}

#[tokio::test]
async fn what_translation_could_change_is_relayed_and_counted() {
    let token = "Sec-WebSocket-Protocol: base64url.bearer.authorization.k8s.io.c2VjcmV0\r\n";
    let exec = with_handshake(Ask::exec(Wire::V5), "");
    for (flag, ask, why) in [
        ("--translate=off", exec.clone(), "off"),
        ("--translate=on", with_handshake(Ask::exec(Wire::V5), token), "token"),
        ("--translate=on", Ask::exec(Wire::V5), "unusual"),
        ("--translate=on", Ask { query: "input=%zz&input=1".into(), ..exec }, "unusual"),
    ] {
        let rig = Rig::start(&[flag]).await;
        let _client = rig.ask(&ask).await;
        assert_eq!(rig.kubelet.request().await.head.all("upgrade"), ["websocket"]);
        assert_eq!(rig.hangup.metric(&format!("hangup_translations_total {why}")).await, 1.0);
    }
}
