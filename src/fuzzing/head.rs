//! The check of what is read in, and changed about, a request's head.

use http::{HeaderMap, HeaderValue, Request, Uri, Version, request};

use crate::model::{Caller, Protocol};
use crate::proxy::head::{address, caller, requested_upgrade, strip_framing, strip_hop_by_hop, subprotocol};

const TARGETS: [&str; 5] = ["", "/", "/exec/ns/pod/main?", "https://node:10250", "*"];
const TOKEN: &str = "base64url.bearer.authorization.k8s.io.";
/// Each header that the proxy looks at, and the start of a value that means something to it.
const HEADERS: [(&str, &str); 18] = [
    ("connection", "Upgrade"),
    ("connection", "authorization,"),
    ("upgrade", "SPDY/3.1"),
    ("upgrade", "WebSocket"),
    ("upgrade", "h2c"),
    ("host", "node:10250"),
    ("authorization", "Bearer "),
    ("sec-websocket-protocol", "v5.channel.k8s.io"),
    ("sec-websocket-protocol", TOKEN),
    ("sec-websocket-extensions", "permessage-deflate"),
    ("x-stream-protocol-version", "v4.channel.k8s.io"),
    ("transfer-encoding", "chunked"),
    ("content-length", "1"),
    ("http2-settings", ""),
    ("keep-alive", ""),
    ("proxy-connection", ""),
    ("te", "trailers"),
    ("x-other", ""),
];

/// A request's head. What the kubelet authorizes by arrives unchanged, and no plain request can upgrade.
pub fn head(data: &[u8]) {
    let Some(sent) = build(data) else { return };
    let upgrade = requested_upgrade(&sent);
    let offered = values(&sent.headers, "upgrade");
    let wanted = match offered.as_slice() {
        _ if sent.version != Version::HTTP_11 || !mentions(&sent.headers, "connection", "upgrade") => None,
        [first, ..] if first.contains("spdy/3.1") => Some(Protocol::Spdy),
        [first, ..] if first == "websocket" => Some(Protocol::WebSocket),
        _ => None,
    };
    assert_eq!(upgrade, wanted);

    if upgrade.is_some() {
        let mut passed = sent.clone();
        strip_framing(&mut passed.headers);
        address(&mut passed, Version::HTTP_11);
        check_passed(&sent, &passed, &[]);
    }
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let mut passed = sent.clone();
        strip_hop_by_hop(&mut passed.headers);
        address(&mut passed, version);
        check_passed(&sent, &passed, &["connection", "upgrade", "keep-alive", "proxy-connection", "te"]);
    }

    let token = sent.headers.contains_key("authorization")
        || mentions(&sent.headers, "sec-websocket-protocol", TOKEN);
    assert_eq!(
        caller(&Caller::Anonymous, &sent.headers),
        if token { Caller::Token } else { Caller::Anonymous }
    );
    for certificate in [Caller::UntrustedCertificate, Caller::Certificate("alice".into())] {
        assert_eq!(caller(&certificate, &sent.headers), certificate);
    }
    // An extension changes the frames, so they must not be read.
    if sent.headers.contains_key("sec-websocket-extensions") {
        assert_eq!(subprotocol(Protocol::WebSocket, &sent.headers), None);
    }
}

fn check_passed(sent: &request::Parts, passed: &request::Parts, hop_by_hop: &[&str]) {
    let path = if sent.uri.path().is_empty() { "/" } else { sent.uri.path() };
    assert_eq!((passed.uri.path(), passed.uri.query()), (path, sent.uri.query()));
    if passed.version == Version::HTTP_2 {
        assert!(passed.uri.authority().is_some() && !passed.headers.contains_key("host"));
    } else {
        // A carried target takes the place of the path, so nothing may be written ahead of that.
        assert!(passed.uri.to_string().starts_with(path) && passed.headers.contains_key("host"));
    }
    let chunked = sent.headers.contains_key("transfer-encoding");
    for (name, _) in HEADERS.into_iter().filter(|(name, _)| *name != "host") {
        let framing =
            matches!(name, "transfer-encoding" | "http2-settings") || (chunked && name == "content-length");
        if framing || hop_by_hop.contains(&name) {
            assert!(!passed.headers.contains_key(name), "{name} was passed on");
        } else {
            assert_eq!(passed.headers.get_all(name), sent.headers.get_all(name), "{name}");
        }
    }
}

/// The first line is the target and the rest are headers. Each line's first byte picks how it starts.
fn build(data: &[u8]) -> Option<request::Parts> {
    let mut lines = data.split(|byte| *byte == b'\n').filter_map(<[u8]>::split_first);
    let (mut head, ()) = Request::new(()).into_parts();
    let (choice, rest) = lines.next()?;
    head.uri =
        Uri::try_from([TARGETS[usize::from(*choice) % TARGETS.len()].as_bytes(), rest].concat()).ok()?;
    head.version =
        [Version::HTTP_11, Version::HTTP_11, Version::HTTP_10, Version::HTTP_2][usize::from(choice >> 6)];
    for (choice, rest) in lines {
        let (name, start) = HEADERS[usize::from(*choice) % HEADERS.len()];
        let start = if *choice < 192 { start } else { "" };
        if let Ok(value) = HeaderValue::from_bytes(&[start.as_bytes(), rest].concat()) {
            head.headers.append(name, value);
        }
    }
    Some(head)
}

/// In lower case.
fn values(headers: &HeaderMap, name: &str) -> Vec<String> {
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase();
    headers.get_all(name).iter().map(text).collect()
}

fn mentions(headers: &HeaderMap, name: &str, word: &str) -> bool {
    values(headers, name).iter().any(|value| value.contains(word))
}
