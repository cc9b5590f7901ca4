//! The messages that make and remove one of our tables, and what it holds.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use super::expression::{Family, NftRule, data, octets};
use super::netlink::{Attributes, Message, Netfilter, NetlinkListing, Operation};

pub const TABLE_PREFIX: &str = "hangup_";

/// Rules can add to such a set without the flag `dynamic`. nft leaves that flag out of its JSON, and a saved
/// ruleset whose set has other flags than the live one fails to restore as a whole.
const WITH_TIMEOUT: u32 = 0x10;
/// What `nft` calls `ipv4_addr`, `ipv6_addr`, `inet_service` and `iface_index`.
const IPV4_TYPE: u32 = 7;
const IPV6_TYPE: u32 = 8;
const PORT_TYPE: u32 = 13;
const INTERFACE_TYPE: u32 = 20;
/// `nft` gives each part of a concatenated type this many bits.
const TYPE_BITS: u32 = 6;

/// `hangup_`, a word for the table's job, and a number that only one live process can hold.
#[derive(Clone, Copy)]
pub struct TableName {
    pub job: &'static str,
    pub number: u16,
}

/// What a set holds.
#[derive(Clone, Copy)]
pub enum Key {
    Port,
    PortPair,
    Interface,
    Address(Family),
    AddressAndPort(Family),
}

impl TableName {
    /// The tables of this job that the kernel has, whoever made them.
    pub fn existing(netfilter: &Netfilter, job: &'static str) -> io::Result<Vec<Self>> {
        let parse = |listed: &Attributes| {
            let name = listed.first_text()?;
            let table =
                Self { job, number: name.strip_prefix(TABLE_PREFIX)?.strip_prefix(job)?.parse().ok()? };
            (table.named().first_text() == Some(name) && table.number != 0).then_some(table)
        };
        Ok(netfilter.list(NetlinkListing::Tables, &Attributes::default())?.iter().filter_map(parse).collect())
    }

    /// The table's rules as the kernel lists them, which shows whether another tool has changed it.
    pub fn rules(self, netfilter: &Netfilter) -> io::Result<Vec<Attributes>> {
        netfilter.list(NetlinkListing::Rules, &self.named())
    }

    /// Making the table first lets its removal succeed whether or not it is there.
    pub fn remove(self) -> Vec<Message> {
        vec![(Operation::NewTable, self.named()), (Operation::DeleteTable, self.named())]
    }

    /// An empty table, in place of whatever has its name.
    pub fn renew(self) -> Vec<Message> {
        [self.remove(), vec![(Operation::NewTable, self.named())]].concat()
    }

    /// A set that rules add to. `id` must differ among the sets of one transaction, and expired elements
    /// count towards `size` until the kernel collects them.
    pub fn timed_set(self, id: u32, name: &str, key: Key, timeout: Duration, size: u32) -> Message {
        let (key_type, key_len) = match key {
            Key::Port => (PORT_TYPE, 2),
            Key::PortPair => (PORT_TYPE << TYPE_BITS | PORT_TYPE, 8),
            Key::Interface => (INTERFACE_TYPE, 4),
            Key::Address(Family::V4) => (IPV4_TYPE, 4),
            Key::Address(Family::V6) => (IPV6_TYPE, 16),
            Key::AddressAndPort(Family::V4) => (IPV4_TYPE << TYPE_BITS | PORT_TYPE, 8),
            Key::AddressAndPort(Family::V6) => (IPV6_TYPE << TYPE_BITS | PORT_TYPE, 20),
        };
        let set = self.named().text(2, name).number(3, WITH_TIMEOUT).number(4, key_type).number(5, key_len);
        let set = set.nested(9, &Attributes::default().number(1, size)).number(10, id);
        (Operation::NewSet, set.bytes(11, &(timeout.as_millis() as u64).to_be_bytes()))
    }

    pub fn add_address(self, set: &str, address: IpAddr) -> Message {
        let element = Attributes::default().nested(1, &data(&octets(address)));
        (
            Operation::NewElements,
            self.named().text(2, set).nested(3, &Attributes::default().nested(1, &element)),
        )
    }

    pub fn empty_set(self, name: &str) -> Message {
        (Operation::DeleteElements, self.named().text(2, name))
    }

    /// A chain that only other rules lead to.
    pub fn chain(self, name: &str) -> Message {
        (Operation::NewChain, self.named().text(3, name))
    }

    pub fn hooked_chain(self, name: &str, hook: i32, priority: i32) -> Message {
        let hook = Attributes::default().number(1, hook as u32).number(2, priority as u32);
        (Operation::NewChain, self.named().text(3, name).nested(4, &hook).text(7, "filter"))
    }

    pub fn rule(self, chain: &str, rule: NftRule) -> Message {
        (Operation::NewRule, self.named().text(2, chain).nested(4, &rule.0))
    }

    /// Every kind of message names its table first.
    fn named(self) -> Attributes {
        Attributes::default().text(1, &format!("{TABLE_PREFIX}{}{}", self.job, self.number))
    }
}
