//! Steers new connections for the kubelet's port to us, for as long as we keep saying so.
//!
//! - It uses `tproxy`, not NAT. Packets keep their port, so the host's firewall treats them as before,
//!   and open connections depend on no rule.
//! - The table is an ordinary one, which other tools may save, flush and restore. We put it back when it
//!   differs from what we wrote.
//! - A table that outlives its process does nothing: `tproxy` passes a packet on when no transparent
//!   socket listens, and steering needs a lease, which only a [`Heartbeat`] renews.
//! - No rule ends an open connection. A missing heartbeat cannot tell a hung process from a paused node,
//!   whose connections would all go on. Callers give up on a hung hangup as they would on a hung kubelet.

mod heartbeat;
mod kubelet_addresses;
mod table;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use socket2::{SockRef, Socket};

pub use heartbeat::Heartbeat;
use kubelet_addresses::Served;
use table::RedirectTable;

/// The firewall mark on our own connections to the kubelet, which keeps them from being steered back to us.
pub use crate::nftables::MARK;
use crate::nftables::{Attributes, Netfilter, TableName};

/// Dropping this removes the nftables table.
pub struct Redirect {
    netfilter: Netfilter,
    table: RedirectTable,
    pub heartbeat: Arc<Heartbeat>,
    upstream: SocketAddr,
    /// What the table steers, and its rules as the kernel listed them once they were written.
    written: Option<(Served, Vec<Attributes>)>,
}

impl Redirect {
    /// Nothing is steered before [`Redirect::turn_on`].
    pub fn install(socket: &Socket, upstream: SocketAddr) -> io::Result<Self> {
        Self::try_install(socket, upstream).map_err(|error| {
            let need = match error.raw_os_error() {
                Some(libc::EPERM) => "it needs CAP_NET_ADMIN on the host's network",
                Some(libc::EOPNOTSUPP | libc::ENOENT | libc::EINVAL | libc::EPROTONOSUPPORT) => {
                    "it needs Linux 5.13 or later with nft_tproxy and nft_fib_inet"
                }
                Some(_) | None => return error,
            };
            io::Error::new(error.kind(), format!("{error}; {need}"))
        })
    }

    fn try_install(socket: &Socket, upstream: SocketAddr) -> io::Result<Self> {
        let heartbeat = Arc::new(Heartbeat::new(upstream.port())?);
        let listen = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        let name = TableName { job: table::JOB, number: heartbeat.socket.local_addr()?.port() };
        let table = RedirectTable { name, listen, kubelet_port: upstream.port() };
        let mut redirect = Self { netfilter: Netfilter::open()?, table, heartbeat, upstream, written: None };
        // The widest rules, so that a kernel that lacks something says so now.
        redirect.write(Served::All(None))?;
        // A lease that is still running would steer to our socket before we are ready.
        redirect.remove_dead_tables()?;
        // This one option covers both families.
        socket.set_ip_transparent_v4(true)?;
        Ok(redirect)
    }

    /// Steers the addresses that the kubelet now serves, and mends the table if another tool has changed it.
    pub fn turn_on(&mut self) -> io::Result<()> {
        let served = Served::find(self.upstream)?
            .ok_or_else(|| io::Error::other("nothing on this host listens at --upstream"))?;
        if !self.table.can_steer(served) {
            return Err(io::Error::other("--listen and the kubelet have no IP family in common"));
        }
        let rules = self.table.name.rules(&self.netfilter)?;
        if self.written.as_ref().is_some_and(|(_, written)| *written != rules) {
            tracing::info!("another tool has changed our nftables table; putting it back");
        }
        if self.written != Some((served, rules)) {
            self.write(served)?;
        }
        self.heartbeat.set_steering(true);
        self.heartbeat.send()
    }

    /// Sends new connections to the kubelet again, without waiting for the lease to run out.
    pub fn turn_off(&self) {
        self.heartbeat.set_steering(false);
        // If this fails, the lease runs out.
        let _ = self.netfilter.commit(&self.table.end_lease());
    }

    fn write(&mut self, served: Served) -> io::Result<()> {
        self.written = None;
        self.netfilter.commit(&self.table.replace(served))?;
        if let Err(error) = self.netfilter.commit(&self.table.close_own_port()) {
            tracing::warn!(%error, "without nft_socket and nft_reject_inet, our own port looks open");
        }
        self.written = Some((served, self.table.name.rules(&self.netfilter)?));
        Ok(())
    }

    /// A crash leaves a table behind, and restoring a saved ruleset brings old ones back.
    pub fn remove_dead_tables(&self) -> io::Result<()> {
        for table in TableName::existing(&self.netfilter, table::JOB)? {
            if Heartbeat::has_ended(table.number) {
                self.netfilter.commit(&table.remove())?;
            }
        }
        Ok(())
    }
}

impl Drop for Redirect {
    fn drop(&mut self) {
        // If this fails, the next hangup removes it.
        let _ = self.netfilter.commit(&self.table.name.remove());
    }
}

/// Whether this process may set [`MARK`].
pub fn can_mark() -> bool {
    UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|socket| SockRef::from(&socket).set_mark(MARK)).is_ok()
}
