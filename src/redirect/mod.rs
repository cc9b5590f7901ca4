//! Steers new connections for the kubelet's port to us, for as long as we keep saying so.
//!
//! - It uses `tproxy`, not NAT. Packets keep their port, so the host's firewall treats them as before,
//!   and open connections depend on no rule.
//! - The table is an ordinary one, which other tools may save, flush and restore. We put it back when it
//!   differs from what we wrote.
//! - A table that outlives its process does nothing: `tproxy` passes a packet on when no transparent
//!   socket listens, and steering needs a lease, which only a [`Heartbeat`] renews.
//! - Somebody else's rule may still lose what we steer. The rules therefore report each handshake, and the
//!   redirect stands down when those show that steering is to blame.
//! - No rule ends an open connection. A missing heartbeat cannot tell a hung process from a paused node,
//!   whose connections would all go on. Callers give up on a hung hangup as they would on a hung kubelet.

mod handshakes;
mod heartbeat;
mod kubelet_addresses;
mod lookout;
mod sighting;
mod standing;
mod table;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Instant;

use socket2::{SockRef, Socket};

use handshakes::Testimony;
pub use heartbeat::Heartbeat;
use kubelet_addresses::Served;
use lookout::Lookout;
use sighting::Ends;
pub use standing::{STOOD_DOWN, StandDown};
use standing::{Standing, Steering};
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
    written: Option<(Served, Steering, Vec<Attributes>)>,
    /// Absent if the kernel cannot report packets.
    lookout: Option<Lookout>,
    standing: Standing,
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
        let table = RedirectTable { name, listen, kubelet_port: upstream.port(), log_group: None };
        let (netfilter, standing) = (Netfilter::open()?, Standing::default());
        let mut redirect =
            Self { netfilter, table, heartbeat, upstream, written: None, lookout: None, standing };
        // The widest rules, so that a kernel that lacks something says so now.
        redirect.write(Served::All(None), Steering::Full)?;
        if let Err(error) = redirect.post_lookout() {
            redirect.table.log_group = None;
            tracing::warn!(%error, "without nft_log and nfnetlink_log, the redirect cannot notice lost connections");
        }
        // A lease that is still running would steer to our socket before we are ready.
        redirect.remove_dead_tables()?;
        // This one option covers both families.
        socket.set_ip_transparent_v4(true)?;
        Ok(redirect)
    }

    fn post_lookout(&mut self) -> io::Result<()> {
        let lookout = Lookout::new()?;
        self.table.log_group = Some(lookout.log.number);
        self.write(Served::All(None), Steering::Full)?;
        self.lookout = Some(lookout);
        Ok(())
    }

    /// Steers the addresses that the kubelet now serves, as far as [`Redirect::stood_down`] allows, and mends the
    /// table if another tool has changed it.
    pub fn turn_on(&mut self) -> io::Result<()> {
        let Some(steering) = self.standing.steering(Instant::now()) else {
            self.turn_off();
            return Ok(());
        };
        let served = Served::find(self.upstream)?
            .ok_or_else(|| io::Error::other("nothing on this host listens at --upstream"))?;
        if !self.table.can_steer(served) {
            return Err(io::Error::other("--listen and the kubelet have no IP family in common"));
        }
        let rules = self.table.name.rules(&self.netfilter)?;
        if self.written.as_ref().is_some_and(|(.., written)| *written != rules) {
            tracing::info!("another tool has changed our nftables table; putting it back");
        }
        if self.written != Some((served, steering, rules)) {
            self.write(served, steering)?;
        }
        self.heartbeat.set_steering(true);
        self.heartbeat.send()
    }

    /// Sends new connections to the kubelet again, without waiting for the lease to run out.
    pub fn turn_off(&mut self) {
        if !self.heartbeat.set_steering(false) {
            return;
        }
        // If this fails, the lease runs out.
        let _ = self.netfilter.commit(&self.table.end_lease());
        if let (Some(lookout), Some((_, Steering::Trial { .. }, _))) = (&mut self.lookout, &self.written) {
            lookout.review(&mut self.standing, Instant::now());
            lookout.free_unanswered();
        }
    }

    pub fn stood_down(&self) -> Option<StandDown> {
        self.standing.down
    }

    /// Notes that a caller has shown the proxy a trusted certificate.
    pub fn authenticated(&mut self, caller: SocketAddr, node: SocketAddr) {
        let [caller, node] = [caller, node].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
        self.standing.hear(Ends { caller, node }, Testimony::Authenticated, Instant::now());
        self.lookout.iter_mut().for_each(|lookout| lookout.arrived(caller));
    }

    /// Judges the handshakes since the last call. [`Redirect::turn_on`] acts on the result.
    pub fn review(&mut self) {
        self.lookout.iter_mut().for_each(|lookout| lookout.review(&mut self.standing, Instant::now()));
        let callers = std::mem::take(&mut self.standing.to_spare);
        let messages: Vec<_> = callers.iter().map(|caller| self.table.spare(*caller)).collect();
        if let Some(caller) = callers.first()
            && self.netfilter.commit(&messages).is_ok()
        {
            tracing::warn!(%caller, "a steered connection did not arrive; its address is left to the kubelet");
        }
    }

    fn write(&mut self, served: Served, steering: Steering) -> io::Result<()> {
        self.written = None;
        self.netfilter.commit(&self.table.replace(served, steering))?;
        self.lookout.iter_mut().for_each(Lookout::start_over);
        if let Err(error) = self.netfilter.commit(&self.table.socket_rules(steering)) {
            tracing::warn!(%error, "without nft_socket and nft_reject_inet, our own port looks open");
        }
        self.written = Some((served, steering, self.table.name.rules(&self.netfilter)?));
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
