//! TCP sockets that can be watched while another part of the task reads and writes them.

pub mod diag;
mod options;

use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::model::TcpHealth;

/// Well below Linux's default, so that a session stalled both ways fits its allowance.
const FIRST_RECEIVE_BUFFER: usize = 48 << 10;
/// The kubelet probes this often, which also keeps a quiet connection in the tables of NATs and load balancers.
const KEEPALIVE_SECONDS: u64 = 15;
const MIN_KEEPALIVE_PROBES: u64 = 3;
/// Linux refuses more probes, and longer times between them.
const MAX_KEEPALIVE_PROBES: u64 = 127;
const MAX_KEEPALIVE_SECONDS: u64 = 32_767;

pub struct Listener {
    listener: TcpListener,
    dead_peer: Option<Duration>,
}

impl Listener {
    pub fn new(listener: std::net::TcpListener, dead_peer: Option<Duration>) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        start_small(&SockRef::from(&listener))?;
        Ok(Self { listener: TcpListener::from_std(listener)?, dead_peer })
    }

    pub async fn accept(&self) -> io::Result<(Socket, SocketAddr)> {
        let (stream, peer) = self.listener.accept().await?;
        self.adopt(stream, peer)
    }

    /// Fails with `WouldBlock` when no connection is waiting.
    pub fn accept_queued(&self) -> io::Result<(Socket, SocketAddr)> {
        let (socket, peer) =
            SockRef::from(&self.listener).accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
        self.adopt(TcpStream::from_std(socket.into())?, peer.as_socket().ok_or(io::ErrorKind::InvalidData)?)
    }

    /// Options on the listener would miss the connections that were queued before they were set.
    fn adopt(&self, stream: TcpStream, peer: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
        tune(&SockRef::from(&stream), self.dead_peer)?;
        // An IPv4 peer of a dual-stack listener appears as IPv4.
        Ok((Socket::new(stream), SocketAddr::new(peer.ip().to_canonical(), peer.port())))
    }
}

/// Clones are the same connection, which closes with the last of them.
#[derive(Clone)]
pub struct Socket(Arc<Shared>);

struct Shared {
    stream: TcpStream,
    received: AtomicU64,
}

impl Socket {
    fn new(stream: TcpStream) -> Self {
        Self(Arc::new(Shared { stream, received: AtomicU64::new(0) }))
    }

    /// `mark` is the firewall mark for its packets.
    pub async fn connect(
        address: SocketAddr,
        dead_peer: Option<Duration>,
        mark: Option<u32>,
    ) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        tune(&SockRef::from(&socket), dead_peer)?;
        start_small(&SockRef::from(&socket))?;
        if let Some(mark) = mark {
            SockRef::from(&socket).set_mark(mark)?;
        }
        socket.connect(address).await.map(Self::new)
    }

    pub fn raw(&self) -> SockRef<'_> {
        SockRef::from(&self.0.stream)
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.0.stream.local_addr().ok()
    }

    /// Bytes read so far through [`AsyncRead`].
    pub fn received(&self) -> u64 {
        self.0.received.load(Ordering::Relaxed)
    }

    pub fn health(&self) -> Option<TcpHealth> {
        options::health(&self.raw())
    }

    /// Bytes that have reached a peer on this host, and that its process has not read.
    pub fn unread_by_peer(&self) -> io::Result<u64> {
        diag::unread(self.0.stream.peer_addr()?, self.0.stream.local_addr()?)
    }

    pub fn lock_receive_buffer(&self, locked: bool) -> io::Result<()> {
        options::lock_receive_buffer(&self.raw(), locked)
    }

    /// Sets a size that the kernel leaves alone. It must not be smaller than the present one.
    pub fn fix_receive_buffer(&self, bytes: usize) -> io::Result<()> {
        // The kernel doubles what it is given.
        self.raw().set_recv_buffer_size(bytes / 2)?;
        options::clamp_window(&self.raw(), bytes)
    }

    pub fn is_within_host(&self) -> bool {
        let addresses = self.0.stream.peer_addr().ok().zip(self.local_address());
        addresses.is_some_and(|(peer, local)| peer.ip().is_loopback() || peer.ip() == local.ip())
    }

    pub fn wake_at(&self, bytes: usize) -> io::Result<()> {
        options::wake_at(&self.raw(), bytes)
    }

    /// Waits until the kernel would take a write that needs a new packet.
    pub fn poll_drained(&self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, |socket| {
            let mut asked = [PollFd::new(*socket, PollFlags::OUT)];
            match rustix::event::poll(&mut asked, Some(&Timespec::default()))? {
                0 => Err(io::ErrorKind::WouldBlock.into()),
                _ => Ok(0),
            }
        })
    }

    /// Makes the close a reset, which drops what the kernel has not sent.
    pub fn reset_on_close(&self) {
        // If this fails the close is an orderly one, which does no harm.
        let _ = self.raw().set_linger(Some(Duration::ZERO));
    }

    pub fn poll_read_into(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let stream = &self.0.stream;
        loop {
            ready!(stream.poll_read_ready(cx))?;
            let mut short = None;
            let result = stream.try_io(Interest::READABLE, || match (&*self.raw()).read(buffer)? {
                // A short read has emptied the queue, so the next one would only say so.
                len if (1..buffer.len()).contains(&len) => {
                    short = Some(len);
                    Err(io::ErrorKind::WouldBlock.into())
                }
                len => Ok(len),
            });
            if let Some(result) = short.map(Ok).or(unless_blocked(result)) {
                return Poll::Ready(result);
            }
        }
    }

    /// Waits for a FIN or an error. If bytes arrive meanwhile it sets `readable`, since
    /// [`Socket::poll_read_into`] will no longer hear of them.
    pub fn poll_hangup(&self, cx: &mut Context<'_>, readable: &mut bool) -> Poll<io::Result<()>> {
        let stream = &self.0.stream;
        loop {
            ready!(stream.poll_read_ready(cx))?;
            if stream
                .ready(Interest::READABLE)
                .now_or_never()
                .transpose()?
                .is_some_and(|ready| ready.is_read_closed())
            {
                return Poll::Ready(stream.take_error()?.map_or(Ok(()), Err));
            }
            *readable = true;
            let _ = stream.try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        }
    }

    /// Waits for a FIN or a reset, and leaves the bytes ahead of it to whoever reads them.
    pub async fn closed_by_peer(&self) {
        // The socket is not registered for urgent data, so only its close meets this interest.
        let _ = self.0.stream.ready(Interest::PRIORITY).await;
    }

    /// Reads whatever the runtime believes about readiness. `None` if there is nothing.
    pub fn read_now(&self, buffer: &mut [u8]) -> Option<io::Result<usize>> {
        unless_blocked((&*self.raw()).read(buffer))
    }

    pub fn poll_write_with(
        &self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(&mut &socket2::Socket) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        let stream = &self.0.stream;
        loop {
            ready!(stream.poll_write_ready(cx))?;
            if let Some(result) =
                unless_blocked(stream.try_io(Interest::WRITABLE, || write(&mut &*self.raw())))
            {
                return Poll::Ready(result);
            }
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let len = ready!(self.poll_read_into(cx, buffer.initialize_unfilled()))?;
        buffer.advance(len);
        self.0.received.fetch_add(len as u64, Ordering::Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, |socket| socket.write(bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, |socket| socket.write_vectored(parts))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.raw().shutdown(Shutdown::Write))
    }
}

