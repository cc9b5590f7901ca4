//! Opens the listening sockets, and names the flag when it cannot.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use anyhow::Context;
use socket2::{Domain, Socket, Type};

use crate::cli::Usage;

const DEFAULT_METRICS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 10261);
/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

pub fn proxy(listen: SocketAddr, upstream: SocketAddr) -> anyhow::Result<TcpListener> {
    if reaches(upstream, listen) {
        return Err(
            Usage(format!("--upstream: {upstream} is hangup itself, which listens on {listen}")).into()
        );
    }
    bind(listen).with_context(|| format!("--listen: cannot listen on {listen}"))
}

/// An address that was asked for must work. The default may be taken, and then we go without.
pub fn metrics(asked: Option<SocketAddr>) -> anyhow::Result<Option<tokio::net::TcpListener>> {
    let address = asked.unwrap_or(DEFAULT_METRICS);
    match bind(address).and_then(tokio::net::TcpListener::from_std) {
        Ok(listener) => Ok(Some(listener)),
        Err(error) if asked.is_none() => {
            tracing::warn!(%address, %error, "serving no metrics; choose another --metrics-listen");
            Ok(None)
        }
        Err(error) => Err(error).with_context(|| format!("--metrics-listen: cannot listen on {address}")),
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Whether a connection to `target` would arrive at a socket that listens on `listen`.
fn reaches(target: SocketAddr, listen: SocketAddr) -> bool {
    let (ip, own) = (target.ip().to_canonical(), listen.ip().to_canonical());
    // Only a local address can be bound.
    let local = || UdpSocket::bind((ip, 0)).is_ok();
    let wildcard = own.is_unspecified() && (own.is_ipv6() || ip.is_ipv4()) && local();
    target.port() == listen.port() && (ip == own || wildcard || (ip.is_unspecified() && own.is_loopback()))
}
