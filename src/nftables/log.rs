//! Receives the packets that a rule copies with `log group N`. The numbers are those of
//! `linux/netfilter/nfnetlink_log.h`.

use std::io;
use std::ops::Range;

use netlink_packet_core::{NLA_TYPE_MASK, NlasIterator};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{RecvFlags, recvfrom, sockopt};

use super::netlink::{Attributes, Netfilter, messages};

const PACKET: u16 = 4 << 8;
const CONFIG: u16 = PACKET | 1;
const CONFIG_COMMAND: u16 = 1;
const BIND: u8 = 1;
const PAYLOAD: u16 = 9;
const PREFIX: u16 = 10;
const MAX_MESSAGE: usize = 8 << 10;
/// More than any of our queues holds, so only a flood that keeps up with the reading gets this far.
const MAX_READS: usize = 16_384;

/// A group has one owner at a time, and is free again once this is dropped.
pub struct LogGroup {
    netfilter: Netfilter,
    pub number: u16,
}

impl LogGroup {
    /// Fails with `EPERM` both without CAP_NET_ADMIN and for a group that has an owner.
    pub fn bind(number: u16) -> io::Result<Self> {
        let netfilter = Netfilter::open()?;
        netfilter.request(CONFIG, number, &Attributes::default().bytes(CONFIG_COMMAND, &[BIND]))?;
        Ok(Self { netfilter, number })
    }

    pub fn bind_first_free(numbers: Range<u16>) -> io::Result<Self> {
        let first = Self::bind(numbers.start);
        numbers.skip(1).fold(first, |found, number| found.or_else(|_| Self::bind(number)))
    }

    /// Lets the kernel queue this many bytes, its own overhead included.
    pub fn set_queue_size(&self, bytes: usize) -> io::Result<()> {
        Ok(sockopt::set_socket_recv_buffer_size_force(&self.netfilter.0, bytes)?)
    }

    /// Gives `each` the rule's prefix and the packet, from its IP header on, for all that wait. It never blocks.
    /// Returns false if some may be missing.
    pub fn drain(&self, mut each: impl FnMut(&[u8], &[u8])) -> bool {
        let (mut buffer, mut complete) = ([0; MAX_MESSAGE], true);
        for _ in 0..MAX_READS {
            let (len, sender) = match recvfrom(&self.netfilter.0, &mut buffer, RecvFlags::DONTWAIT) {
                Ok((len, _, sender)) => (len, sender.map(SocketAddrNetlink::try_from)),
                // The queue has overflowed. What it holds is still good.
                Err(Errno::NOBUFS) => {
                    complete = false;
                    continue;
                }
                Err(_) => return complete,
            };
            let from_the_kernel = matches!(sender, Some(Ok(address)) if address.pid() == 0);
            for (_, _, attributes) in
                messages(&buffer[..len]).filter(|(kind, ..)| from_the_kernel && *kind == PACKET)
            {
                let find = |kind| {
                    NlasIterator::new(attributes)
                        .map_while(Result::ok)
                        .find(|it| it.kind() & NLA_TYPE_MASK == kind)
                };
                if let Some(payload) = find(PAYLOAD) {
                    let prefix = find(PREFIX);
                    let prefix = prefix.as_ref().and_then(|it| it.value().strip_suffix(&[0]));
                    each(prefix.unwrap_or_default(), payload.value());
                }
            }
        }
        false
    }
}
