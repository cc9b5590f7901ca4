//! One request to the kernel's sock_diag, and its answers.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

/// Asks for whichever socket has the given ends.
pub const NO_COOKIE: [u8; 8] = [0xff; 8];

/// The length of the receive queue of the one TCP socket with these ends.
pub fn unread(local: SocketAddr, remote: SocketAddr) -> io::Result<u64> {
    let socket_id = with_ends(local, remote);
    let mut unread = 0;
    exchange(request(socket_id, StateFlags::all(), ExtensionFlags::empty()), NLM_F_ACK, |socket, _| {
        unread = socket.header.recv_queue.into();
        Ok(())
    })?;
    Ok(unread)
}

pub fn with_ends(local: SocketAddr, remote: SocketAddr) -> SocketId {
    SocketId {
        source_address: local.ip(),
        source_port: local.port(),
        destination_address: remote.ip(),
        destination_port: remote.port(),
        interface_id: 0,
        cookie: NO_COOKIE,
    }
}

/// Asks about the TCP sockets of the address family of `socket_id`.
pub fn request(socket_id: SocketId, states: StateFlags, extensions: ExtensionFlags) -> SockDiagMessage {
    let family = if socket_id.source_address.is_ipv4() { AF_INET } else { AF_INET6 };
    SockDiagMessage::InetRequest(InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id })
}

/// Gives `each` every socket in the answer, and the time at which it was read.
pub fn exchange(
    request: impl NetlinkSerializable,
    flags: u16,
    mut each: impl FnMut(&InetResponse, Instant) -> io::Result<()>,
) -> io::Result<()> {
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags;
    let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(request));
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);

    let kernel = netlink_sys::Socket::new(NETLINK_SOCK_DIAG)?;
    kernel.connect(&netlink_sys::SocketAddr::new(0, 0))?;
    kernel.send(&bytes, 0)?;
    loop {
        let (batch, _) = kernel.recv_from_full()?;
        let now = Instant::now();
        let mut rest = &batch[..];
        while !rest.is_empty() {
            let message = NetlinkMessage::<SockDiagMessage>::deserialize(rest).map_err(io::Error::other)?;
            match message.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => {
                    each(&response, now)?
                }
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                NetlinkPayload::Done(done) if done.code < 0 => {
                    return Err(io::Error::from_raw_os_error(-done.code));
                }
                NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(()),
                _ => return Err(io::Error::other("unexpected netlink message")),
            }
            rest = rest.get((message.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
