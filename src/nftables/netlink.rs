//! Sends transactions to nftables. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

const HEADER_LEN: usize = 16;
/// The kernel puts no more than this into one part of a listing.
const MAX_REPLY: usize = 32 << 10;
const NESTED: u16 = 1 << 15;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NFTABLES: u16 = 10;
const FAMILY_INET: u8 = 1;
const REQUEST: u16 = 0x1;
const DUMP: u16 = 0x300;
const CREATE: u16 = 0x400;
const APPEND: u16 = 0x800;

#[derive(Clone, Copy)]
pub enum Operation {
    NewTable = 0,
    DeleteTable = 2,
    NewChain = 3,
    NewRule = 6,
    NewSet = 9,
    NewElements = 12,
    /// Of a whole set, when no element is named.
    DeleteElements = 14,
}

#[derive(Clone, Copy)]
pub enum NetlinkListing {
    Tables = 1,
    Rules = 7,
}

pub type Message = (Operation, Attributes);

#[derive(Clone, Default, PartialEq, Eq)]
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

    pub fn first_text(&self) -> Option<&str> {
        std::ffi::CStr::from_bytes_until_nul(self.0.get(4..)?).ok()?.to_str().ok()
    }
}

pub struct Netfilter(pub(super) OwnedFd);

impl Netfilter {
    pub fn open() -> io::Result<Self> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::NETFILTER));
        Ok(Self(socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    /// Applies all of the messages or none.
    pub fn commit(&self, messages: &[Message]) -> io::Result<()> {
        let mut batch = frame(BATCH_BEGIN, 0, (0, NFTABLES), &[]);
        for (operation, attributes) in messages {
            let flags = match operation {
                Operation::NewTable | Operation::NewChain | Operation::NewSet | Operation::NewElements => {
                    CREATE
                }
                Operation::NewRule => CREATE | APPEND,
                Operation::DeleteTable | Operation::DeleteElements => 0,
            };
            batch.extend(frame(NFTABLES << 8 | *operation as u16, flags, (FAMILY_INET, 0), &attributes.0));
        }
        batch.extend(frame(BATCH_END, 0, (0, NFTABLES), &[]));
        send(&self.0, &batch, SendFlags::empty())?;
        self.first_error()
    }

    /// Sends one message, outside any transaction, about the resource with this number.
    pub(super) fn request(&self, kind: u16, resource: u16, attributes: &Attributes) -> io::Result<()> {
        send(&self.0, &frame(kind, 0, (0, resource), &attributes.0), SendFlags::empty())?;
        self.first_error()
    }

    /// The `inet` family's objects of one kind that match `filter`.
    pub(super) fn list(&self, listing: NetlinkListing, filter: &Attributes) -> io::Result<Vec<Attributes>> {
        let question = frame(NFTABLES << 8 | listing as u16, DUMP, (FAMILY_INET, 0), &filter.0);
        send(&self.0, &question, SendFlags::empty())?;
        let (mut found, mut reply) = (Vec::new(), vec![0; MAX_REPLY]);
        loop {
            // The kernel makes each part while we ask for it, so there is nothing to wait for.
            let (len, _) = recv(&self.0, &mut reply[..], RecvFlags::DONTWAIT)?;
            for (kind, start, attributes) in messages(&reply[..len]) {
                match (kind, i32::from_ne_bytes(start)) {
                    (DONE | ERROR, 0) => return Ok(found),
                    (DONE | ERROR, code) => return Err(io::Error::from_raw_os_error(-code)),
                    _ => found.push(Attributes(attributes.into())),
                }
            }
        }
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

/// Each message of one datagram: its kind, the four bytes after its header, and its attributes.
pub(super) fn messages(mut rest: &[u8]) -> impl Iterator<Item = (u16, [u8; 4], &[u8])> {
    std::iter::from_fn(move || {
        let [a, b, c, d, kind_0, kind_1] = *rest.first_chunk()?;
        let len = u32::from_ne_bytes([a, b, c, d]) as usize;
        let (start, attributes) = rest.get(HEADER_LEN..len)?.split_first_chunk()?;
        rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([kind_0, kind_1]), *start, attributes))
    })
}

fn frame(kind: u16, flags: u16, (family, resource): (u8, u16), attributes: &[u8]) -> Vec<u8> {
    let len = (HEADER_LEN + 4 + attributes.len()) as u32;
    let (flags, sequence_and_port) = (flags | REQUEST, [0; 8]);
    let header =
        [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &sequence_and_port].concat();
    [&header[..], &[family, 0], &resource.to_be_bytes(), attributes].concat()
}
