//! One end of an upgraded connection, for the clients and the simulated runtime alike.

mod codec;
pub mod http;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use anyhow::Result;
use bytes::BytesMut;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::model::labels;
pub use codec::{ChannelCodec, LinkEvent, StreamTypes};

/// What Go's `io.Copy` moves at a time, and so the size of a real client's frames.
pub const CHUNK: usize = 32 << 10;
pub static ZEROS: [u8; CHUNK] = [0; CHUNK];

labels! {
    #[derive(clap::ValueEnum)]
    Protocol {
        Spdy = "spdy",
        #[value(name = "websocket")]
        WebSocket = "websocket",
    }
}

pub struct ChannelLink {
    io: TokioIo<Upgraded>,
    /// Queues frames; [`ChannelLink::next_event`] writes them.
    pub codec: ChannelCodec,
    incoming: BytesMut,
    written: usize,
    pub write_failed: bool,
}

impl ChannelLink {
    pub fn new(io: Upgraded, codec: ChannelCodec) -> Self {
        Self { io: TokioIo::new(io), codec, incoming: BytesMut::new(), written: 0, write_failed: false }
    }

    pub fn backlog(&self) -> usize {
        self.codec.outgoing.len()
    }

    /// Writes and, if asked to, reads until something happens. It is safe to cancel.
    pub async fn next_event(&mut self, read: bool) -> Result<LinkEvent> {
        poll_fn(|cx| {
            let written = self.backlog() > 0 && self.poll_write(cx).is_ready();
            match if read { self.poll_read(cx) } else { Poll::Pending } {
                Poll::Pending if written => Poll::Ready(Ok(LinkEvent::Other)),
                other => other,
            }
        })
        .await
    }

    /// Sends TLS's close_notify and a FIN, and leaves the other direction open.
    pub async fn half_close(&mut self) -> Result<()> {
        Ok(self.io.shutdown().await?)
    }

    /// A failed write only sets `write_failed`, since there may still be output to read.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while !self.write_failed && self.written < self.backlog() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.codec.outgoing[self.written..])) {
                Ok(0) | Err(_) => self.write_failed = true,
                Ok(len) => self.written += len,
            }
        }
        self.write_failed = self.write_failed || ready!(Pin::new(&mut self.io).poll_flush(cx)).is_err();
        self.codec.outgoing.clear();
        self.written = 0;
        Poll::Ready(())
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<LinkEvent>> {
        loop {
            if let Some(event) = self.codec.decode(&mut self.incoming)? {
                return Poll::Ready(Ok(event));
            }
            self.incoming.reserve(CHUNK);
            if let Ok(0) | Err(_) = ready!(pin!(self.io.read_buf(&mut self.incoming)).poll(cx)) {
                return Poll::Ready(Ok(LinkEvent::Closed));
            }
        }
    }
}
