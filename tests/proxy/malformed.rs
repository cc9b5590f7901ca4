//! Bad input ends its own connection and nothing else.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::Stream::{Stdin, Stdout};
use crate::support::*;

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[tokio::test]
async fn bad_tls_ends_that_connection_only() {
    let rig = Rig::start(&[]).await;
    let bystander = rig.exec(Wire::SPDY).await;
    for bytes in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        b"\x16\x03\x01\x00\x04\x01\0\0\0",
        b"\x16\x03\x01\xff\xff",
        &[0xff; 999],
    ] {
        let mut stream = TcpStream::connect(rig.address).await.unwrap();
        stream.write_all(bytes).await.unwrap();
        let _ = patiently("the close", stream.read_to_end(&mut Vec::new())).await;
    }
    rig.hangup.metric_reaches("hangup_connection_errors_total tls", 4).await;

    let forged_record = [b"\x17\x03\x03\x00\x20".as_slice(), &[7; 32]].concat();
    let session = rig.exec(Wire::SPDY).await;
    session.kubelet.send(Stdout, "good").await;
    session.kubelet.connection.write_beneath_tls(&forged_record);
    session.client.assert_cut("was lost").await;
    assert_eq!(session.client.text(Stdout), "good");

    let session = rig.exec(Wire::SPDY).await;
    session.client.connection.write_beneath_tls(&forged_record);
    join!(session.kubelet.follow(), session.client.read_to_end());
    assert_eq!(rig.closed(&session.pod).await["reason"], "client_lost");
    bystander.assert_alive().await;
}

#[tokio::test]
async fn bad_http_is_refused_and_never_reaches_the_kubelet() {
    let rig = Rig::start(&[]).await;
    let upgrade = |lines: &str| Ask { headers: lines.into(), ..Ask::exec(Wire::SPDY) }.request();
    for request in [
        "\0\x01\x02\r\n\r\n".into(),
        "GET /a b HTTP/1.1\r\n\r\n".into(),
        "GET / HTTP/9.9\r\n\r\n".into(),
        "GET / HTTP/1.1\r\nBad Name: x\r\n\r\n".into(),
        "GET / HTTP/1.1\r\nA: b\rc\r\n\r\n".into(),
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab".into(),
        "POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n".into(),
        "POST / HTTP/1.1\r\nTransfer-Encoding: chunked, gzip\r\n\r\n".into(),
        "CONNECT node:10250 HTTP/1.1\r\nHost: node\r\n\r\n".into(),
        upgrade("Content-Length: 20000\r\n") + &"b".repeat(20_000),
        upgrade("Transfer-Encoding: chunked\r\n") + "zz\r\n",
    ] {
        let client = rig.connect(None).await;
        client.write(&request).await;
        assert_eq!(client.response().await.status(), 400, "{request:?}");
        client.read_to_end().await;
    }
    let client = Connection::new(dial(rig.address, rig.pki.client_config(None), "h2").await.unwrap());
    client.write([HTTP2_PREFACE, b"\0\0\x02\x01\x05\0\0\0\x01\xff\xff"].concat()).await;
    client.read_to_end().await;

    let _call = rig.client(Version::Http1, None).await.get("/first").await;
    assert_eq!(rig.kubelet.request().await.head.target(), "/first");
}

/// Callers with tokens share connections to the kubelet, so a wrong length would mix their requests.
#[tokio::test]
async fn a_length_that_disagrees_with_its_body_is_not_passed_on() {
    let rig = Rig::start_with(Pki::new(), Version::Http1, |command| command).await;
    let client = rig.connect(None).await;
    client
        .write(
            "POST /a HTTP/1.1\r\nContent-Length: 50\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
        )
        .await;
    let mut request = rig.kubelet.request().await;
    assert_eq!((request.head.all("content-length").len(), request.body.rest().await), (0, Ok(b"x".into())));

    let client = rig.client(Version::Http2, None).await;
    for lengths in [&["50"][..], &["0", "50"]] {
        let headers: Vec<_> = lengths.iter().map(|len| ("content-length", *len)).collect();
        let mut call = client.call("PUT", "/b", &headers).await;
        tokio::select! {
            response = call.try_response() => assert!(response.is_err() || response.is_ok_and(|(head, _)| head.status() == 400)),
            request = rig.kubelet.request() => assert!(!request.head.all("content-length").contains(&"50"), "{:?}", request.head),
        }
    }
}

#[tokio::test]
async fn nonsense_from_the_kubelet_is_a_502() {
    let rig = Rig::start(&[]).await;
    for request in [Ask::exec(Wire::V5).request(), "GET /pods HTTP/1.1\r\nHost: node\r\n\r\n".into()] {
        for answer in [
            "",
            "SSH-2.0-OpenSSH\r\n",
            "HTTP/1.1 101 Switching",
            "HTTP/1.1 200 OK\r\nContent-Length: x\r\n\r\n",
        ] {
            let client = rig.connect(None).await;
            client.write(&request).await;
            let kubelet = rig.kubelet.request().await.hijack();
            kubelet.write(answer).await;
            kubelet.finish(End::CloseNotify).await;
            assert_eq!(client.response().await.status(), 502, "{answer:?}");
        }
    }
}

