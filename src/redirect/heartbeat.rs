//! Tells the kernel that this process still runs, and wants new connections.
//!
//! The heartbeat is a UDP packet, because an nftables transaction five times a second would make other
//! programs that list or restore rules start over.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use socket2::SockRef;

use super::MARK;

pub struct Heartbeat {
    pub(super) socket: UdpSocket,
    kubelet_port: u16,
    steering: AtomicBool,
}

impl Heartbeat {
    pub const INTERVAL: Duration = Duration::from_millis(200);

    pub(super) fn new(kubelet_port: u16) -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.set_nonblocking(true)?;
        SockRef::from(&socket).set_mark(MARK)?;
        Ok(Self { socket, kubelet_port, steering: AtomicBool::new(false) })
    }

    /// Whether no process sends heartbeats from `port` any more.
    pub(super) fn has_ended(port: u16) -> bool {
        UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
    }

    /// Returns whether we were steering before.
    pub(super) fn set_steering(&self, steering: bool) -> bool {
        self.steering.swap(steering, Ordering::Relaxed)
    }

    /// Renews the lease if we are steering. Never blocks.
    pub fn send(&self) -> io::Result<()> {
        if !self.steering.load(Ordering::Relaxed) {
            return Ok(());
        }
        match self.socket.send_to(&[], (Ipv4Addr::LOCALHOST, self.kubelet_port)) {
            // Our table drops the packet, and this is how the kernel reports a drop.
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(io::Error::other("our nftables rule did not see the heartbeat")),
        }
    }
}
