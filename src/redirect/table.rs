//! Our table. With the default ports and a kubelet on every address, `nft` would write it so:
//!
//! ```text
//! table inet hangup_N {
//!     set lease { timeout 1s }; set alive { timeout 5s }; set recent { timeout 1m }
//!     chain renew { hook output
//!         udp dport 10250 meta mark & 0x7f == 0x48 update @alive { udp dport } update @recent { udp dport }
//!         udp sport N meta mark & 0x7f == 0x48 udp length 9 update @lease { udp dport } }
//!     chain swallow { hook output
//!         udp sport N meta mark & 0x7f == 0x48 drop }
//!     chain steer { hook prerouting
//!         tcp dport 10250 iif lo meta mark & 0x7f == 0x48 accept
//!         tcp dport @lease fib daddr type local tproxy ip to :10260
//!         tcp dport @lease fib daddr type local tproxy ip6 to :10260 }
//!     chain resets { hook input
//!         tcp dport 10260 tcp flags syn / syn,ack socket transparent 1 reject with tcp reset
//!         tcp dport @recent tcp dport != @alive socket mark 0x49 reject with tcp reset }
//! }
//! ```

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::kubelet_addresses::Served;
use super::{RESET_IF_HUNG, heartbeat};
use crate::nftables::{Family, Key, Message, NftRule, TableName};

/// A set that holds the kubelet's port for this long after a heartbeat.
type Timer = (&'static str, Duration);

/// While the port is in this set, connections are steered to us.
const LEASE: Timer = ("lease", Duration::from_secs(1));
/// A port in `recent` but not in `alive` means that every hangup has hung. Any heartbeat renews both, so
/// that a dead one's table spares its successor's connections.
const ALIVE: Timer = ("alive", Duration::from_secs(5));
const RECENT: Timer = ("recent", Duration::from_secs(60));

const STEER: &str = "steer";

const SET_SIZE: u32 = 64;

/// The redirect's tables have no word for their job, only the heartbeat's port.
pub const JOB: &str = "";

pub struct RedirectTable {
    /// Its number is the heartbeat's source port, which no two processes share.
    pub name: TableName,
    pub listen: SocketAddr,
    pub kubelet_port: u16,
}

impl RedirectTable {
    /// Takes the place of whatever has this table's name. It steers nothing until the next heartbeat.
    pub fn replace(&self, served: Served) -> Vec<Message> {
        let anyones = NftRule::udp().destination_port(self.kubelet_port).bearing_our_mark();
        let own = NftRule::udp().source_port(self.name.number).bearing_our_mark();
        let set = |(id, (name, time))| self.name.timed_set(id, name, Key::Port, time, SET_SIZE);
        let mut messages = self.name.renew();
        messages.extend((1..).zip([LEASE, ALIVE, RECENT]).map(set));
        messages.extend([
            // Ahead of every firewall and of connection tracking, so that neither sees a heartbeat.
            self.name.hooked_chain("renew", libc::NF_INET_LOCAL_OUT, -451),
            self.name
                .rule("renew", anyones.keep_destination_port_in(ALIVE.0).keep_destination_port_in(RECENT.0)),
            self.name.rule("renew", own.clone().carrying(heartbeat::STEER).keep_destination_port_in(LEASE.0)),
            self.name.hooked_chain("swallow", libc::NF_INET_LOCAL_OUT, -450),
            self.name.rule("swallow", own.discard()),
            // After destination NAT, so that a host port or a service on 10250 keeps its traffic.
            // The node's own connections come this way too, in from the loopback interface.
            self.name.hooked_chain(STEER, libc::NF_INET_PRE_ROUTING, 0),
        ]);
        messages.extend(self.steer(served));
        messages
    }

    /// The rules that answer with a RST where a caller would otherwise wait. The redirect is safe without them.
    pub fn add_resets(&self) -> Vec<Message> {
        let direct = NftRule::tcp().destination_port(self.listen.port()).opening();
        let direct = self.own_address().into_iter().fold(direct, NftRule::destination);
        let hung = NftRule::tcp().destination_port_in(RECENT.0).destination_port_not_in(ALIVE.0);
        vec![
            self.name.hooked_chain("resets", libc::NF_INET_LOCAL_IN, 0),
            self.name.rule("resets", direct.for_transparent_socket().reset()),
            self.name.rule("resets", hung.for_socket_marked(RESET_IF_HUNG).reset()),
        ]
    }

    /// Not only the SYN is steered: under SYN cookies the kernel first learns of a connection from a later
    /// packet. `tproxy` leaves alone a packet of a connection that the kubelet already has.
    fn steer(&self, served: Served) -> Vec<Message> {
        let ours = NftRule::tcp().destination_port(self.kubelet_port).on_loopback().bearing_our_mark();
        let mut messages = vec![self.name.rule(STEER, ours.accept())];
        for family in [Family::V4, Family::V6].into_iter().filter(|family| self.listens_on(*family)) {
            let leased = NftRule::tcp().destination_port_in(LEASE.0);
            let chosen = match served {
                Served::One(address) if Family::of(address) == family => leased.destination(address),
                Served::All(only) if only.is_none_or(|only| only == family) => {
                    leased.family(family).destination_is_local()
                }
                Served::One(_) | Served::All(_) => continue,
            };
            messages.push(
                self.name.rule(STEER, chosen.deliver_to(family, self.own_address(), self.listen.port())),
            );
        }
        messages
    }

    /// Whether any of the kubelet's traffic could be given to our socket.
    pub fn can_steer(&self, served: Served) -> bool {
        match served {
            Served::One(address) => self.listens_on(Family::of(address)),
            Served::All(only) => only.is_none_or(|family| self.listens_on(family)),
        }
    }

    pub fn end_lease(&self) -> Vec<Message> {
        vec![self.name.empty_set(LEASE.0)]
    }

    fn listens_on(&self, family: Family) -> bool {
        Family::of(self.listen.ip()) == family || (self.listen.is_ipv6() && self.own_address().is_none())
    }

    fn own_address(&self) -> Option<IpAddr> {
        Some(self.listen.ip()).filter(|address| !address.is_unspecified())
    }
}
