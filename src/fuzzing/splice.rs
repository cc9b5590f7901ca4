//! The check of how a query is carried around hyper.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use http::Method;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::proxy::splice::Spliced;

/// The length of a first line from which its query is cut whatever it holds.
const LONG_LINE: usize = 65_000;

/// A client's first bytes. A query is cut exactly when it must be, and the kubelet gets every byte back.
pub fn splice(data: &[u8]) {
    let [form, size, limit, data @ ..] = data else { return };
    let sent = match form % 16 {
        0..4 => data.to_vec(),
        4..15 => [b"POST /exec/ns/pod/main?", data, b" HTTP/1.1\r\nHost: a?#\r\n\r\n"].concat(),
        _ => [b"GET /?", &[b'a'; LONG_LINE - 32][..], data, b" HTTP/1.1\r\n\r\n"].concat(),
    };
    let piece = 1 + usize::from(*size) + sent.len() / 64;
    let limit = if *limit < 128 { 1 << 20 } else { usize::from(*limit - 128) };

    let (kept, query) = receive(&sent, piece, limit);
    let Some((method, path, expected)) = awkward_target(&sent, limit) else {
        return assert_eq!((kept, query), (sent, None));
    };
    assert_eq!(query.as_deref().map(str::as_bytes), Some(expected));
    let start = method.len() + 1 + path.len();
    assert_eq!(kept, [&sent[..start], &sent[start + 1 + expected.len()..]].concat());

    if let (Ok(method), Ok(path), Some(query)) = (Method::from_bytes(method), str::from_utf8(path), query) {
        let mut upstream = Spliced::with_query(Peer::new(&[], piece), &method, path, &query);
        for part in kept.chunks(1 + usize::from(form / 16) + kept.len() / 64) {
            finish(upstream.write_all(part));
        }
        assert_eq!(upstream.into_parts(&[]).0.written, sent);
    }
}

/// What hyper would read, and the query that was taken out of it.
fn receive(sent: &[u8], piece: usize, limit: usize) -> (Vec<u8>, Option<String>) {
    let greet = || finish(Spliced::without_awkward_query(Peer::new(sent, piece), limit));
    let (mut spliced, query) = greet();
    let mut kept = Vec::new();
    finish(spliced.read_to_end(&mut kept));

    // A session takes the stream apart instead, and must find the same bytes.
    let (peer, early) = greet().0.into_parts(&[]);
    assert_eq!([&early, peer.unread].concat(), kept);
    assert!(sent.len() - peer.unread.len() <= limit + piece, "read on past the limit");
    (kept, query)
}

/// The method, path and query of a first line that hyper cannot carry, found by splitting it into words.
fn awkward_target(sent: &[u8], limit: usize) -> Option<(&[u8], &[u8], &[u8])> {
    let (line, _) = split(sent, b'\n')?;
    let (method, rest) = split(line, b' ')?;
    let (path, query) = split(split(rest, b' ')?.0, b'?')?;
    let awkward = line.len() >= LONG_LINE || line.iter().any(|byte| b"#\"<>".contains(byte));
    // A space or a line break in the query would let a client add to the request that the kubelet reads.
    let safe = query.iter().all(u8::is_ascii_graphic) && !method.contains(&b'?');
    (awkward && safe && line.len() <= limit).then_some((method, path, query))
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|byte| *byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

fn finish<T>(future: impl Future<Output = io::Result<T>>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return result.expect("the peer never fails");
        }
    }
}

/// Moves at most `piece` bytes at a time, and is not ready every other time.
struct Peer<'a> {
    unread: &'a [u8],
    written: Vec<u8>,
    piece: usize,
    ready: bool,
}

impl<'a> Peer<'a> {
    fn new(unread: &'a [u8], piece: usize) -> Self {
        Self { unread, written: Vec::new(), piece, ready: false }
    }

    fn room(&mut self, wanted: usize) -> Poll<usize> {
        self.ready = !self.ready;
        if self.ready { Poll::Ready(wanted.min(self.piece)) } else { Poll::Pending }
    }
}

impl AsyncRead for Peer<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.room(buffer.remaining().min(this.unread.len())).map(|len| {
            buffer.put_slice(&this.unread[..len]);
            this.unread = &this.unread[len..];
            Ok(())
        })
    }
}

impl AsyncWrite for Peer<'_> {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.room(bytes.len()).map(|len| {
            self.written.extend(&bytes[..len]);
            Ok(len)
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
