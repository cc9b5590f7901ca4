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

use super::expression::{Family, Rule};
use super::netlink::{Attributes, Command, Message};
use super::served::Served;
use super::{MARK, RESET_IF_HUNG, TABLE_PREFIX, heartbeat};

/// A set that holds the kubelet's port for this long after a heartbeat.
type Timer = (&'static str, Duration);

/// While this runs, connections are steered to us.
const LEASE: Timer = ("lease", Duration::from_secs(1));
/// Between the ends of these two, every hangup on the node has hung. Any hangup's heartbeat renews them, so
/// that a dead one's table spares its successor's connections.
const ALIVE: Timer = ("alive", Duration::from_secs(5));
const RECENT: Timer = ("recent", Duration::from_secs(60));

const STEER: &str = "steer";
/// Network plugins add bits of their own above these.
const MARK_MASK: u32 = 0x7f;

const TIMEOUT_AND_DYNAMIC: u32 = 0x10 | 0x20;
/// What `nft` calls `inet_service`.
const PORT_TYPE: u32 = 13;
/// Expired elements count until the kernel collects them.
const SET_SIZE: u32 = 64;

pub struct Table {
    /// Where the heartbeat comes from. No two processes have the same, so it also names the table.
    pub heartbeat_port: u16,
    pub listen: SocketAddr,
    pub kubelet_port: u16,
}

impl Table {
    /// Takes the place of whatever has this table's name. It steers nothing until the next heartbeat.
    pub fn replace(&self, served: Served) -> Vec<Message> {
        let anyones = Rule::udp().destination_port(self.kubelet_port).marked(MARK, MARK_MASK);
        let own = Rule::udp().source_port(self.heartbeat_port).marked(MARK, MARK_MASK);
        let mut messages = remove(self.heartbeat_port);
        messages.push((Command::NewTable, self.named()));
        messages.extend((1..).zip([LEASE, ALIVE, RECENT]).map(|(id, timer)| self.set(id, timer)));
        messages.extend([
            // Ahead of every firewall and of connection tracking, so that neither sees a heartbeat.
            self.chain("renew", libc::NF_INET_LOCAL_OUT, -451),
            self.rule("renew", anyones.keep_destination_port_in(ALIVE.0).keep_destination_port_in(RECENT.0)),
            self.rule("renew", own.clone().carrying(heartbeat::STEER).keep_destination_port_in(LEASE.0)),
            self.chain("swallow", libc::NF_INET_LOCAL_OUT, -450),
            self.rule("swallow", own.discard()),
            // After destination NAT, so that a host port or a service on 10250 keeps its traffic.
            // The node's own connections come this way too, in from the loopback interface.
            self.chain(STEER, libc::NF_INET_PRE_ROUTING, 0),
        ]);
        messages.extend(self.steer(served));
        messages
    }

    /// The rules that spare callers a wait. The redirect is safe without them.
    pub fn add_resets(&self) -> Vec<Message> {
        let direct = Rule::tcp().destination_port(self.listen.port()).opening();
        let direct = self.own_address().into_iter().fold(direct, Rule::destination);
        let hung = Rule::tcp().destination_port_in(RECENT.0).destination_port_not_in(ALIVE.0);
        vec![
            self.chain("resets", libc::NF_INET_LOCAL_IN, 0),
            self.rule("resets", direct.for_transparent_socket().reset()),
            self.rule("resets", hung.for_socket_marked(RESET_IF_HUNG).reset()),
        ]
    }

    /// Not only the SYN is steered: under SYN cookies the kernel first learns of a connection from a later
    /// packet. `tproxy` leaves alone a packet of a connection that the kubelet already has.
    fn steer(&self, served: Served) -> Vec<Message> {
        let ours = Rule::tcp().destination_port(self.kubelet_port).on_loopback().marked(MARK, MARK_MASK);
        let mut messages = vec![self.rule(STEER, ours.accept())];
        for family in [Family::V4, Family::V6].into_iter().filter(|family| self.listens_on(*family)) {
            let leased = Rule::tcp().destination_port_in(LEASE.0);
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
        vec![(Command::DeleteElements, self.named().text(2, LEASE.0))]
    }

    fn listens_on(&self, family: Family) -> bool {
        Family::of(self.listen.ip()) == family || (self.listen.is_ipv6() && self.own_address().is_none())
    }

    fn own_address(&self) -> Option<IpAddr> {
        Some(self.listen.ip()).filter(|address| !address.is_unspecified())
    }

    fn set(&self, id: u32, (name, time): Timer) -> Message {
        let set = self.named().text(2, name).number(3, TIMEOUT_AND_DYNAMIC).number(4, PORT_TYPE).number(5, 2);
        let set = set.nested(9, &Attributes::default().number(1, SET_SIZE)).number(10, id);
        (Command::NewSet, set.bytes(11, &(time.as_millis() as u64).to_be_bytes()))
    }

    fn chain(&self, name: &str, hook: i32, priority: i32) -> Message {
        let hook = Attributes::default().number(1, hook as u32).number(2, priority as u32);
        (Command::NewChain, self.named().text(3, name).nested(4, &hook).text(7, "filter"))
    }

    fn rule(&self, chain: &str, rule: Rule) -> Message {
        (Command::NewRule, self.named().text(2, chain).nested(4, &rule.0))
    }

    pub fn named(&self) -> Attributes {
        named(self.heartbeat_port)
    }
}

/// Removes a table. Making it first lets that succeed whether or not it is there.
pub fn remove(heartbeat_port: u16) -> Vec<Message> {
    vec![(Command::NewTable, named(heartbeat_port)), (Command::DeleteTable, named(heartbeat_port))]
}

/// `None` for a table that is no hangup's.
pub fn heartbeat_port(table: &Attributes) -> Option<u16> {
    let name = table.first_text()?;
    let port = name.strip_prefix(TABLE_PREFIX)?.parse().ok()?;
    (named(port).first_text() == Some(name) && port != 0).then_some(port)
}

/// Every kind of message names its table first.
fn named(heartbeat_port: u16) -> Attributes {
    Attributes::default().text(1, &format!("{TABLE_PREFIX}{heartbeat_port}"))
}
