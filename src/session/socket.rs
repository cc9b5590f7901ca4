//! A TCP connection as a [`Leg`]: TLS to the client or the kubelet, or plain to the runtime.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::net::Shutdown;
use std::task::{Context, Poll, ready};

use super::batch::Batching;
use super::engine::{End, Leg, READ_SIZE, Unsent};
use super::tls;
use crate::model::TcpHealth;
use crate::net::Socket;

/// With no distance to cover, this is room for one batch to gather while another is read. The kernel would grow the
/// buffer to megabytes, which a paused download then fills. Linux's default `rmem_max` allows 416 KiB.
const NEARBY_RECEIVE_BUFFER: usize = 384 << 10;

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_SIZE]);
}

enum Transport {
    Tls(Box<rustls::Connection>),
    /// Holds what the kernel has not taken.
    Plain(VecDeque<u8>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fin {
    No,
    Queued,
    Sent,
}

pub struct SocketLeg {
    socket: Socket,
    transport: Transport,
    /// Stream bytes that were read together with the HTTP head. `None` once reading has begun.
    early: Option<Vec<u8>>,
    /// Watching for a hang-up has used up the signal that there is something to read.
    readable: bool,
    /// The kernel reports a socket's error once only.
    error: Option<End>,
    backlog: usize,
    unsent: Option<Unsent>,
    fin: Fin,
    batching: Batching,
    /// The peer is the runtime or the kubelet on this host, and we size the receive buffer ourselves.
    nearby: bool,
}

impl SocketLeg {
    pub fn tls(socket: Socket, tls: impl Into<rustls::Connection>, early: Vec<u8>) -> Self {
        let mut tls = Box::new(tls.into());
        tls.set_buffer_limit(None);
        Self::new(socket, Transport::Tls(tls), early)
    }

    pub fn plain(socket: Socket, early: Vec<u8>) -> Self {
        Self::new(socket, Transport::Plain(VecDeque::new()), early)
    }

    fn new(socket: Socket, transport: Transport, early: Vec<u8>) -> Self {
        // A client keeps the buffer that a kubelet would give it, wherever it is.
        let to_client =
            matches!(&transport, Transport::Tls(tls) if matches!(**tls, rustls::Connection::Server(_)));
        let nearby = !to_client && socket.is_within_host() && socket.lock_receive_buffer(true).is_ok();
        Self {
            nearby,
            socket,
            transport,
            early: Some(early),
            readable: false,
            error: None,
            backlog: 0,
            unsent: None,
            fin: Fin::No,
            batching: Batching::default(),
        }
    }

    fn poll_socket(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let result = if self.readable { self.socket.read_now(buffer) } else { None };
        self.readable = result.is_some();
        let result = result.map_or_else(|| self.socket.poll_read_into(cx, buffer), Poll::Ready);
        match result {
            Poll::Ready(Ok(len)) => self.batching.read(&self.socket, len),
            Poll::Ready(Err(_)) => {}
            Poll::Pending => self.batching.wait(&self.socket, cx),
        }
        result
    }

    fn receive(&mut self, bytes: &[u8], into: &mut Vec<u8>) -> Result<(), End> {
        match &mut self.transport {
            Transport::Tls(connection) => return tls::decrypt(connection, bytes, into),
            Transport::Plain(_) => into.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.transport {
            Transport::Tls(tls) => {
                while tls.wants_write() {
                    let written = ready!(self.socket.poll_write_with(cx, |socket| tls.write_tls(socket)))?;
                    self.backlog = self.backlog.saturating_sub(written);
                }
            }
            Transport::Plain(queue) => {
                while !queue.is_empty() {
                    let parts = <[_; 2]>::from(queue.as_slices()).map(IoSlice::new);
                    let written =
                        ready!(self.socket.poll_write_with(cx, |socket| socket.write_vectored(&parts)))?;
                    queue.drain(..written);
                    self.backlog = queue.len();
                }
                *queue = VecDeque::new();
            }
        }
        self.backlog = 0;
        Poll::Ready(Ok(()))
    }

    fn poll_fin(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let how = match self.transport {
            Transport::Tls(_) => Shutdown::Write,
            // The kubelet answers a FIN by closing its connection to the runtime, which would otherwise go on
            // writing. We do the same, but only once the RST that output then draws can discard no input.
            Transport::Plain(_) => {
                self.limit_unsent(Unsent::OneWrite);
                ready!(self.socket.poll_drained(cx))?;
                Shutdown::Both
            }
        };
        self.fin = Fin::Sent;
        Poll::Ready(self.socket.raw().shutdown(how))
    }

    fn poll_flush_io(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_write(cx))?;
        match (self.fin, self.unsent) {
            (Fin::Queued, _) => self.poll_fin(cx),
            (Fin::No, Some(Unsent::OneWrite)) => self.socket.poll_drained(cx).map_ok(drop),
            (Fin::No | Fin::Sent, _) => Poll::Ready(Ok(())),
        }
    }

    fn failed(&mut self, error: &io::Error) -> End {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        let dead = matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable);
        *self.error.get_or_insert(if dead { End::Dead } else { End::Broken })
    }
}

impl Leg for SocketLeg {
    fn poll_read(&mut self, cx: &mut Context<'_>, limit: usize, into: &mut Vec<u8>) -> Poll<Result<(), End>> {
        if let Some(early) = self.early.take() {
            into.extend(early);
            return Poll::Ready(self.receive(&[], into));
        }
        let fin = match self.transport {
            Transport::Tls(_) => End::Unclean,
            Transport::Plain(_) => End::Closed,
        };
        READ_BUFFER.with_borrow_mut(|buffer| {
            let buffer = &mut buffer[..limit.min(READ_SIZE)];
            Poll::Ready(match ready!(self.poll_socket(cx, buffer)) {
                Ok(0) => Err(self.error.unwrap_or(fin)),
                Ok(len) => self.receive(&buffer[..len], into),
                Err(error) => Err(self.failed(&error)),
            })
        })
    }

