//! What we read in, and change about, HTTP heads. Paths and credentials pass untouched.

use http::header::{self, HeaderMap, HeaderName};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, Uri, Version, request};
use percent_encoding::percent_decode_str;

use crate::model::{Caller, Claims, Protocol, Via, text};

const BEARER_SUBPROTOCOL: &[u8] = b"base64url.bearer.authorization.k8s.io.";
pub const STREAM_PROTOCOL: &str = "x-stream-protocol-version";
const HTTP2_SETTINGS: HeaderName = HeaderName::from_static("http2-settings");
/// Routes that may rightly take minutes to begin their answer.
const SLOW_ROUTES: [&str; 5] = ["run", "checkpoint", "debug", "logs", "containerLogs"];

/// The protocol that a request asks for, if it is one that we tunnel. Any other upgrade is dropped.
pub fn requested_upgrade(head: &request::Parts) -> Option<Protocol> {
    let asks = head.headers.get_all(header::CONNECTION).iter().any(|value| contains(value, b"upgrade"));
    upgrade_protocol(&head.headers).filter(|_| asks && head.version == Version::HTTP_11)
}

/// Reads the header as Kubernetes does.
pub fn upgrade_protocol(headers: &HeaderMap) -> Option<Protocol> {
    match headers.get(header::UPGRADE)? {
        first if first.as_bytes().eq_ignore_ascii_case(b"websocket") => Some(Protocol::WebSocket),
        first => contains(first, b"spdy/3.1").then_some(Protocol::Spdy),
    }
}

/// Whether `Transfer-Encoding` is other than one `chunked`. hyper would half decode that; the kubelet refuses it.
pub fn has_other_encoding(headers: &HeaderMap) -> bool {
    let mut encodings = headers.get_all(header::TRANSFER_ENCODING).iter();
    encodings.next().is_some_and(|first| !first.as_bytes().eq_ignore_ascii_case(b"chunked"))
        || encodings.next().is_some()
}

/// The server's choice in a 101. `None` if its frames will not be ones that we can read.
pub fn subprotocol(protocol: Protocol, headers: &HeaderMap) -> Option<&str> {
    let name = match protocol {
        Protocol::Spdy => STREAM_PROTOCOL,
        Protocol::WebSocket | Protocol::Tunnel if headers.contains_key(header::SEC_WEBSOCKET_EXTENSIONS) => {
            return None;
        }
        Protocol::WebSocket | Protocol::Tunnel => "sec-websocket-protocol",
    };
    headers.get(name).map_or(Some(""), |value| value.to_str().ok())
}

pub fn via(headers: &HeaderMap) -> Via {
    Via::of(
        headers.get(header::USER_AGENT).map(HeaderValue::as_bytes),
        headers.contains_key("x-forwarded-for"),
    )
}

pub fn claims(headers: &HeaderMap) -> Claims {
    let shown = |bytes: &[u8]| text::printable(&String::from_utf8_lossy(bytes.trim_ascii()));
    let forwarded = headers.get_all("x-forwarded-for").iter().next_back();
    Claims {
        address: forwarded.and_then(|list| list.as_bytes().rsplit(|byte| *byte == b',').next()).map(shown),
        user_agent: headers.get(header::USER_AGENT).map(|agent| shown(agent.as_bytes())),
    }
}

/// For the record only: a caller with no certificate who brings a token is not anonymous.
pub fn caller(by_certificate: &Caller, headers: &HeaderMap) -> Caller {
    let has_token = headers.contains_key(header::AUTHORIZATION) || has_token_in_subprotocol(headers);
    if *by_certificate == Caller::Anonymous && has_token { Caller::Token } else { by_certificate.clone() }
}

pub fn has_token_in_subprotocol(headers: &HeaderMap) -> bool {
    headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter().any(|value| contains(value, BEARER_SUBPROTOCOL))
}

/// Whether Go's server would accept the request's `Host`.
pub fn has_one_valid_host(headers: &HeaderMap) -> bool {
    let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"!$%&'()*+,-.:;=[]_~".contains(byte);
    let mut hosts = headers.get_all(header::HOST).iter();
    hosts.next().is_some_and(|host| host.as_bytes().iter().all(allowed)) && hosts.next().is_none()
}

