//! The kernel's TCP sockets, listed and destroyed through sock_diag.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, Nla as _};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetResponse, SocketId, StateFlags};
use netlink_packet_sock_diag::{SockDiagDestroy, TCP_ESTABLISHED, TCP_LISTEN, TCP_SYN_RECV};

use crate::net::diag::{NO_COOKIE, exchange, request, with_ends};

const INET_DIAG_CGROUP_ID: u16 = 21;

/// Offsets in `struct tcp_info`, which only ever grows at its end.
const LAST_DATA_SENT: usize = 44;
const LAST_DATA_RECV: usize = 52;
const TOTAL_RETRANS: usize = 100;
const BYTES_ACKED: usize = 120;
const BYTES_RECEIVED: usize = 128;
const RWND_LIMITED: usize = 176;

#[derive(Clone, Debug)]
pub struct SocketInfo {
    pub handle: SocketCookie,
    /// IPv4 addresses read as such, even on an IPv6 socket.
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub state: TcpState,
    /// Zero once no process holds the socket.
    pub inode: u32,
    pub uid: u32,
    pub cgroup: Option<u64>,
    /// The bytes written to the socket, and how many of them the peer has not acknowledged.
    pub written: u64,
    pub unsent: u64,
    /// The bytes that have arrived, and how many of them are still in the receive queue.
    pub received: u64,
    pub unread: u64,
    pub last_sent: Instant,
    pub last_received: Instant,
    /// Whether sending has ever been limited by the peer's receive window, or needed a retransmission.
    pub was_held_up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TcpState {
    Listening,
    /// A SYN has come, and no ACK yet.
    HalfOpen,
    Established,
    /// One side or the other has closed.
    Closing,
}

/// Names one socket for good: the kernel never reuses a cookie, and checks it before destroying.
#[derive(Clone, Debug, PartialEq)]
pub struct SocketCookie(SocketId);

impl SocketInfo {
    /// Bytes that its process has read.
    pub fn consumed(&self) -> u64 {
        self.received.saturating_sub(self.unread)
    }
}

impl SocketCookie {
    pub fn cookie(&self) -> u64 {
        u64::from_ne_bytes(self.0.cookie)
    }

