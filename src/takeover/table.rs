//! The table that copies a marked request and spoils it. `nft` would write it so:
//!
//! ```text
//! table inet hangup_takeover_N {
//!     set opened { type inet_service . inet_service; timeout 10s }
//!     set armed { type iface_index; timeout 2m }
//!     chain output { hook output
//!         meta l4proto udp meta mark & 0x7f == 0x48 @th,64,24 N1 update @armed { oif } drop
//!         meta l4proto udp meta mark & 0x7f == 0x48 @th,64,24 N0 delete @armed { oif } drop
//!         oif lo meta l4proto tcp meta skuid 0 goto first }
//!     chain first {
//!         tcp flags syn / syn,ack oif @armed update @opened { tcp sport . tcp dport }
//!         tcp flags psh / psh tcp sport . tcp dport @opened delete @opened { tcp sport . tcp dport } goto spoil }
//!     chain spoil {
//!         @th,1280,128 ROTATION log prefix takeover group N @th,1280,8 set 0x20      (one rule for each rotation)
//!     }
//! }
//! ```
//!
//! Session data may hold anything, even our own request. So only a connection's first segment of data can match,
//! and only if that connection opened while a marked request was under way, which an [`ArmingSocket`] tells the table.
//! A table that outlives its process matches nothing, since nobody sends its secret any more.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use socket2::SockRef;

use super::mark::{self, COPY_LEN, WINDOW, Word};
use crate::nftables::{Attributes, Key, LogGroup, MARK, Netfilter, NftRule, TableName};

const JOB: &str = "takeover_";
const OPENED: &str = "opened";
/// The kubelet writes its request as soon as it has connected.
const FIRST_WRITE_WITHIN: Duration = Duration::from_secs(10);
const ARMED: &str = "armed";
/// It is renewed while a marked request waits, so this ends only what a dead process has left.
const ARMED_FOR: Duration = Duration::from_secs(120);
const UDP_HEADER_LEN: u32 = 8;
const SET_SIZE: u32 = 65_535;
/// Ahead of NAT, so that the copy has the address that the kubelet dialled, and of rules that fill in checksums.
const PRIORITY: i32 = -350;
/// Go's server refuses a `Host` with a space before any handler runs, so the token is not spent.
const SPOILED: u8 = b' ';

/// Dropping it removes the table.
pub struct SpoilingTable {
    netfilter: Netfilter,
    name: TableName,
    secret: Word,
    /// The rules as the kernel listed them once they were written.
    written: Vec<Attributes>,
}

/// Arms the table with a packet. A transaction for each session would make other programs that list or restore
/// rules start over, and would wait for theirs.
pub struct ArmingSocket {
    socket: UdpSocket,
    group: u16,
}

impl ArmingSocket {
    pub fn new(group: u16) -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.connect(socket.local_addr()?)?;
        socket.set_nonblocking(true)?;
        SockRef::from(&socket).set_mark(MARK)?;
        Ok(Self { socket, group })
    }

    pub fn set(&self, armed: bool) {
        // The table drops the packet, which the kernel reports as an error.
        let _ = self.socket.send(&Self::payload(self.group, armed));
    }

    fn payload(group: u16, armed: bool) -> [u8; 3] {
        let [high, low] = group.to_be_bytes();
        [high, low, armed.into()]
    }
}

impl SpoilingTable {
    /// The caller must own the log group, which also names the table.
    pub fn install(netfilter: Netfilter, group: u16, secret: Word) -> io::Result<Self> {
        let mut table =
            Self { netfilter, name: TableName { job: JOB, number: group }, secret, written: Vec::new() };
        table.write()?;
        Ok(table)
    }

    /// Removes the tables that crashes and restored rulesets have left.
    pub fn remove_dead(netfilter: &Netfilter) -> io::Result<()> {
        for table in TableName::existing(netfilter, JOB)? {
            // While we own its group, no new process can take its name.
            if let Ok(_owner) = LogGroup::bind(table.number) {
                netfilter.commit(&table.remove())?;
            }
        }
        Ok(())
    }

    /// Puts the table back if another tool has changed it. Returns whether that was needed.
    pub fn mend(&mut self) -> io::Result<bool> {
        let changed = self.name.rules(&self.netfilter)? != self.written;
        if changed {
            self.write()?;
            Self::remove_dead(&self.netfilter)?;
        }
        Ok(changed)
    }

    fn write(&mut self) -> io::Result<()> {
        let name = self.name;
        let switched = |armed| {
            NftRule::udp()
                .bearing_our_mark()
                .holding_at(UDP_HEADER_LEN, &ArmingSocket::payload(name.number, armed))
        };
        let mut messages = name.renew();
        messages.extend([
            name.timed_set(1, OPENED, Key::PortPair, FIRST_WRITE_WITHIN, SET_SIZE),
            name.timed_set(2, ARMED, Key::Interface, ARMED_FOR, SET_SIZE),
            name.chain("spoil"),
            name.chain("first"),
            name.hooked_chain("output", libc::NF_INET_LOCAL_OUT, PRIORITY),
            name.rule("output", switched(true).keep_interface_in(ARMED).discard()),
            name.rule("output", switched(false).remove_interface_from(ARMED).discard()),
            name.rule("first", NftRule::tcp().opening().interface_in(ARMED).keep_ports_in(OPENED)),
            name.rule("first", NftRule::tcp().pushing().take_ports_from(OPENED).go_to("spoil")),
        ]);
        // The kubelet is root. Our own user makes the request of the start-up proof.
        let mut users = vec![0, rustix::process::geteuid().as_raw()];
        users.dedup();
        for user in users {
            messages.push(
                name.rule("output", NftRule::tcp().leaving_by_loopback().sent_by_user(user).go_to("first")),
            );
        }
        for rotation in mark::rotations(self.secret) {
            let marked = NftRule::default().holding_at(WINDOW, &rotation);
            messages.push(name.rule(
                "spoil",
                marked.copy_to_log(name.number, "takeover", COPY_LEN).overwrite_at(WINDOW, &[SPOILED]),
            ));
        }
        self.netfilter.commit(&messages)?;
        self.written = name.rules(&self.netfilter)?;
        Ok(())
    }
}

impl Drop for SpoilingTable {
    fn drop(&mut self) {
        // If this fails, the next hangup removes it.
        let _ = self.netfilter.commit(&self.name.remove());
    }
}
