//! A request's target as the client wrote it.

use std::borrow::Cow;
use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderName, Uri, request};
use percent_encoding::{CONTROLS, percent_encode};

/// What hyper reads in place of a target that is carried.
pub const PLACEHOLDER: &str = "/";

/// The header that carries a target past hyper. Its name must be a secret: an apiserver passes its users'
/// headers on, and one who could set this would choose what the apiserver asks for.
pub(super) static CARRIER: LazyLock<HeaderName> = LazyLock::new(|| {
    let mut secret = [0; 16];
    aws_lc_rs::rand::fill(&mut secret).expect("TLS has drawn random numbers already");
    HeaderName::try_from(format!("x-{:032x}", u128::from_ne_bytes(secret))).expect("a valid name")
});

/// A request extension that holds the real target, which has no space or control character.
#[derive(Clone)]
struct Carried(Bytes);

/// Whether the kubelet might accept `target`, while hyper would refuse or change it.
pub(super) fn needs_carrying(target: &[u8]) -> bool {
    !target.is_empty()
        && !target.iter().any(u8::is_ascii_control)
        && (target.contains(&b'#') || Uri::try_from(target).is_err())
}

/// Moves a carried target out of the headers. Call this before anything else reads the request.
pub fn receive(head: &mut request::Parts) {
    if let Some(target) = head.headers.remove(&*CARRIER) {
        head.uri = Uri::from_static(PLACEHOLDER);
        head.extensions.insert(Carried(Bytes::copy_from_slice(target.as_bytes())));
    }
}

pub fn carried(head: &request::Parts) -> Option<&[u8]> {
    head.extensions.get().map(|Carried(target)| &target[..])
}

/// The path and the query that the kubelet will find. Both are still percent-encoded.
pub fn path_and_query(head: &request::Parts) -> (Cow<'_, str>, Cow<'_, str>) {
    let Some(target) = carried(head) else {
        return (head.uri.path().into(), head.uri.query().unwrap_or_default().into());
    };
    let (before, query) = target.split_at(find(target, b'?'));
    let path = match before.starts_with(b"/") {
        true => before,
        false => match &before[find(before, b':')..] {
            [b':', b'/', b'/', rest @ ..] => &rest[find(rest, b'/')..],
            [_, rest @ ..] | rest => rest,
        },
    };
    let text = |bytes| percent_encode(bytes, CONTROLS).into();
    (text(path), text(query.get(1..).unwrap_or_default()))
}

/// Where `byte` first is, or the end.
fn find(bytes: &[u8], byte: u8) -> usize {
    bytes.iter().position(|found| *found == byte).unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_path_where_go_does() {
        for (target, path, query) in [
            (&b"/run/a#b?cmd=<\xff?"[..], "/run/a#b", "cmd=<%FF?"),
            (b"//node/run/<", "//node/run/<", ""),
            (b"https://node:1/run/a?#", "/run/a", "#"),
            (b"x:/run/a", "/run/a", ""),
            (b"<", "", ""),
        ] {
            let (mut head, ()) =
                http::Request::builder().header(&*CARRIER, target).body(()).unwrap().into_parts();
            receive(&mut head);
            assert_eq!(path_and_query(&head), (path.into(), query.into()));
            assert!(head.headers.is_empty());
        }
    }
}