    #[cfg(test)]
    pub fn with_cookie(cookie: u64) -> Self {
        Self(SocketId { cookie: cookie.to_ne_bytes(), ..SocketId::new_v4() })
    }
}

/// Every TCP socket of our network namespace, except half-open and timed-out ones.
pub fn dump() -> io::Result<Vec<SocketInfo>> {
    let mut sockets = Vec::new();
    for any in [SocketId::new_v4(), SocketId::new_v6()] {
        let states = StateFlags::all() - StateFlags::TIME_WAIT - StateFlags::SYN_SENT - StateFlags::SYN_RECV;
        exchange(request(any, states, ExtensionFlags::INFO), NLM_F_DUMP, |response, now| {
            sockets.push(
                socket(response, now)
                    .ok_or_else(|| io::Error::other("the kernel's TCP statistics are too old"))?,
            );
            Ok(())
        })?;
    }
    Ok(sockets)
}

/// The socket that would get a packet with these ends, which may be a listener. With none it fails.
pub fn find(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<SocketInfo>> {
    let (question, mut found) =
        (request(with_ends(local, remote), StateFlags::all(), ExtensionFlags::INFO), None);
    exchange(question, NLM_F_ACK, |response, now| {
        found = socket(response, now);
        Ok(())
    })?;
    Ok(found)
}

/// Aborts the connection, which wakes a process that is blocked on it. False if it was already gone.
pub fn destroy(handle: &SocketCookie) -> io::Result<bool> {
    let request = request(handle.0.clone(), StateFlags::all(), ExtensionFlags::empty());
    match exchange(SockDiagDestroy::new(request), NLM_F_ACK, |_, _| Ok(())) {
        Ok(()) => Ok(true),
        Err(error) => match error.raw_os_error() {
            Some(libc::ENOENT | libc::ESTALE) => Ok(false),
            Some(libc::EPERM) => Err(io::Error::other("destroying a socket needs NET_ADMIN")),
            Some(libc::EOPNOTSUPP) => Err(io::Error::other("this kernel lacks CONFIG_INET_DIAG_DESTROY")),
            _ => Err(error),
        },
    }
}

/// Whether [`destroy`] works here. The kernel checks our rights only once it has found the socket, so this
/// tries it on one of our own.
pub fn can_destroy() -> io::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut id = SocketId { cookie: NO_COOKIE, ..SocketId::new_v4() };
    (id.source_address, id.source_port) = (Ipv4Addr::LOCALHOST.into(), listener.local_addr()?.port());
    match destroy(&SocketCookie(id))? {
        true => Ok(()),
        false => Err(io::Error::other("this kernel cannot list TCP sockets")),
    }
}

fn socket(response: &InetResponse, now: Instant) -> Option<SocketInfo> {
    let (header, id) = (&response.header, &response.header.socket_id);
    let state = match header.state {
        TCP_LISTEN => TcpState::Listening,
        TCP_SYN_RECV => TcpState::HalfOpen,
        TCP_ESTABLISHED => TcpState::Established,
        _ => TcpState::Closing,
    };
    let info = response.nlas.iter().find_map(|nla| match nla {
        Nla::TcpInfo(info) => Some(&info[..]),
        _ => None,
    });
    // A half-open socket, and what remains of a closed one, have no statistics.
    let info =
        info.or(matches!(state, TcpState::HalfOpen | TcpState::Closing).then_some(&[0; RWND_LIMITED + 8]))?;
    let word = |offset| Some(u32::from_ne_bytes(*info.get(offset..)?.first_chunk()?));
    let long = |offset| Some(u64::from_ne_bytes(*info.get(offset..)?.first_chunk()?));
    let ago = |offset| now.checked_sub(Duration::from_millis(word(offset)?.into()));
    let cgroup = response.nlas.iter().find(|nla| nla.kind() == INET_DIAG_CGROUP_ID && nla.value_len() == 8);
    Some(SocketInfo {
        handle: SocketCookie(id.clone()),
        local: SocketAddr::new(id.source_address.to_canonical(), id.source_port),
        remote: SocketAddr::new(id.destination_address.to_canonical(), id.destination_port),
        state,
        inode: header.inode,
        uid: header.uid,
        cgroup: cgroup.map(|nla| {
            let mut value = [0; 8];
            nla.emit_value(&mut value);
            u64::from_ne_bytes(value)
        }),
        written: long(BYTES_ACKED)? + u64::from(header.send_queue),
        unsent: header.send_queue.into(),
        received: long(BYTES_RECEIVED)?,
        unread: header.recv_queue.into(),
        last_sent: ago(LAST_DATA_SENT)?,
        last_received: ago(LAST_DATA_RECV)?,
        was_held_up: long(RWND_LIMITED)? > 0 || word(TOTAL_RETRANS)? > 0,
    })
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;

    #[test]
    fn counts_the_bytes_of_a_real_connection() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut server, address) = listener.accept().unwrap();
        client.write_all(&[0; 1000]).unwrap();
        server.read_exact(&mut [0; 300]).unwrap();

        let sockets = dump().unwrap();
        let ends = (address, listener.local_addr().unwrap());
        let sender = sockets.iter().find(|socket| (socket.local, socket.remote) == ends).unwrap();
        let receiver = sockets.iter().find(|socket| (socket.remote, socket.local) == ends).unwrap();
        // The kernel counts the SYN as a byte.
        assert_eq!((sender.state, sender.written, sender.was_held_up), (TcpState::Established, 1001, false));
        assert_eq!((receiver.received, receiver.consumed()), (1000, 300));
    }
}