/// The kubelet moves `close` to the front of `Connection`, where the runtime then looks in vain for `upgrade`.
pub fn asks_to_close(headers: &HeaderMap) -> bool {
    headers.get_all(header::CONNECTION).iter().any(|value| contains(value, b"close"))
}

/// Drops every bearer token. A token in a subprotocol leaves its prefix, since an empty offer means version 1.
pub fn strip_credentials(headers: &mut HeaderMap) {
    headers.remove(header::AUTHORIZATION);
    if let header::Entry::Occupied(mut lines) = headers.entry(header::SEC_WEBSOCKET_PROTOCOL) {
        for line in lines.iter_mut().filter(|line| contains(&**line, BEARER_SUBPROTOCOL)) {
            let offers = line.as_bytes().split(|byte| *byte == b',');
            let offers =
                offers.map(|it| if contains(it, BEARER_SUBPROTOCOL) { BEARER_SUBPROTOCOL } else { it });
            *line = HeaderValue::try_from(Vec::from_iter(offers).join(&b','))
                .unwrap_or(HeaderValue::from_static(""));
        }
    }
}

pub fn may_be_slow(path: &str) -> bool {
    percent_decode_str(path)
        .decode_utf8_lossy()
        .split('/')
        .nth(1)
        .is_some_and(|route| SLOW_ROUTES.contains(&route))
}

/// Drops the headers that concern one connection only.
pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    for name in ["connection", "keep-alive", "proxy-connection", "te", "upgrade"] {
        headers.remove(name);
    }
    strip_framing(headers);
}

/// Drops what an upgrade must not carry. Its `Connection` and `Upgrade` stay.
pub fn strip_framing(headers: &mut HeaderMap) {
    // A length beside a chunked body is wrong by definition, and the next hop would believe it.
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
    headers.remove(HTTP2_SETTINGS);
}

/// Puts the host where `version` wants it: in the URI for HTTP/2, in a header for HTTP/1.1.
pub fn address(head: &mut request::Parts, version: Version) {
    let named = head.headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let authority = head.uri.authority().cloned().or(named).unwrap_or(Authority::from_static("kubelet"));
    let mut uri = http::uri::Parts::default();
    // The path of `https://node#` reads as "/" but is empty, and would be written so once the scheme is gone.
    let target = head.uri.path_and_query().filter(|target| target.as_str() != "/");
    uri.path_and_query = Some(target.cloned().unwrap_or(PathAndQuery::from_static("/")));
    if version == Version::HTTP_2 {
        head.headers.remove(header::HOST);
        (uri.scheme, uri.authority) = (Some(Scheme::HTTPS), Some(authority));
    } else if let Ok(host) = HeaderValue::from_str(authority.as_str()) {
        head.headers.entry(header::HOST).or_insert(host);
    }
    if let Ok(uri) = Uri::from_parts(uri) {
        head.uri = uri;
    }
    head.version = version;
}

fn contains(value: impl AsRef<[u8]>, word: &[u8]) -> bool {
    value.as_ref().windows(word.len()).any(|window| window.eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_token_is_left_for_the_runtime() {
        let request = http::Request::get("/")
            .header("authorization", "Bearer c2VjcmV0")
            .header(
                "sec-websocket-protocol",
                "base64url.bearer.authorization.k8s.io.c2VjcmV0, v4.channel.k8s.io",
            )
            .header(
                "sec-websocket-protocol",
                "channel.k8s.io, base64url.bearer.authorization.k8s.io.c2VjcmV0",
            );
        let mut headers = request.headers_ref().unwrap().clone();
        strip_credentials(&mut headers);
        let left = format!("{headers:?}");
        assert!(!left.contains("c2VjcmV0") && left.matches("channel.k8s.io").count() == 2, "{left}");
    }

    #[test]
    fn a_target_with_no_path_is_written_as_the_root() {
        for target in ["https://node", "https://node#", "node:10250"] {
            let (mut head, ()) = http::Request::get(target).body(()).unwrap().into_parts();
            address(&mut head, Version::HTTP_11);
            assert_eq!(head.uri.to_string(), "/", "{target}");
        }
    }
}
