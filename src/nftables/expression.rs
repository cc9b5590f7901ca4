//! The few pieces of nftables' language that our rules are made of.
//!
//! Each attribute's number is its place in the expression's enum in `linux/netfilter/nf_tables.h`.

use std::net::IpAddr;

use super::netlink::Attributes;

/// On packets of our own that our rules must know. Setting a mark needs CAP_NET_ADMIN.
pub const MARK: u32 = 0x48;
/// Network plugins add bits of their own above these.
const MARK_MASK: u32 = 0x7f;

const REGISTER: u32 = libc::NFT_REG_1 as u32;
const SECOND_REGISTER: u32 = libc::NFT_REG_2 as u32;
const TRANSPORT_HEADER: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
const SOCKET_TRANSPARENT: u32 = 0;
const LOOPBACK_INDEX: u32 = 1;
const ROUTE_TYPE_LOCAL: u32 = 2;
const SYN: u8 = 0x02;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const SET_UPDATE: u32 = 1;
const SET_DELETE: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4 = 2,
    V6 = 10,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// Which of a packet's two addresses, or two ports, is meant.
#[derive(Clone, Copy)]
pub enum Party {
    Sender = 0,
    Receiver = 1,
}

/// Conditions, and then what to do with a packet that meets them all.
#[derive(Clone, Default)]
pub struct NftRule(pub Attributes);

impl NftRule {
    pub fn tcp() -> Self {
        Self::default().meta(libc::NFT_META_L4PROTO).equals(&[libc::IPPROTO_TCP as u8])
    }

    pub fn udp() -> Self {
        Self::default().meta(libc::NFT_META_L4PROTO).equals(&[libc::IPPROTO_UDP as u8])
    }

    pub fn family(self, family: Family) -> Self {
        self.meta(libc::NFT_META_NFPROTO).equals(&[family as u8])
    }

    pub fn on_loopback(self) -> Self {
        self.meta(libc::NFT_META_IIF).equals(&LOOPBACK_INDEX.to_ne_bytes())
    }

    pub fn leaving_by_loopback(self) -> Self {
        self.meta(libc::NFT_META_OIF).equals(&LOOPBACK_INDEX.to_ne_bytes())
    }

    pub fn sent_by_user(self, uid: u32) -> Self {
        self.meta(libc::NFT_META_SKUID).equals(&uid.to_ne_bytes())
    }

    pub fn bearing_our_mark(self) -> Self {
        self.meta(libc::NFT_META_MARK).masked(&MARK_MASK.to_ne_bytes()).equals(&MARK.to_ne_bytes())
    }

    pub fn bearing_any_mark(self) -> Self {
        self.meta(libc::NFT_META_MARK).compare(libc::NFT_CMP_NEQ, &[0; 4])
    }

    pub fn clear_mark(self) -> Self {
        let fields = Attributes::default().number(2, libc::NFT_META_MARK as u32).number(3, REGISTER);
        self.constant(REGISTER, &data(&[0; 4])).then("meta", fields)
    }

    /// This and the next two methods mean the interface by which the packet leaves.
    pub fn interface_in(self, set: &str) -> Self {
        self.meta(libc::NFT_META_OIF).lookup(set)
    }

    pub fn keep_interface_in(self, set: &str) -> Self {
        self.meta(libc::NFT_META_OIF).change_set(set, SET_UPDATE)
    }

    pub fn remove_interface_from(self, set: &str) -> Self {
        self.meta(libc::NFT_META_OIF).change_set(set, SET_DELETE)
    }

    pub fn source_port(self, port: u16) -> Self {
        self.load_source_port().equals(&port.to_be_bytes())
    }

    pub fn destination_port(self, port: u16) -> Self {
        self.load_destination_port().equals(&port.to_be_bytes())
    }

    pub fn destination_port_in(self, set: &str) -> Self {
        self.load_destination_port().lookup(set)
    }

    pub fn source_port_in(self, set: &str) -> Self {
        self.load_source_port().lookup(set)
    }

    pub fn keep_source_port_in(self, set: &str) -> Self {
        self.load_source_port().change_set(set, SET_UPDATE)
    }

    pub fn remove_source_port_from(self, set: &str) -> Self {
        self.load_source_port().change_set(set, SET_DELETE)
    }