#[tokio::test]
async fn what_cannot_be_parsed_is_relayed_as_it_is_and_counted() {
    let rig = Rig::start(&[]).await;
    let unknown_route = Ask { route: "other", ..Ask::exec(Wire::SPDY) };
    let cases = [
        (Ask::exec(Wire::V5), &b"\xf3\x00"[..], 2),
        (Ask::exec(Wire::WebSocket("v9.channel.k8s.io")), b"", 3),
        (unknown_route, b"", 4),
    ];
    for (ask, start, count) in cases {
        let Session { client, kubelet, .. } = rig.upgrade(ask).await;
        let bytes = [start, &pattern(MIB)].concat();
        for (from, to) in
            [(&client.connection, &kubelet.connection), (&kubelet.connection, &client.connection)]
        {
            assert_same(&join!(from.write(&bytes), to.read(bytes.len())).1.unwrap(), &bytes);
        }
        kubelet.leave(End::BareFin).await;
        assert_eq!(client.connection.read_to_end().await, (Vec::new(), End::BareFin));
        assert_eq!(rig.hangup.metric("hangup_unparsed_streams_total").await, f64::from(count));
    }
}

#[tokio::test]
async fn a_control_frame_that_does_not_fit_its_size_never_reaches_the_runtime() {
    let rig = Rig::start(&[]).await;
    let (settings, ping) = (4, 6);
    for frame in [spdy_control(settings, b"\x7f\xff\xff\xff"), spdy_control(ping, b"too long")] {
        let Session { client, kubelet, .. } = rig.exec(Wire::SPDY).await;
        client.connection.write(&frame).await;
        let (relayed, _) = kubelet.connection.read_to_end().await;
        assert!(!relayed.windows(frame.len()).any(|bytes| bytes == frame), "{relayed:?}");
        client.assert_cut("malformed").await;
    }
}

/// CVE-2026-35469, openshift/kubernetes#2680.
#[tokio::test]
async fn header_bombs_end_their_session_and_cost_no_memory() {
    let rig = Rig::start(&[]).await;
    let bystander = rig.exec(Wire::SPDY).await;
    let memory = rig.hangup.memory();
    let zeros = [b"\0\0\0\x01\0\0\0\x01a\0\xf0\0\0".as_slice(), &vec![0; 15 * MIB]].concat();
    let bombs = [&zeros[..], b"\xff\xff\xff\xff", b"\0\0\0\x01\x7f\xff\xff\xff"].map(|plain| {
        let mut block = Vec::with_capacity(64 * KIB);
        let mut deflater = flate2::Compress::new(flate2::Compression::default(), true);
        deflater.compress_vec(plain, &mut block, flate2::FlushCompress::Sync).unwrap();
        block
    });
    for ask in
        [Ask::exec(Wire::SPDY), Ask::port_forward(Wire::PORT_FORWARD[0]), Ask::port_forward(Wire::Tunnel)]
    {
        for block in bombs.iter().cloned().chain([vec![0; MIB]]) {
            let Session { client, kubelet, pod, .. } = rig.upgrade(ask.clone()).await;
            join!(client.write(Frame::Open(1, block)), kubelet.read_to_end(), client.read_to_end());
            drop(client);
            assert_eq!(kubelet.frames(), []);
            assert_eq!(rig.closed(&pod).await["reason"], "protocol_error");
        }
    }
    assert!(rig.hangup.memory() < memory + 4 * MIB);
    bystander.assert_alive().await;
}

#[tokio::test]
async fn an_oversized_control_frame_fails_the_command_with_the_reason() {
    let rig = Rig::start(&[]).await;
    let (from_client, from_kubelet) = (rig.exec(Wire::SPDY).await, rig.exec(Wire::SPDY).await);
    for (sender, client) in
        [(&from_client.client, &from_client.client), (&from_kubelet.kubelet, &from_kubelet.client)]
    {
        sender.connection.write(b"\x80\x03\0\x08\0\xff\xff\xff").await;
        client.assert_cut("malformed or oversized").await;
    }
}

#[tokio::test]
async fn a_frame_that_claims_to_be_endless_is_counted_only_as_far_as_it_came() {
    let rig = Rig::start(&[]).await;
    for (wire, head) in [
        (Wire::V5, &b"\x82\xff\x7f\xff\xff\xff\xff\xff\xff\xff\0\0\0\0\0"[..]),
        (Wire::SPDY, b"\0\0\0\x03\0\xff\xff\xff"),
    ] {
        let Session { client, kubelet, pod, .. } = rig.exec(wire).await;
        client.connection.write([head, &[b'x'; 100]].concat()).await;
        client.leave(End::CloseNotify).await;
        kubelet.follow().await;
        assert!(rig.closed(&pod).await["bytes_in"].as_u64().unwrap() <= 101, "{}", rig.closed(&pod).await);
    }
    assert!(rig.hangup.metric("hangup_session_bytes_total in").await <= 202.0);
}

#[tokio::test]
async fn a_client_that_pings_without_reading_costs_no_memory() {
    let rig = Rig::start(&[]).await;
    let ping = websocket_frame(0x89, true, &[0; 125]).repeat(500);
    let sessions = [rig.exec(Wire::V5).await, rig.open(Ask::port_forward(Wire::Tunnel)).await];
    let memory = rig.hangup.memory();
    let floods = sessions
        .iter()
        .map(async |session| while session.client.connection.try_write(&ping).await.is_ok() {});
    during(join_all(floods), rig.hangup.rests()).await;
    assert!(rig.hangup.memory() < memory + 4 * MIB);
    let Session { client, kubelet, .. } = &sessions[0];
    during(client.read_to_end(), async { join!(client.send(Stdin, "x"), kubelet.read(Stdin, 1)) }).await;
}