    fn poll_hangup(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        Poll::Ready(match ready!(self.socket.poll_hangup(cx, &mut self.readable)) {
            // Whether a close_notify is ahead of the FIN is not known yet, and makes no difference.
            Ok(()) => self.error.unwrap_or(End::Closed),
            Err(error) => self.failed(&error),
        })
    }

    fn queue(&mut self, mut bytes: &[u8]) {
        self.batching.wrote();
        match &mut self.transport {
            // With no buffer limit this cannot fail.
            Transport::Tls(tls) => drop(tls.writer().write_all(bytes)),
            Transport::Plain(queue) => {
                // Writing at once saves a copy. After an error the flush fails too, and reports it.
                if queue.is_empty() {
                    bytes = &bytes[(&*self.socket.raw()).write(bytes).unwrap_or(0)..];
                }
                queue.extend(bytes);
            }
        }
        self.backlog += bytes.len();
    }

    fn backlog(&self) -> usize {
        self.backlog
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        self.poll_flush_io(cx).map_err(|error| self.failed(&error))
    }

    fn finish(&mut self, clean: bool) {
        if let (Transport::Tls(tls), true) = (&mut self.transport, clean) {
            tls.send_close_notify();
        }
        self.fin = Fin::Queued;
    }

    fn health(&self) -> Option<TcpHealth> {
        let mut health = self.socket.health()?;
        // TCP opens its window only in large steps, so the runtime's own socket shows a slow reader far sooner.
        if let (Transport::Plain(_), 1..) = (&self.transport, health.unsent) {
            health.acknowledged =
                health.acknowledged.saturating_sub(self.socket.unread_by_peer().unwrap_or(0));
        }
        Some(health)
    }

    fn receive_buffer(&self) -> usize {
        self.socket.raw().recv_buffer_size().unwrap_or_default()
    }

    fn lock_receive_buffer(&mut self, locked: bool) {
        if !self.nearby {
            // If this fails the buffer can still grow, which loses nothing.
            let _ = self.socket.lock_receive_buffer(locked);
        }
    }

    fn widen_receive_buffer(&mut self) {
        if self.nearby && self.receive_buffer() < NEARBY_RECEIVE_BUFFER {
            // If this fails the buffer stays small, which costs only CPU.
            let _ = self.socket.fix_receive_buffer(NEARBY_RECEIVE_BUFFER);
        }
    }

    fn limit_unsent(&mut self, limit: Unsent) {
        if self.unsent.replace(limit) != Some(limit) {
            let _ = self.socket.raw().set_tcp_notsent_lowat(match limit {
                Unsent::UpTo(bytes) => bytes as u32,
                Unsent::OneWrite => 1,
            });
        }
    }

    fn close(self, reset: bool) {
        if reset {
            self.socket.reset_on_close();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    #[tokio::test]
    async fn a_fast_stream_from_this_host_does_not_grow_its_buffer() {
        const LEN: usize = 32 << 20;
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = Socket::connect(listener.local_addr().unwrap(), None, None).await.unwrap();
        let (mut leg, mut peer) = (SocketLeg::plain(socket, Vec::new()), listener.accept().unwrap().0);
        std::thread::spawn(move || peer.write_all(&vec![0; LEN]));
        leg.widen_receive_buffer();
        leg.lock_receive_buffer(false);
        let mut received = Vec::new();
        while poll_fn(|cx| leg.poll_read(cx, READ_SIZE, &mut received)).await.is_ok() {}
        assert_eq!((received.len(), leg.receive_buffer()), (LEN, NEARBY_RECEIVE_BUFFER));
    }
}
