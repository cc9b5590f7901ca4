//! Our table. With the default ports and a kubelet on every address, `nft` would write it much like this. What
//! ends in 4 has a twin for IPv6, and `ours` stands for `meta mark & 0x7f == 0x48`.
//!
//! ```text
//! table inet hangup_N {
//!     chain renew { hook output, first
//!         udp sport N ours update @lease { udp dport } drop
//!         tcp dport 10250 oif lo syn delete @dialled { tcp sport }
//!         tcp dport 10250 oif lo syn ours update @dialled { tcp sport } tcp dport @lease log dialled }
//!     chain hear { hook prerouting, first
//!         tcp dport 10250 psh tcp sport . tcp dport @silent delete @silent { tcp sport . tcp dport } log spoke }
//!     chain unmark { hook prerouting
//!         tcp dport 10250 meta mark != 0 fib daddr type local socket transparent 1
//!             fib saddr . mark oif 0 meta mark set 0 }
//!     chain steer { hook prerouting
//!         tcp dport 10250 iif lo ours accept
//!         tcp dport 10250 iif lo tcp sport @dialled accept
//!         tcp dport @lease fib daddr type local goto deliver4 }
//!     chain deliver4 {
//!         ip saddr @spared4 accept
//!         syn ip saddr . tcp sport @unanswered4 log repeated accept
//!         syn update @unanswered4 { ip saddr . tcp sport } update @silent { tcp sport . tcp dport } log steered
//!         tproxy ip to :10260 }
//!     chain answer { hook postrouting
//!         tcp sport 10250 syn,ack ip daddr . tcp dport @unanswered4 delete @unanswered4 { .. } log answered }
//!     chain refuse { hook input
//!         tcp dport 10260 syn meta skuid >= 0 accept
//!         tcp dport 10260 syn socket transparent 1 reject with tcp reset }
//!
//!     chain withhold { hook output, last; only in a trial
//!         tcp sport @lease syn,ack socket transparent 1 tcp dport set 9 }
//!     chain reach { hook input, last; only in a trial
//!         tcp dport @lease syn socket transparent 1 log reached }
//! }
//! ```

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::handshakes::FOLLOWED_FOR;
use super::kubelet_addresses::Served;
use super::sighting::{COPY_LEN, Waypoint};
use super::standing::Steering;
use crate::nftables::{Family, Key, Message, NftRule, Party, TableName};

/// While the kubelet's port is in this set, connections are steered to us.
const LEASE: &str = "lease";
const LEASE_TIME: Duration = Duration::from_secs(1);
/// The source ports of our own latest connections to the kubelet.
const DIALLED: &str = "dialled";
/// The ports of steered connections that have sent no data yet.
const SILENT: &str = "silent";
/// Callers whose steered SYN has had no answer.
const UNANSWERED: &str = "unanswered";
/// Addresses that are left to the kubelet.
const SPARED: &str = "spared";
const SPARED_FOR: Duration = Duration::from_secs(60 * 60);
const MAX_SPARED: u32 = 1024;
const MAX_HANDSHAKES: u32 = 65_535;

const RENEW: &str = "renew";
const HEAR: &str = "hear";
const UNMARK: &str = "unmark";
const STEER: &str = "steer";
const DELIVER: &str = "deliver";
const ANSWER: &str = "answer";
const REFUSE: &str = "refuse";
const WITHHOLD: &str = "withhold";
const REACH: &str = "reach";

/// Priorities that lie outside those of every firewall, and of connection tracking.
const FIRST: i32 = -1_000_000;
const LAST: i32 = 1_000_000;
const DISCARD_PORT: u16 = 9;

const SET_SIZE: u32 = 64;

/// The redirect's tables have no word for their job, only the heartbeat's port.
pub const JOB: &str = "";

pub struct RedirectTable {
    /// Its number is the heartbeat's source port, which no two processes share.
    pub name: TableName,
    pub listen: SocketAddr,
    pub kubelet_port: u16,
    /// Where the rules report to, if the kernel can do that.
    pub log_group: Option<u16>,
}

impl RedirectTable {
    /// Takes the place of whatever has this table's name. It steers nothing until the next heartbeat.
    pub fn replace(&self, served: Served, steering: Steering) -> Vec<Message> {
        let name = self.name;
        let heartbeat = NftRule::udp().source_port(name.number).bearing_our_mark();
        let dial = self.to_kubelet().leaving_by_loopback().opening();
        let own_dial = dial.clone().bearing_our_mark().keep_source_port_in(DIALLED);
        let from_the_node = self.to_kubelet().on_loopback();
        let mut messages = name.renew();
        messages.extend([
            name.timed_set(1, LEASE, Key::Port, LEASE_TIME, SET_SIZE),
            name.timed_set(2, DIALLED, Key::Port, FOLLOWED_FOR, MAX_HANDSHAKES),
            name.timed_set(3, SILENT, Key::PortPair, FOLLOWED_FOR, MAX_HANDSHAKES),
            name.hooked_chain(RENEW, libc::NF_INET_LOCAL_OUT, FIRST),
            name.rule(RENEW, heartbeat.clone().keep_destination_port_in(LEASE)),
            name.rule(RENEW, heartbeat.discard()),
            // Later rules may overwrite our mark, so its port also tells a connection for ours.
            name.rule(RENEW, dial.remove_source_port_from(DIALLED)),
            name.rule(RENEW, self.report(own_dial.destination_port_in(LEASE), Waypoint::Dialled)),
            name.hooked_chain(HEAR, libc::NF_INET_PRE_ROUTING, FIRST),
            name.rule(
                HEAR,
                self.report(self.to_kubelet().pushing().take_ports_from(SILENT), Waypoint::Spoke),
            ),
            // After the firewall, and before source NAT.
            name.hooked_chain(ANSWER, libc::NF_INET_POST_ROUTING, 99),
            // After destination NAT, so that a host port or a service on 10250 keeps its traffic.
            // The node's own connections come this way too, in from the loopback interface.
            name.hooked_chain(STEER, libc::NF_INET_PRE_ROUTING, 0),
            name.rule(STEER, from_the_node.clone().bearing_our_mark().accept()),
            name.rule(STEER, from_the_node.clone().source_port_in(DIALLED).accept()),
        ]);
        if steering == (Steering::Trial { within_host: false }) {
            messages.push(name.rule(STEER, from_the_node.accept()));
        }
        for family in [Family::V4, Family::V6].into_iter().filter(|family| self.listens_on(*family)) {
            messages.extend(self.steer(served, family));
        }
        messages
    }

