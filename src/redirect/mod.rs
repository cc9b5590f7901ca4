//! Steers new connections for the kubelet's port to us, for as long as we keep saying so.
//!
//! - It uses `tproxy`, not NAT. Packets keep their port, so the host's firewall treats them as before,
//!   and open connections depend on no rule.
//! - The kernel removes the table when this process ends.
//! - The rule needs a lease, which runs out when this process hangs. A packet renews it, because a
//!   transaction every second would make other programs that list or restore rules start over.

mod expression;
mod netlink;
mod served;
mod table;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use socket2::{SockRef, Socket};

use netlink::Netfilter;
use served::Served;
use table::Table;

/// On our own connections to the kubelet, which must not come back to us.
pub const MARK: u32 = 0x48;
pub const TABLE_PREFIX: &str = "hangup_";
pub const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const LEASE_TIME: Duration = Duration::from_secs(4);

pub struct Redirect {
    netfilter: Netfilter,
    table: Table,
    heartbeat: UdpSocket,
    upstream: SocketAddr,
    served: Served,
}

impl Redirect {
    /// From now on direct connections to `socket` are refused. Nothing is steered before [`Redirect::renew`].
    pub fn install(socket: &Socket, upstream: SocketAddr) -> io::Result<Self> {
        Self::try_install(socket, upstream).map_err(|error| {
            let need = match error.raw_os_error() {
                Some(libc::EPERM) => "it needs CAP_NET_ADMIN on the host's network",
                Some(libc::EOPNOTSUPP | libc::ENOENT | libc::EINVAL | libc::EPROTONOSUPPORT) => {
                    "it needs Linux 5.13 or later with nft_tproxy, nft_fib_inet and nft_reject_inet"
                }
                Some(_) | None => return error,
            };
            io::Error::new(error.kind(), format!("{error}; {need}"))
        })
    }

    fn try_install(socket: &Socket, upstream: SocketAddr) -> io::Result<Self> {
        let heartbeat = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        heartbeat.set_nonblocking(true)?;
        SockRef::from(&heartbeat).set_mark(MARK)?;
        let listen = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        let table =
            Table { heartbeat_port: heartbeat.local_addr()?.port(), listen, kubelet_port: upstream.port() };
        // The widest rules, so that a kernel that lacks something says so now.
        let (netfilter, served) = (Netfilter::open()?, Served::All(None));
        netfilter.commit(&table.create(served))?;
        // This one option covers both families.
        socket.set_ip_transparent_v4(true)?;
        Ok(Self { netfilter, table, heartbeat, upstream, served })
    }

    /// Steers the addresses that the kubelet now serves, for a few seconds more.
    pub fn renew(&mut self) -> io::Result<()> {
        let served = Served::find(self.upstream)?
            .ok_or_else(|| io::Error::other("nothing on this host listens at --upstream"))?;
        if !self.table.can_steer(served) {
            return Err(io::Error::other("--listen and the kubelet have no IP family in common"));
        }
        if served != self.served {
            self.netfilter.commit(&self.table.steer(served))?;
            self.served = served;
        }
        match self.heartbeat.send_to(&[], (Ipv4Addr::LOCALHOST, self.upstream.port())) {
            // The rule that renews the lease drops the packet, and this is how the kernel reports a drop.
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(io::Error::other("our nftables rule did not see the heartbeat")),
        }
    }

    /// Sends new connections to the kubelet again, without waiting for the lease to run out.
    pub fn suspend(&self) -> io::Result<()> {
        self.netfilter.commit(&self.table.end_lease())
    }
}

/// Whether this process may set [`MARK`].
pub fn can_mark() -> bool {
    UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|socket| SockRef::from(&socket).set_mark(MARK)).is_ok()
}
