//! A network namespace for the demo, so that the takeover's rule never reaches the machine's firewall.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

/// The interface index of `lo`, which is the same in every network namespace.
const LOOPBACK_INDEX: u32 = 1;

/// Moves this thread, and those that it starts later, to a new namespace that has only loopback.
/// After an error the thread is where it was. The namespace and its rules end with the process.
pub fn enter() -> io::Result<()> {
    let machine = File::open("/proc/thread-self/ns/net")?;
    #[expect(deprecated, reason = "only the flag that unshares descriptors makes it unsound")]
    rustix::thread::unshare(UnshareFlags::NEWNET)?;
    raise_loopback().or_else(|error| {
        move_into_link_name_space(machine.as_fd(), Some(LinkNameSpaceType::Network))?;
        Err(error)
    })
}

/// `ip link set lo up`: a netlink header of 16 bytes, and an `ifinfomsg` of as many.
fn raise_loopback() -> io::Result<()> {
    let (flags, up) = ((libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16, libc::IFF_UP.to_ne_bytes());
    let header = [&32u32.to_ne_bytes()[..], &libc::RTM_SETLINK.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]];
    let link = [&[0; 4][..], &LOOPBACK_INDEX.to_ne_bytes(), &up, &up];
    let kernel = netlink_sys::Socket::new(NETLINK_ROUTE)?;
    kernel.send(&[header, link].concat().concat(), 0)?;
    let (answer, _) = kernel.recv_from_full()?;
    match answer.get(16..).and_then(<[u8]>::first_chunk).map(|code| i32::from_ne_bytes(*code)) {
        Some(0) => Ok(()),
        Some(code) => Err(io::Error::from_raw_os_error(-code)),
        None => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
