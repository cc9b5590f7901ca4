//! What our rules report of a connection's first packets.

use std::net::{IpAddr, SocketAddr};

use crate::model::labels;

/// Enough for the longest IPv4 header and the numbers of the TCP header.
pub const COPY_LEN: u32 = 72;

labels! {
    /// Where a packet was seen. The label is the rule's log prefix.
    Waypoint {
        /// A SYN of our own to the kubelet, before any other rule.
        Dialled = "dialled",
        /// A SYN that is handed to our listener.
        Steered = "steered",
        /// A SYN that repeats an unanswered one, and is not steered again.
        Repeated = "repeated",
        /// A SYN for a socket of ours, after every other rule. Only a trial reports it.
        Reached = "reached",
        /// The SYN-ACK, from us or from the kubelet, after the firewall.
        Answered = "answered",
        /// The caller's first data, before any other rule.
        Spoke = "spoke",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub caller: SocketAddr,
    pub node: SocketAddr,
}

impl Ends {
    pub fn within_host(self) -> bool {
        self.caller.ip().is_loopback() || self.caller.ip() == self.node.ip()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub at: Waypoint,
    pub ends: Ends,
    pub sequence: u32,
    pub acknowledged: u32,
}

impl Sighting {
    /// `None` also for IPv6 with extension headers, whose connections then go unwatched.
    pub fn read(prefix: &[u8], packet: &[u8]) -> Option<Self> {
        let at = *Waypoint::ALL.iter().find(|at| at.label().as_bytes() == prefix)?;
        let (from, to, header_len): (IpAddr, IpAddr, _) = match packet.first()? >> 4 {
            4 => (field::<4>(packet, 12)?.into(), field::<4>(packet, 16)?.into(), (packet[0] & 0xf) * 4),
            6 if field(packet, 6)? == [libc::IPPROTO_TCP as u8] => {
                (field::<16>(packet, 8)?.into(), field::<16>(packet, 24)?.into(), 40)
            }
            _ => return None,
        };
        let tcp = packet.get(header_len.into()..)?;
        let from = SocketAddr::new(from, u16::from_be_bytes(field(tcp, 0)?));
        let to = SocketAddr::new(to, u16::from_be_bytes(field(tcp, 2)?));
        let (caller, node) = if at == Waypoint::Answered { (to, from) } else { (from, to) };
        let (sequence, acknowledged) =
            (u32::from_be_bytes(field(tcp, 4)?), u32::from_be_bytes(field(tcp, 8)?));
        Some(Self { at, ends: Ends { caller, node }, sequence, acknowledged })
    }
}

fn field<const LEN: usize>(bytes: &[u8], offset: usize) -> Option<[u8; LEN]> {
    bytes.get(offset..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_both_families_and_no_packet_that_is_cut_short() {
        let tcp = [0x28, 0x0a, 0, 80, 0, 0, 0, 7, 0, 0, 1, 0];
        let with_options = [&[0x46][..], &[0; 11], &[10, 0, 0, 2, 10, 0, 0, 1], &[1; 4], &tcp].concat();
        let six =
            [&[0x60, 0, 0, 0, 0, 0, 6, 0][..], &2_u128.to_be_bytes(), &1_u128.to_be_bytes(), &tcp].concat();
        for (packet, node, caller) in
            [(with_options, "10.0.0.2:10250", "10.0.0.1:80"), (six, "[::2]:10250", "[::1]:80")]
        {
            let ends = Ends { caller: caller.parse().unwrap(), node: node.parse().unwrap() };
            let expected = Sighting { at: Waypoint::Answered, ends, sequence: 7, acknowledged: 256 };
            assert_eq!(Sighting::read(b"answered", &packet), Some(expected));
            assert!((0..packet.len()).all(|len| Sighting::read(b"answered", &packet[..len]).is_none()));
        }
    }
}