    /// The rules that need `nft_socket`, without which the others still work.
    pub fn socket_rules(&self, steering: Steering) -> Vec<Message> {
        let name = self.name;
        let direct = NftRule::tcp().destination_port(self.listen.port()).opening();
        let direct = self.own_address().into_iter().fold(direct, NftRule::destination);
        let marked = self.to_kubelet().bearing_any_mark().destination_is_local().for_transparent_socket();
        let mut messages = vec![
            // Other proxies mark the packets of every transparent socket, for a table in which all is local.
            // Under `src_valid_mark` the kernel then takes the source for forged.
            name.hooked_chain(UNMARK, libc::NF_INET_PRE_ROUTING, -1),
            name.rule(UNMARK, marked.mark_hides_source().clear_mark()),
            // Our own port looks closed, as on a stock node. Others may use the same number, so this comes after
            // IPVS, which takes a Service's packets from this hook at priority 98.
            name.hooked_chain(REFUSE, libc::NF_INET_LOCAL_IN, 200),
            // Somebody's transparent proxy has claimed this one.
            name.rule(REFUSE, direct.clone().given_to_a_socket().accept()),
            name.rule(REFUSE, direct.for_transparent_socket().reset()),
        ];
        if steering != Steering::Full {
            let answer = NftRule::tcp().source_port_in(LEASE).answering().for_transparent_socket();
            let syn = NftRule::tcp().destination_port_in(LEASE).opening().for_transparent_socket();
            messages.extend([
                // The SYN-ACK is misaddressed, because the kernel gives up a half-open socket whose answer is dropped.
                name.hooked_chain(WITHHOLD, libc::NF_INET_LOCAL_OUT, LAST),
                name.rule(WITHHOLD, answer.overwrite_at(2, &DISCARD_PORT.to_be_bytes())),
                name.hooked_chain(REACH, libc::NF_INET_LOCAL_IN, LAST),
                name.rule(REACH, self.report(syn, Waypoint::Reached)),
            ]);
        }
        messages
    }

    /// Not only the SYN is steered: under SYN cookies the kernel first learns of a connection from a later
    /// packet. `tproxy` leaves alone a packet of a connection that the kubelet already has.
    fn steer(&self, served: Served, family: Family) -> Vec<Message> {
        let leased = NftRule::tcp().destination_port_in(LEASE);
        let chosen = match served {
            Served::One(address) if Family::of(address) == family => leased.destination(address),
            Served::All(only) if only.is_none_or(|only| only == family) => {
                leased.family(family).destination_is_local()
            }
            Served::One(_) | Served::All(_) => return Vec::new(),
        };
        let [deliver, unanswered, spared] =
            &[DELIVER, UNANSWERED, SPARED].map(|word| named_for(family, word));
        let (name, id, tcp) = (self.name, 10 * family as u32, NftRule::tcp().family(family));
        let repeat = tcp.clone().opening().party_in(family, Party::Sender, unanswered);
        let first =
            tcp.clone().opening().keep_party_in(family, Party::Sender, unanswered).keep_ports_in(SILENT);
        let answer = (tcp.clone().source_port(self.kubelet_port).answering())
            .party_in(family, Party::Receiver, unanswered)
            .remove_party_from(family, Party::Receiver, unanswered);
        vec![
            name.timed_set(id, unanswered, Key::AddressAndPort(family), FOLLOWED_FOR, MAX_HANDSHAKES),
            name.timed_set(id + 1, spared, Key::Address(family), SPARED_FOR, MAX_SPARED),
            name.chain(deliver),
            name.rule(deliver, tcp.clone().source_in(family, spared).accept()),
            // If steering is what lost the first SYN, the caller loses only a second.
            name.rule(deliver, self.report(repeat, Waypoint::Repeated).accept()),
            name.rule(deliver, self.report(first, Waypoint::Steered)),
            name.rule(deliver, NftRule::tcp().deliver_to(family, self.own_address(), self.listen.port())),
            name.rule(ANSWER, self.report(answer, Waypoint::Answered)),
            name.rule(STEER, chosen.go_to(deliver)),
        ]
    }

    pub fn spare(&self, caller: IpAddr) -> Message {
        self.name.add_address(&named_for(Family::of(caller), SPARED), caller)
    }

    fn to_kubelet(&self) -> NftRule {
        NftRule::tcp().destination_port(self.kubelet_port)
    }

    fn report(&self, rule: NftRule, at: Waypoint) -> NftRule {
        self.log_group.into_iter().fold(rule, |rule, group| rule.copy_to_log(group, at.label(), COPY_LEN))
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

fn named_for(family: Family, word: &str) -> String {
    format!("{word}{}", if family == Family::V4 { 4 } else { 6 })
}
