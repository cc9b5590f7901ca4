//! Our table. With the default ports and a kubelet on every address, `nft` would write it so:
//!
//! ```text
//! table inet hangup_N {
//!     flags owner
//!     set lease { type inet_service; flags dynamic,timeout }
//!     chain renew { hook output
//!         udp sport N meta mark & 0x7f == 0x48 update @lease { udp dport timeout 4s } drop }
//!     chain steer { hook prerouting
//!         tcp dport 10250 iif lo meta mark & 0x7f == 0x48 accept
//!         tcp dport @lease tcp flags syn / syn,ack fib daddr type local tproxy ip to :10260
//!         tcp dport @lease tcp flags syn / syn,ack fib daddr type local tproxy ip6 to :10260 }
//!     chain guard { hook input
//!         tcp dport 10260 tcp flags syn / syn,ack reject with tcp reset }
//! }
//! ```

use std::net::{IpAddr, SocketAddr};

use super::expression::{Family, Rule};
use super::netlink::{Attributes, Command, Message};
use super::served::Served;
use super::{LEASE_TIME, MARK, TABLE_PREFIX};

const LEASE: &str = "lease";
const STEER: &str = "steer";
/// Network plugins add bits of their own above these.
const MARK_MASK: u32 = 0x7f;

const OWNED: u32 = 0x2;
const TIMEOUT_AND_DYNAMIC: u32 = 0x10 | 0x20;
/// What `nft` calls `inet_service`.
const PORT_TYPE: u32 = 13;
/// Expired elements count until the kernel collects them.
const LEASE_SIZE: u32 = 64;

pub struct Table {
    /// Where the heartbeat comes from. No two processes have the same, so it also names the table.
    pub heartbeat_port: u16,
    pub listen: SocketAddr,
    pub kubelet_port: u16,
}

impl Table {
    /// Steers nothing until the first heartbeat.
    pub fn create(&self, served: Served) -> Vec<Message> {
        let set =
            self.named().text(2, LEASE).number(3, TIMEOUT_AND_DYNAMIC).number(4, PORT_TYPE).number(5, 2);
        let set = set.nested(9, &Attributes::default().number(1, LEASE_SIZE)).number(10, 1);
        let heartbeat = Rule::udp().source_port(self.heartbeat_port).marked(MARK, MARK_MASK);
        let direct = Rule::tcp().destination_port(self.listen.port()).opening();
        let direct = self.own_address().into_iter().fold(direct, Rule::destination);
        let mut messages = vec![
            (Command::NewTable, self.named().number(2, OWNED)),
            (Command::NewSet, set),
            // Ahead of every firewall and of connection tracking, so that neither sees a heartbeat.
            self.chain("renew", libc::NF_INET_LOCAL_OUT, -450),
            self.rule("renew", heartbeat.keep_destination_port_in(LEASE, LEASE_TIME).discard()),
            self.chain("guard", libc::NF_INET_LOCAL_IN, 0),
            self.rule("guard", direct.reset()),
            // After destination NAT, so that a host port or a service on 10250 keeps its traffic.
            // The node's own connections come this way too, in from the loopback interface.
            self.chain(STEER, libc::NF_INET_PRE_ROUTING, 0),
        ];
        messages.extend(self.steer(served));
        messages
    }

    /// Replaces the rules that choose which connections come to us.
    pub fn steer(&self, served: Served) -> Vec<Message> {
        let ours = Rule::tcp().destination_port(self.kubelet_port).on_loopback().marked(MARK, MARK_MASK);
        let mut messages =
            vec![(Command::DeleteRules, self.named().text(2, STEER)), self.rule(STEER, ours.accept())];
        for family in [Family::V4, Family::V6].into_iter().filter(|family| self.listens_on(*family)) {
            let leased = Rule::tcp().destination_port_in(LEASE).opening();
            let chosen = match served {
                Served::One(address) if Family::of(address) == family => leased.destination(address),
                Served::All(only) if only.is_none_or(|only| only == family) => {
                    leased.family(family).destination_is_local()
                }
                Served::One(_) | Served::All(_) => continue,
            };
            messages
                .push(self.rule(STEER, chosen.deliver_to(family, self.own_address(), self.listen.port())));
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
        vec![(Command::DeleteElements, self.named().text(2, LEASE))]
    }

    fn listens_on(&self, family: Family) -> bool {
        Family::of(self.listen.ip()) == family || (self.listen.is_ipv6() && self.own_address().is_none())
    }

    fn own_address(&self) -> Option<IpAddr> {
        Some(self.listen.ip()).filter(|address| !address.is_unspecified())
    }

    fn chain(&self, name: &str, hook: i32, priority: i32) -> Message {
        let hook = Attributes::default().number(1, hook as u32).number(2, priority as u32);
        (Command::NewChain, self.named().text(3, name).nested(4, &hook).text(7, "filter"))
    }

    fn rule(&self, chain: &str, rule: Rule) -> Message {
        (Command::NewRule, self.named().text(2, chain).nested(4, &rule.0))
    }

    /// Every kind of message names its table first.
    fn named(&self) -> Attributes {
        Attributes::default().text(1, &format!("{TABLE_PREFIX}{}", self.heartbeat_port))
    }
}