    pub fn source_in(self, family: Family, set: &str) -> Self {
        self.load_address(family, Party::Sender).lookup(set)
    }

    /// This and the next two methods mean the party's address and port.
    pub fn party_in(self, family: Family, party: Party, set: &str) -> Self {
        self.load_party(family, party).lookup(set)
    }

    pub fn keep_party_in(self, family: Family, party: Party, set: &str) -> Self {
        self.load_party(family, party).change_set(set, SET_UPDATE)
    }

    pub fn remove_party_from(self, family: Family, party: Party, set: &str) -> Self {
        self.load_party(family, party).change_set(set, SET_DELETE)
    }

    /// A SYN that `tproxy` has handed to a listener. No other has a socket yet, and so none has an owner.
    pub fn given_to_a_socket(self) -> Self {
        self.meta(libc::NFT_META_SKUID).compare(libc::NFT_CMP_GTE, &[0; 4])
    }

    pub fn for_transparent_socket(self) -> Self {
        let key = Attributes::default().number(1, SOCKET_TRANSPARENT).number(2, REGISTER);
        self.then("socket", key).equals(&[1])
    }

    /// The first packet of a TCP connection.
    pub fn opening(self) -> Self {
        self.payload(TRANSPORT_HEADER, 13, 1).masked(&[SYN | ACK]).equals(&[SYN])
    }

    /// The second packet of a TCP connection.
    pub fn answering(self) -> Self {
        self.payload(TRANSPORT_HEADER, 13, 1).masked(&[SYN | ACK]).equals(&[SYN | ACK])
    }

    /// The last TCP segment of a write.
    pub fn pushing(self) -> Self {
        self.payload(TRANSPORT_HEADER, 13, 1).masked(&[PSH]).equals(&[PSH])
    }

    /// `offset` counts from the start of the TCP or UDP header. `bytes` are 16 at most.
    pub fn holding_at(self, offset: u32, bytes: &[u8]) -> Self {
        self.payload(TRANSPORT_HEADER, offset, bytes.len() as u32).equals(bytes)
    }

    /// Leaves the checksum as it is, which nobody checks on the loopback interface.
    pub fn overwrite_at(self, offset: u32, bytes: &[u8]) -> Self {
        let fields = Attributes::default().number(5, REGISTER).number(2, TRANSPORT_HEADER).number(3, offset);
        self.constant(REGISTER, &data(bytes)).then("payload", fields.number(4, bytes.len() as u32))
    }

    /// Sends the first `len` bytes of the packet to the owner of a log group, without batching.
    pub fn copy_to_log(self, group: u16, prefix: &str, len: u32) -> Self {
        let fields = Attributes::default().bytes(1, &group.to_be_bytes()).text(2, prefix).number(3, len);
        self.then("log", fields.bytes(4, &1_u16.to_be_bytes()))
    }

    pub fn keep_ports_in(self, set: &str) -> Self {
        self.load_ports().change_set(set, SET_UPDATE)
    }

    /// Matches only if the ports were in the set.
    pub fn take_ports_from(self, set: &str) -> Self {
        self.load_ports().lookup(set).load_ports().change_set(set, SET_DELETE)
    }

    pub fn destination(self, address: IpAddr) -> Self {
        let family = Family::of(address);
        self.family(family).load_address(family, Party::Receiver).equals(&octets(address))
    }

    pub fn destination_is_local(self) -> Self {
        let (address_type, of_destination) = (3, 2);
        let lookup =
            Attributes::default().number(1, REGISTER).number(2, address_type).number(3, of_destination);
        self.then("fib", lookup).equals(&ROUTE_TYPE_LOCAL.to_ne_bytes())
    }

    /// Under the packet's mark, no route leads out to its source.
    pub fn mark_hides_source(self) -> Self {
        let (interface, of_source, with_mark) = (1, 0x1, 0x4);
        let lookup = Attributes::default().number(1, REGISTER).number(2, interface);
        self.then("fib", lookup.number(3, of_source | with_mark)).equals(&[0; 4])
    }

    /// Starts the set's timeout afresh.
    pub fn keep_destination_port_in(self, set: &str) -> Self {
        self.load_destination_port().change_set(set, SET_UPDATE)
    }

