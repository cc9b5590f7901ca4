//! The check of how a target is carried around hyper and h2.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{HeaderName, Request, Uri, request};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::proxy::raw_target::{TargetExtractor, TargetRestorer, target};

const LIMIT: usize = 1 << 20;
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

/// A client's bytes. Each target that the kubelet might accept reaches it exactly, and nothing else changes.
pub fn raw_target(data: &[u8]) {
    let [form, size, data @ ..] = data else { return };
    let piece = 1 + usize::from(*size) + data.len() / 64;
    match form % 4 {
        0 => any_split_reads_alike(data, false, piece),
        1 => any_split_reads_alike(&[PREFACE, data].concat(), true, piece),
        2 => http1(&targets(data), piece),
        _ => http2(&targets(data), piece),
    }
}

/// One for each line. A line's first byte can make it longer than a table of HPACK, or than hyper's limit.
fn targets(data: &[u8]) -> Vec<Vec<u8>> {
    let lines = data.split(|byte| *byte == b'\n').filter_map(<[u8]>::split_first).take(16);
    let target = |(filler, rest): (&u8, &[u8])| {
        let filler =
            vec![b'a'; if *filler == 255 { 65_520 } else { usize::from(filler.saturating_sub(128)) * 40 }];
        let allowed = rest.iter().filter(|byte| !byte.is_ascii_control() && **byte != b' ');
        b"/".iter().chain(&filler).chain(allowed).copied().collect()
    };
    lines.map(target).collect()
}

fn any_split_reads_alike(sent: &[u8], multiplexed: bool, piece: usize) {
    assert_eq!(read(sent, multiplexed, piece), read(sent, multiplexed, usize::MAX));
}

fn read(sent: &[u8], multiplexed: bool, piece: usize) -> Vec<u8> {
    let mut kept = Vec::new();
    let mut extractor = TargetExtractor::new(Peer::new(sent, piece), multiplexed, LIMIT);
    finish(async { Ok(extractor.read_to_end(&mut kept).await.is_ok()) });
    kept
}

/// Each request's body looks like an awkward request itself.
fn http1(targets: &[Vec<u8>], piece: usize) {
    const BODY: &str = "GET /# HTTP/1.1\r\n\r\n";
    let end = format!("Content-Length: {}\r\n\r\n{BODY}", BODY.len());
    let request = |target: &Vec<u8>| [b"POST ", &target[..], b" HTTP/1.1\r\n", end.as_bytes()].concat();
    let kept = read(&targets.iter().flat_map(request).collect::<Vec<_>>(), false, piece);
    let mut rest = &kept[..];
    for sent in targets {
        let len =
            rest.windows(end.len()).position(|window| window == end.as_bytes()).expect("a body changed");
        let mut lines = rest[..len].split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end);
        let seen = lines.next().and_then(|line| line.split(|byte| *byte == b' ').nth(1)).expect("no target");
        let mut head = Request::post(Uri::try_from(seen).expect("hyper would refuse it"));
        for (name, value) in
            lines.filter_map(|line| line.split_at_checked(line.iter().position(|byte| *byte == b':')?))
        {
            head = head.header(name, &value[2..]);
        }
        check_written(head.body(()).expect("a bad header").into_parts().0, sent, piece);
        rest = &rest[len + end.len()..];
    }
    assert!(rest.is_empty());
}

/// Each path enters the table and is then named by its index, as Go's client does it. h2 is the reader.
fn http2(targets: &[Vec<u8>], piece: usize) {
    const NEWEST: u8 = 0x80 + 62;
    let mut sent = PREFACE.to_vec();
    let mut expected = Vec::new();
    for target in targets {
        let mut blocks = vec![[&b"\x44"[..], &literal(target)].concat()];
        blocks.extend((target.len() + 37 <= 4096).then(|| vec![NEWEST]));
        for path in blocks {
            let block = [b"\x83\x87", &path[..], b"\x01\x01n"].concat();
            let stream = 2 * expected.len() as u32 + 1;
            let chunks: Vec<_> = block.chunks(16_000).collect();
            for (index, chunk) in chunks.iter().enumerate() {
                let end = if index + 1 == chunks.len() { 4 } else { 0 };
                sent.extend(&(chunk.len() as u32).to_be_bytes()[1..]);
                sent.extend(if index == 0 { [1, end | 1] } else { [9, end] });
                sent.extend(stream.to_be_bytes());
                sent.extend(*chunk);
            }
            expected.push(target);
        }
    }
    // A peer that is still there, or h2 would drop what it has read.
    let peer = Peer { open: true, ..Peer::new(&sent, piece) };
    finish(async {
        let mut server =
            h2::server::handshake(TargetExtractor::new(peer, true, LIMIT)).await.expect("no handshake");
        for sent in expected {
            let accepted: (_, h2::server::SendResponse<Bytes>) =
                server.accept().await.unwrap().expect("refused");
            check_written(accepted.0.into_parts().0, sent, piece);
        }
        Ok(())
    });
}

fn literal(bytes: &[u8]) -> Vec<u8> {
    let Some(rest) = bytes.len().checked_sub(127) else { return [&[bytes.len() as u8], bytes].concat() };
    [&[127, rest as u8 | 0x80, (rest >> 7) as u8 | 0x80, (rest >> 14) as u8], bytes].concat()
}

/// Writes the first line as hyper would, and compares what the kubelet gets.
fn check_written(mut head: request::Parts, sent: &[u8], piece: usize) {
    target::receive(&mut head);
    assert_eq!(head.headers.keys().collect::<Vec<&HeaderName>>(), Vec::<&HeaderName>::new());
    let line = format!("POST {} HTTP/1.1\r\n", head.uri.path_and_query().expect("no path"));
    let mut upstream = TargetRestorer::new(Peer::new(&[], piece), &head);
    for part in line.as_bytes().chunks(piece) {
        finish(upstream.write_all(part));
    }
    assert!(upstream.inner.written == [b"POST ", sent, b" HTTP/1.1\r\n"].concat(), "the target changed");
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
    /// It stays silent after its last byte, and does not close.
    open: bool,
}

impl<'a> Peer<'a> {
    fn new(unread: &'a [u8], piece: usize) -> Self {
        Self { unread, written: Vec::new(), piece, ready: false, open: false }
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
        if this.open && this.unread.is_empty() {
            return Poll::Pending;
        }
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