fn unless_blocked(result: io::Result<usize>) -> Option<io::Result<usize>> {
    Some(result)
        .filter(|result| !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))
}

/// A receive buffer can be kept from growing, but not shrunk safely: what the peer has been offered room
/// for would be dropped. So it starts small, and the kernel grows it with use.
fn start_small(socket: &socket2::Socket) -> io::Result<()> {
    // On an older kernel it would stay small for ever.
    if options::lock_receive_buffer(socket, false).is_ok() {
        // The kernel doubles what it is given.
        socket.set_recv_buffer_size(FIRST_RECEIVE_BUFFER / 2)?;
        options::lock_receive_buffer(socket, false)?;
    }
    Ok(())
}

/// The kubelet's own keepalives now end at us, so without ours a dead client would never be found.
fn tune(socket: &socket2::Socket, dead_peer: Option<Duration>) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let Some(timeout) = dead_peer else { return Ok(()) };
    let first = (timeout.as_secs() / 2).clamp(1, KEEPALIVE_SECONDS);
    let rest = timeout.as_secs().saturating_sub(first);
    let usual = (rest / MIN_KEEPALIVE_PROBES).clamp(1, KEEPALIVE_SECONDS);
    let interval = rest.div_ceil(MAX_KEEPALIVE_PROBES).clamp(usual, MAX_KEEPALIVE_SECONDS);
    let probes = rest.div_ceil(interval).clamp(MIN_KEEPALIVE_PROBES, MAX_KEEPALIVE_PROBES);
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(first))
        .with_interval(Duration::from_secs(interval))
        .with_retries(probes as u32);
    socket.set_tcp_keepalive(&keepalive)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keepalives_start_early_and_give_up_no_sooner_than_the_timeout() {
        for (timeout, expected) in [
            (2, (1, 1, 3)),
            (60, (15, 15, 3)),
            (900, (15, 15, 59)),
            (7200, (15, 57, 127)),
            (u64::MAX, (15, 32_767, 127)),
        ] {
            let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
            tune(&socket, Some(Duration::from_secs(timeout))).unwrap();
            let (first, interval) =
                (socket.tcp_keepalive_time().unwrap(), socket.tcp_keepalive_interval().unwrap());
            assert_eq!(
                (first.as_secs(), interval.as_secs(), socket.tcp_keepalive_retries().unwrap()),
                expected
            );
        }
    }
}
