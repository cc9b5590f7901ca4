//! Our table. With the default ports and a kubelet on every address, `nft` would write it so:
//!
//! ```text
//! table inet hangup_N {
//!     set lease { timeout 1s }
//!     chain renew { hook output
//!         udp sport N meta mark & 0x7f == 0x48 update @lease { udp dport }
//!         udp sport N meta mark & 0x7f == 0x48 drop }
//!     chain steer { hook prerouting
//!         tcp dport 10250 iif lo meta mark & 0x7f == 0x48 accept
//!         tcp dport @lease fib daddr type local tproxy ip to :10260
//!         tcp dport @lease fib daddr type local tproxy ip6 to :10260 }
//!     chain refuse { hook input
//!         tcp dport 10260 tcp flags syn / syn,ack meta skuid >= 0 accept
//!         tcp dport 10260 tcp flags syn / syn,ack socket transparent 1 reject with tcp reset }
//! }
//! ```

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::kubelet_addresses::Served;
use crate::nftables::{Family, Key, Message, NftRule, TableName};

/// While the kubelet's port is in this set, connections are steered to us.
const LEASE: &str = "lease";
const LEASE_TIME: Duration = Duration::from_secs(1);

const RENEW: &str = "renew";
const STEER: &str = "steer";
const REFUSE: &str = "refuse";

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
        let heartbeat = NftRule::udp().source_port(self.name.number).bearing_our_mark();
        let mut messages = self.name.renew();
        messages.extend([
            self.name.timed_set(1, LEASE, Key::Port, LEASE_TIME, SET_SIZE),
            // Ahead of every firewall and of connection tracking, so that neither sees a heartbeat.
            self.name.hooked_chain(RENEW, libc::NF_INET_LOCAL_OUT, -450),
            self.name.rule(RENEW, heartbeat.clone().keep_destination_port_in(LEASE)),
            self.name.rule(RENEW, heartbeat.discard()),
            // After destination NAT, so that a host port or a service on 10250 keeps its traffic.
            // The node's own connections come this way too, in from the loopback interface.
            self.name.hooked_chain(STEER, libc::NF_INET_PRE_ROUTING, 0),
        ]);
        messages.extend(self.steer(served));
        messages
    }

    /// Makes our own port look closed, as on a stock node. Without this the proxy accepts and then resets.
    /// Others may use the same number, so this refuses only a SYN that our listener would get.
    pub fn close_own_port(&self) -> Vec<Message> {
        let direct = NftRule::tcp().destination_port(self.listen.port()).opening();
        let direct = self.own_address().into_iter().fold(direct, NftRule::destination);
        vec![
            // After IPVS, which takes a Service's packets from this hook at priority 98.
            self.name.hooked_chain(REFUSE, libc::NF_INET_LOCAL_IN, 200),
            // Somebody's transparent proxy has claimed this one.
            self.name.rule(REFUSE, direct.clone().given_to_a_socket().accept()),
            self.name.rule(REFUSE, direct.for_transparent_socket().reset()),
        ]
    }

    /// Not only the SYN is steered: under SYN cookies the kernel first learns of a connection from a later
    /// packet. `tproxy` leaves alone a packet of a connection that the kubelet already has.
    fn steer(&self, served: Served) -> Vec<Message> {
        let ours = NftRule::tcp().destination_port(self.kubelet_port).on_loopback().bearing_our_mark();
        let mut messages = vec![self.name.rule(STEER, ours.accept())];
        for family in [Family::V4, Family::V6].into_iter().filter(|family| self.listens_on(*family)) {
            let leased = NftRule::tcp().destination_port_in(LEASE);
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
        vec![self.name.empty_set(LEASE)]
    }

    fn listens_on(&self, family: Family) -> bool {
        Family::of(self.listen.ip()) == family || (self.listen.is_ipv6() && self.own_address().is_none())
    }

    fn own_address(&self) -> Option<IpAddr> {
        Some(self.listen.ip()).filter(|address| !address.is_unspecified())
    }
}