    /// Gives the packet, unchanged, to the transparent socket that listens there.
    pub fn deliver_to(self, family: Family, address: Option<IpAddr>, port: u16) -> Self {
        let fields = Attributes::default().number(1, family as u32).number(3, REGISTER);
        let rule = self.constant(REGISTER, &data(&port.to_be_bytes()));
        match address {
            Some(address) => rule
                .constant(SECOND_REGISTER, &data(&octets(address)))
                .then("tproxy", fields.number(2, SECOND_REGISTER)),
            None => rule.then("tproxy", fields),
        }
    }

    pub fn reset(self) -> Self {
        self.then("reject", Attributes::default().number(1, 1))
    }

    pub fn accept(self) -> Self {
        self.verdict(Attributes::default().number(1, libc::NF_ACCEPT as u32))
    }

    pub fn discard(self) -> Self {
        self.verdict(Attributes::default().number(1, libc::NF_DROP as u32))
    }

    pub fn go_to(self, chain: &str) -> Self {
        self.verdict(Attributes::default().number(1, libc::NFT_GOTO as u32).text(2, chain))
    }

    fn verdict(self, verdict: Attributes) -> Self {
        self.constant(libc::NFT_REG_VERDICT as u32, &Attributes::default().nested(2, &verdict))
    }

    fn lookup(self, set: &str) -> Self {
        self.then("lookup", Attributes::default().text(1, set).number(2, REGISTER))
    }

    fn change_set(self, set: &str, operation: u32) -> Self {
        self.then("dynset", Attributes::default().text(1, set).number(3, operation).number(4, REGISTER))
    }

    fn load_ports(self) -> Self {
        // The second part of a concatenated key goes into bytes 4 to 7 of the register.
        self.payload(TRANSPORT_HEADER, 0, 2).payload_into(libc::NFT_REG32_01 as u32, TRANSPORT_HEADER, 2, 2)
    }

    /// The rule must have checked the family.
    fn load_address(self, family: Family, party: Party) -> Self {
        let (source, len) = if family == Family::V4 { (12, 4) } else { (8, 16) };
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER as u32, source + party as u32 * len, len)
    }

    fn load_party(self, family: Family, party: Party) -> Self {
        let after_address = if family == Family::V4 { libc::NFT_REG32_01 as u32 } else { SECOND_REGISTER };
        self.load_address(family, party).payload_into(after_address, TRANSPORT_HEADER, party as u32 * 2, 2)
    }

    fn load_source_port(self) -> Self {
        self.payload(TRANSPORT_HEADER, 0, 2)
    }

    fn load_destination_port(self) -> Self {
        self.payload(TRANSPORT_HEADER, 2, 2)
    }

    fn meta(self, key: i32) -> Self {
        self.then("meta", Attributes::default().number(1, REGISTER).number(2, key as u32))
    }

    fn payload(self, header: u32, offset: u32, len: u32) -> Self {
        self.payload_into(REGISTER, header, offset, len)
    }

    fn payload_into(self, register: u32, header: u32, offset: u32, len: u32) -> Self {
        self.then(
            "payload",
            Attributes::default().number(1, register).number(2, header).number(3, offset).number(4, len),
        )
    }

    fn masked(self, mask: &[u8]) -> Self {
        let fields =
            Attributes::default().number(1, REGISTER).number(2, REGISTER).number(3, mask.len() as u32);
        self.then("bitwise", fields.nested(4, &data(mask)).nested(5, &data(&vec![0; mask.len()])))
    }

    fn equals(self, value: &[u8]) -> Self {
        self.compare(libc::NFT_CMP_EQ, value)
    }

    fn compare(self, operator: i32, value: &[u8]) -> Self {
        let fields = Attributes::default().number(1, REGISTER).number(2, operator as u32);
        self.then("cmp", fields.nested(3, &data(value)))
    }

    fn constant(self, register: u32, value: &Attributes) -> Self {
        self.then("immediate", Attributes::default().number(1, register).nested(2, value))
    }

    fn then(self, name: &str, fields: Attributes) -> Self {
        Self(self.0.nested(1, &Attributes::default().text(1, name).nested(2, &fields)))
    }
}

pub(super) fn data(value: &[u8]) -> Attributes {
    Attributes::default().bytes(1, value)
}

pub(super) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
