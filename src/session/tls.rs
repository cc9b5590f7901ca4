//! A TLS connection as a [`Leg`]: large reads through one buffer a thread, and batched writes.

use std::cell::RefCell;
use std::io::{self, BufRead, Write};
use std::net::Shutdown;
use std::task::{Context, Poll, ready};

use super::engine::{End, Leg, READ_SIZE, Unsent};
use crate::model::TcpHealth;
use crate::net::Socket;

thread_local! {
    /// rustls would read the socket 4 KiB at a time.
    static CIPHERTEXT: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_SIZE]);
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fin {
    No,
    Queued,
    Sent,
}

pub struct TlsLeg {
    socket: Socket,
    tls: rustls::Connection,
    /// Stream bytes that were read together with the HTTP head. `None` once reading has begun.
    early: Option<Vec<u8>>,
    /// Watching for a hang-up has used up the signal that there is something to read.
    readable: bool,
    /// The kernel reports a socket's error once only.
    error: Option<End>,
    backlog: usize,
    unsent: Option<Unsent>,
    fin: Fin,
}

impl TlsLeg {
    pub fn new(socket: Socket, tls: impl Into<rustls::Connection>, early: Vec<u8>) -> Self {
        let mut tls = tls.into();
        tls.set_buffer_limit(None);
        Self {
            socket,
            tls,
            early: Some(early),
            readable: false,
            error: None,
            backlog: 0,
            unsent: None,
            fin: Fin::No,
        }
    }

    fn poll_ciphertext(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let result = if self.readable { self.socket.read_now(buffer) } else { None };
        self.readable = result.is_some();
        if let Some(result) = result {
            return Poll::Ready(result);
        }
        self.socket.poll_read_into(cx, buffer)
    }

    fn decrypt(&mut self, mut ciphertext: &[u8], into: &mut Vec<u8>) -> Result<(), End> {
        loop {
            let processed = self.tls.process_new_packets();
            // Records ahead of a bad one are still good.
            self.take_plaintext(into)?;
            processed.map_err(|_| End::Broken)?;
            if ciphertext.is_empty() {
                return Ok(());
            }
            self.tls.read_tls(&mut ciphertext).map_err(|_| End::Broken)?;
        }
    }

    fn take_plaintext(&mut self, into: &mut Vec<u8>) -> Result<(), End> {
        let mut reader = self.tls.reader();
        while let Ok(chunk) = reader.fill_buf() {
            let len = chunk.len();
            if len == 0 {
                return Err(End::Closed);
            }
            into.extend_from_slice(chunk);
            reader.consume(len);
        }
        Ok(())
    }

    /// rustls shrinks its record buffer only when asked to read, which an idle session never does.
    fn shrink(&mut self) {
        struct Nothing;
        impl io::Read for Nothing {
            fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
                Err(io::ErrorKind::WouldBlock.into())
            }
        }
        let _ = self.tls.read_tls(&mut Nothing);
    }

    fn failed(&mut self, error: &io::Error) -> End {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        let dead = matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable);
        *self.error.get_or_insert(if dead { End::Dead } else { End::Broken })
    }
}

impl Leg for TlsLeg {
    fn poll_read(&mut self, cx: &mut Context<'_>, limit: usize, into: &mut Vec<u8>) -> Poll<Result<(), End>> {
        if let Some(early) = self.early.take() {
            into.extend(early);
            return Poll::Ready(self.decrypt(&[], into));
        }
        CIPHERTEXT.with_borrow_mut(|buffer| {
            let buffer = &mut buffer[..limit.min(READ_SIZE)];
            Poll::Ready(match ready!(self.poll_ciphertext(cx, buffer)) {
                Ok(0) => Err(self.error.unwrap_or(End::Unclean)),
                Ok(len) => self.decrypt(&buffer[..len], into).inspect(|()| self.shrink()),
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

    fn queue(&mut self, bytes: &[u8]) {
        // With no buffer limit this cannot fail.
        let _ = self.tls.writer().write_all(bytes);
        self.backlog += bytes.len();
    }

    fn backlog(&self) -> usize {
        self.backlog
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        while self.tls.wants_write() {
            match ready!(self.socket.poll_write_with(cx, |socket| self.tls.write_tls(socket))) {
                Ok(written) => self.backlog = self.backlog.saturating_sub(written),
                Err(error) => return Poll::Ready(Err(self.failed(&error))),
            }
        }
        self.backlog = 0;
        if self.fin == Fin::Queued {
            self.fin = Fin::Sent;
            if let Err(error) = self.socket.raw().shutdown(Shutdown::Write) {
                return Poll::Ready(Err(self.failed(&error)));
            }
        }
        if (self.unsent, self.fin) == (Some(Unsent::OneWrite), Fin::No) {
            return self
                .socket
                .poll_drained(cx)
                .map(|result| result.map(drop).map_err(|error| self.failed(&error)));
        }
        Poll::Ready(Ok(()))
    }

    fn finish(&mut self, clean: bool) {
        if clean {
            self.tls.send_close_notify();
        }
        self.fin = Fin::Queued;
    }

    fn health(&self) -> Option<TcpHealth> {
        self.socket.health()
    }

    fn receive_buffer(&self) -> usize {
        self.socket.raw().recv_buffer_size().unwrap_or_default()
    }

    fn lock_receive_buffer(&mut self, locked: bool) {
        // If this fails the buffer can still grow, which loses nothing.
        let _ = self.socket.lock_receive_buffer(locked);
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
