//! Opens or inherits the listening sockets, and names the flag when it cannot.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use socket2::{Domain, Socket, Type};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::Instant;

use super::config::Config;
use crate::admin::handover::Inheritance;
use crate::admin::protocol::Addresses;
use crate::admin::socket::SocketSlot;
use crate::usage::Usage;

const DEFAULT_METRICS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 10261);
/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// How long a predecessor that has just begun to drain may take to let go of its port.
const RELEASE_TIME: Duration = Duration::from_secs(3);

pub struct Listeners {
    pub addresses: Addresses,
    /// Bound, and refusing connections until [`listen`] is called on it.
    pub proxy: Socket,
    pub predecessors: Vec<UnixStream>,
    pub metrics: anyhow::Result<Socket>,
    /// A predecessor answers on the metrics port.
    pub metrics_are_shared: bool,
    pub admin: anyhow::Result<(SocketSlot, UnixListener)>,
    pub probes: Option<(SocketSlot, UnixListener)>,
}

impl Listeners {
    /// An address that was asked for must work. A default may be taken or forbidden, and then we go without.
    pub async fn open(config: &Config, upstream: SocketAddr) -> anyhow::Result<Self> {
        let address = if config.redirect { for_both_families(config.listen) } else { config.listen };
        if reaches(upstream, address) {
            let mistake = format!("--upstream: {upstream} is hangup itself, which listens on {address}");
            return Err(Usage(mistake).into());
        }
        if config.redirect && address.port() == upstream.port() {
            let mistake = format!(
                "--redirect: --listen has the kubelet's port, {}, so there is nothing to redirect",
                address.port()
            );
            return Err(Usage(mistake).into());
        }
        let metrics = config.metrics_listen.unwrap_or(DEFAULT_METRICS);
        let addresses = Addresses { listen: address, upstream, metrics };
        let path = config.admin_socket.path();
        let inherited = match &path {
            // Port 0 asks for a port of one's own.
            Ok(path) if address.port() != 0 => Inheritance::collect(path, addresses).await,
            Ok(_) | Err(_) => Inheritance::default(),
        };
        let proxy = match inherited.listen {
            Some(socket) => Ok(socket),
            None if !inherited.predecessors.is_empty() => bind_when_free(address).await,
            None => bind(address),
        };
        let proxy = proxy
            .map_err(|error| explained(error, "port"))
            .with_context(|| format!("--listen: cannot listen on {address}"))?;
        let metrics_are_shared = inherited.metrics.is_some();
        let metrics = (inherited.metrics.map_or_else(|| bind(metrics), Ok))
            .and_then(|socket| socket.listen(BACKLOG).map(|()| socket))
            .map_err(|error| explained(error, "metrics.port"))
            .with_context(|| format!("--metrics-listen: cannot listen on {metrics}"));
        let metrics = required_if(config.metrics_listen.is_some(), metrics)?;
        let admin = path.and_then(|path| claim("--admin-socket", &path));
        let admin = required_if(config.admin_socket.admin_socket.is_some(), admin)?;
        let probes = config.probe_socket.as_ref().map(|path| claim("--probe-socket", path)).transpose()?;
        let predecessors = inherited.predecessors;
        Ok(Self { addresses, proxy, predecessors, metrics, metrics_are_shared, admin, probes })
    }
}

fn claim(flag: &str, path: &Path) -> anyhow::Result<(SocketSlot, UnixListener)> {
    SocketSlot::claim(path).with_context(|| format!("{flag}: cannot listen at {}", path.display()))
}

pub fn listen(socket: &Socket, address: SocketAddr) -> anyhow::Result<()> {
    socket.listen(BACKLOG).with_context(|| format!("--listen: cannot listen on {address}"))
}

/// A kubelet on 0.0.0.0 serves IPv6 as well, so hangup must listen on both families too.
fn for_both_families(address: SocketAddr) -> SocketAddr {
    let widens = address.ip() == Ipv4Addr::UNSPECIFIED && UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
    if widens { (Ipv6Addr::UNSPECIFIED, address.port()).into() } else { address }
}

/// `value` is the chart's name for the port.
fn explained(error: io::Error, value: &str) -> io::Error {
    if error.kind() != io::ErrorKind::AddrInUse {
        return error;
    }
    io::Error::other(format!(
        "{error}; another program has this port, and `ss -ltnp` on the node names it. \
         Choose a free one with this flag, or with the chart's `{value}`"
    ))
}

fn required_if<T>(asked: bool, result: anyhow::Result<T>) -> anyhow::Result<anyhow::Result<T>> {
    if asked { result.map(Ok) } else { Ok(result) }
}

async fn bind_when_free(address: SocketAddr) -> io::Result<Socket> {
    let deadline = Instant::now() + RELEASE_TIME;
    loop {
        match bind(address) {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(10)).await,
            result => return result,
        }
    }
}

fn bind(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Whether a connection to `target` would arrive at a socket that listens on `listen`.
fn reaches(target: SocketAddr, listen: SocketAddr) -> bool {
    let (ip, own) = (target.ip().to_canonical(), listen.ip().to_canonical());
    // Only a local address can be bound.
    let local = || UdpSocket::bind((ip, 0)).is_ok();
    let wildcard = own.is_unspecified() && (own.is_ipv6() || ip.is_ipv4()) && local();
    target.port() == listen.port() && (ip == own || wildcard || (ip.is_unspecified() && own.is_loopback()))
}
