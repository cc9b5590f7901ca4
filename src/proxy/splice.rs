//! Carries a query that hyper would refuse or change around it.
//!
//! An exec's command line is in its URL. The kubelet takes 1 MiB, and CI jobs do pass whole scripts
//! that way, but hyper stops at 64 KiB. It also refuses some raw punctuation, and silently drops all
//! that follows a `#`. So such a query is cut out of the client's first line before hyper reads it,
//! and put back into the line that hyper writes to the kubelet.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::Method;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

/// Just under hyper's limit.
const LONG_LINE: usize = 65_000;
const READ_SIZE: usize = 2048;

pub struct Spliced<T> {
    inner: T,
    /// Read already, and still to be handed on.
    unread: Bytes,
    /// Goes out in place of the first `replaced` bytes that are written.
    replacement: Bytes,
    replaced: usize,
}

impl<T: AsyncRead + AsyncWrite + Unpin> Spliced<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, unread: Bytes::new(), replacement: Bytes::new(), replaced: 0 }
    }

    /// Reads a client's first line, up to `limit` bytes, and takes out its query if hyper cannot carry it.
    pub async fn without_awkward_query(mut inner: T, limit: usize) -> io::Result<(Self, Option<String>)> {
        let mut bytes = Vec::new();
        let mut line_end = None;
        while line_end.is_none() && bytes.len() <= limit {
            let start = bytes.len();
            bytes.reserve(READ_SIZE);
            if inner.read_buf(&mut bytes).await? == 0 {
                break;
            }
            line_end = bytes[start..].iter().position(|byte| *byte == b'\n').map(|at| start + at);
        }
        let awkward =
            |end: &usize| *end <= limit && (*end >= LONG_LINE || has_raw_punctuation(&bytes[..*end]));
        let query = line_end.filter(awkward).and_then(|end| cut_query(&mut bytes, end));
        Ok((Self { unread: bytes.into(), ..Self::new(inner) }, query))
    }

    /// Adds `query` to the one request, for `method` and `path`, that will be written.
    pub fn with_query(inner: T, method: &Method, path: &str, query: &str) -> Self {
        let start = format!("{method} {path}");
        Self { replaced: start.len(), replacement: format!("{start}?{query}").into(), ..Self::new(inner) }
    }

    /// The stream, and the bytes that were read from it but not used: `buffered` and then ours.
    pub fn into_parts(self, buffered: &[u8]) -> (T, Vec<u8>) {
        (self.inner, [buffered, &self.unread].concat())
    }
}

pub fn has_raw_punctuation(text: &[u8]) -> bool {
    text.iter().any(|byte| b"#\"<>".contains(byte))
}

/// Leaves alone anything but a query of visible ASCII, for hyper to refuse.
fn cut_query(bytes: &mut Vec<u8>, line_end: usize) -> Option<String> {
    let start = bytes[..line_end].iter().position(|byte| *byte == b'?')?;
    let len = bytes[start..line_end].iter().position(|byte| !byte.is_ascii_graphic())?;
    let in_target =
        bytes[..start].iter().filter(|byte| **byte == b' ').count() == 1 && bytes[start + len] == b' ';
    in_target.then(|| bytes.drain(start..start + len).skip(1).map(char::from).collect())
}

impl<T: AsyncRead + Unpin> AsyncRead for Spliced<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.inner).poll_read(cx, buffer);
        }
        let mut unread = std::mem::take(&mut self.unread);
        buffer.put_slice(&unread.split_to(unread.len().min(buffer.remaining())));
        // An empty `Bytes` would still keep the allocation.
        if !unread.is_empty() {
            self.unread = unread;
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Spliced<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        while !this.replacement.is_empty() {
            match ready!(Pin::new(&mut this.inner).poll_write(cx, &this.replacement))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => this.replacement.advance(written),
            }
        }
        if this.replaced == 0 {
            return Pin::new(&mut this.inner).poll_write_vectored(cx, parts);
        }
        let skipped = this.replaced.min(parts.iter().map(|part| part.len()).sum());
        this.replaced -= skipped;
        Poll::Ready(Ok(skipped))
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}
