//! Carries a request's target around hyper and h2, where they would refuse or change it.
//!
//! An exec's command line is in its URL. The kubelet takes 1 MiB, and CI jobs do pass whole scripts
//! that way, but hyper stops at 64 KiB. It also refuses some raw punctuation, and silently drops all
//! that follows a `#`. So [`TargetExtractor`] moves such a target into a header before hyper reads it, and
//! [`TargetRestorer`] puts it back into the first line that the kubelet gets.

mod effort;
mod hpack;
mod http1;
mod http2;
mod huffman;
mod restorer;
pub mod target;

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use http1::Http1Filter;
use http2::Http2Filter;
pub use restorer::TargetRestorer;

const READ_SIZE: usize = 2048;

/// A client's connection, as hyper reads it.
pub struct TargetExtractor<T> {
    inner: T,
    filter: HeadFilter,
    /// Bytes that the filter has not passed yet: at most about twice the limit of a head.
    held: BytesMut,
    /// Bytes that the filter has passed, and that hyper has yet to read.
    ready: Bytes,
    /// How many further bytes pass unfiltered, such as a body.
    passing: u64,
}

enum HeadFilter {
    Http1(Http1Filter),
    Http2(Http2Filter),
}

/// What becomes of the bytes that are held.
enum FilterStep {
    NeedMore,
    /// The filter has used up its turn, and has asked to be polled again.
    Busy,
    /// Pass on the first `used` bytes, or `instead` in their place, and after that `then` bytes unfiltered.
    Take {
        used: usize,
        instead: Option<Vec<u8>>,
        then: u64,
    },
    Refuse(&'static str),
}

impl FilterStep {
    fn pass(count: u64) -> Self {
        Self::Take { used: 0, instead: None, then: count }
    }
}

impl<T> TargetExtractor<T> {
    /// `limit` is the largest request head, in bytes.
    pub fn new(inner: T, multiplexed: bool, limit: usize) -> Self {
        let (filter, passing) = match multiplexed {
            true => (HeadFilter::Http2(Http2Filter::new(limit)), http2::PREFACE_LEN),
            false => (HeadFilter::Http1(Http1Filter::new(limit)), 0),
        };
        Self { inner, filter, held: BytesMut::new(), ready: Bytes::new(), passing }
    }

    /// The stream, and the bytes that were read from it but not used: `buffered` and then ours.
    pub fn into_parts(self, buffered: &[u8]) -> (T, Vec<u8>) {
        (self.inner, [buffered, &self.ready, &self.held].concat())
    }

    fn release(&mut self, count: usize) -> Bytes {
        match count == self.held.len() {
            // An empty remainder would keep the allocation.
            true => std::mem::take(&mut self.held).freeze(),
            false => self.held.split_to(count).freeze(),
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for TargetExtractor<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.ready.is_empty() {
            if this.passing > 0 && !this.held.is_empty() {
                let count = this.passing.min(this.held.len() as u64);
                this.passing -= count;
                this.ready = this.release(count as usize);
                continue;
            }
            let step = match &mut this.filter {
                _ if this.held.is_empty() => FilterStep::NeedMore,
                HeadFilter::Http1(filter) => filter.step(&this.held),
                HeadFilter::Http2(filter) => filter.step(cx, &this.held),
            };
            match step {
                FilterStep::NeedMore => {
                    this.held.reserve(READ_SIZE);
                    if ready!(pin!(this.inner.read_buf(&mut this.held)).poll(cx))? == 0 {
                        // What is held is half a head, which nobody could use.
                        return Poll::Ready(Ok(()));
                    }
                }
                FilterStep::Busy => return Poll::Pending,
                FilterStep::Take { used, instead, then } => {
                    let taken = this.release(used);
                    (this.ready, this.passing) = (instead.map_or(taken, Bytes::from), then);
                }
                FilterStep::Refuse(why) => {
                    return Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidData, why)));
                }
            }
        }
        let count = this.ready.len().min(buffer.remaining());
        buffer.put_slice(&this.ready[..count]);
        this.ready.advance(count);
        if this.ready.is_empty() {
            this.ready = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for TargetExtractor<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(cx, parts)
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
