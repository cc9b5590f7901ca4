//! Sends transactions to nftables. The numbers are those of `linux/netfilter/nf_tables.h`.
//!
//! We speak netlink ourselves because a table dies with the socket that made it, and that socket
//! must be this process's, not that of an `nft` which has exited.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

const HEADER_LEN: usize = 16;
const NESTED: u16 = 1 << 15;
const ERROR: u16 = 2;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NFTABLES: u16 = 10;
const FAMILY_INET: u8 = 1;
const REQUEST: u16 = 0x1;
const EXCLUSIVE: u16 = 0x200;
const CREATE: u16 = 0x400;
const APPEND: u16 = 0x800;

#[derive(Clone, Copy)]
pub enum Command {
    NewTable = 0,
    NewChain = 3,
    NewRule = 6,
    /// Of a whole chain, when no rule is named.
    DeleteRules = 8,
    NewSet = 9,
    /// Of a whole set, when no element is named.
    DeleteElements = 14,
}

pub type Message = (Command, Attributes);

#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn nested(self, kind: u16, inner: &Self) -> Self {
        self.bytes(kind | NESTED, &inner.0)
    }
}

pub struct Netfilter(OwnedFd);

impl Netfilter {
    pub fn open() -> io::Result<Self> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::NETFILTER));
        Ok(Self(socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    /// Applies all of the messages or none.
    pub fn commit(&self, messages: &[Message]) -> io::Result<()> {
        let mut batch = frame(BATCH_BEGIN, 0, (0, NFTABLES), &[]);
        for (command, attributes) in messages {
            let flags = match command {
                Command::NewTable | Command::NewChain | Command::NewSet => CREATE | EXCLUSIVE,
                Command::NewRule => CREATE | APPEND,
                Command::DeleteRules | Command::DeleteElements => 0,
            };
            batch.extend(frame(NFTABLES << 8 | *command as u16, flags, (FAMILY_INET, 0), &attributes.0));
        }
        batch.extend(frame(BATCH_END, 0, (0, NFTABLES), &[]));
        send(&self.0, &batch, SendFlags::empty())?;
        self.first_error()
    }

    /// The kernel has done its work when `send` returns, and answers only with errors.
    fn first_error(&self) -> io::Result<()> {
        let mut result = Ok(());
        loop {
            let mut reply = [0; HEADER_LEN + 4];
            match recv(&self.0, &mut reply, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => return result,
                received => received?,
            };
            let [_, _, _, _, kind_0, kind_1, .., a, b, c, d] = reply;
            let code = i32::from_ne_bytes([a, b, c, d]);
            if u16::from_ne_bytes([kind_0, kind_1]) == ERROR && code != 0 {
                result = result.and(Err(io::Error::from_raw_os_error(-code)));
            }
        }
    }
}

fn frame(kind: u16, flags: u16, (family, resource): (u8, u16), attributes: &[u8]) -> Vec<u8> {
    let len = (HEADER_LEN + 4 + attributes.len()) as u32;
    let (flags, sequence_and_port) = (flags | REQUEST, [0; 8]);
    let header =
        [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &sequence_and_port].concat();
    [&header[..], &[family, 0], &resource.to_be_bytes(), attributes].concat()
}
