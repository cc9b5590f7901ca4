//! All that the engine asks of a connection, so that tests and fuzzers can stand in for one.

use std::task::{Context, Poll};

use crate::model::TcpHealth;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// TLS close_notify, or on plain TCP a FIN.
    Closed,
    /// A FIN with no close_notify ahead of it.
    Unclean,
    /// A reset, or a TLS error.
    Broken,
    /// The peer's host stopped answering.
    Dead,
}

/// How much the kernel may hold that the peer has no room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsent {
    UpTo(usize),
    /// A flush is not over until the kernel has sent it all.
    OneWrite,
}

pub trait Leg {
    /// Appends about `limit` bytes at most. Bytes can come together with the end, and a read that
    /// stops inside a TLS record is ready with none.
    fn poll_read(&mut self, cx: &mut Context<'_>, limit: usize, into: &mut Vec<u8>) -> Poll<Result<(), End>>;

    /// Watches for the end without reading what is queued ahead of it.
    fn poll_hangup(&mut self, cx: &mut Context<'_>) -> Poll<End>;

    /// Never refuses: the engine bounds the backlog by not reading.
    fn queue(&mut self, bytes: &[u8]);

    /// Queued bytes that the kernel has not taken.
    fn backlog(&self) -> usize;

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>>;

    /// Sends a FIN once flushed, behind a close_notify if `clean`.
    fn finish(&mut self, clean: bool);

    fn health(&self) -> Option<TcpHealth>;

    /// The size of the kernel's receive buffer.
    fn receive_buffer(&self) -> usize;

    /// Keeps the kernel from growing that buffer, or lets it again.
    fn lock_receive_buffer(&mut self, locked: bool);

    /// Makes room for a fast stream, in a buffer that the kernel does not grow by itself.
    fn widen_receive_buffer(&mut self) {}

    fn limit_unsent(&mut self, limit: Unsent);

    /// With `reset`, what the kernel still holds is dropped rather than left to an orphaned socket.
    fn close(self, reset: bool);
}
