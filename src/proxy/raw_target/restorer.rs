//! Puts a carried target back into the request that hyper writes.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::request;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::target::{self, PLACEHOLDER};

/// A connection to the kubelet.
pub struct TargetRestorer<T> {
    pub inner: T,
    /// Goes out in place of the first `replaced` bytes that are written.
    replacement: Bytes,
    replaced: usize,
}

impl<T> TargetRestorer<T> {
    /// `head` must be the first request that is written, and in HTTP/1.1 if its target is carried.
    pub fn new(inner: T, head: &request::Parts) -> Self {
        let method = head.method.as_str();
        let (replacement, replaced) = match target::carried(head) {
            Some(target) => {
                ([method.as_bytes(), b" ", target].concat(), method.len() + 1 + PLACEHOLDER.len())
            }
            None => (Vec::new(), 0),
        };
        Self { inner, replacement: replacement.into(), replaced }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for TargetRestorer<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_read(cx, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for TargetRestorer<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        if this.replaced == 0 {
            return Pin::new(&mut this.inner).poll_write_vectored(cx, parts);
        }
        while !this.replacement.is_empty() {
            match ready!(Pin::new(&mut this.inner).poll_write(cx, &this.replacement))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => this.replacement.advance(written),
            }
        }
        // An empty `Bytes` would still keep the allocation.
        this.replacement = Bytes::new();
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
