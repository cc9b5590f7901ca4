//! Counts the simulated kubelet's sockets, apart from the rest of this process's.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

use tokio::net::TcpStream;

use crate::model::lock;

/// The inode of the socket that each descriptor last stood for; the fd limit bounds it.
///
/// Nothing here is told of a close. Only the operating system says what is still open.
#[derive(Default)]
pub struct SocketCounter(Mutex<HashMap<RawFd, u64>>);

impl SocketCounter {
    pub fn adopt(&self, socket: &TcpStream) -> std::io::Result<()> {
        let inode = rustix::fs::fstat(socket)?.st_ino;
        lock(&self.0).insert(socket.as_raw_fd(), inode);
        socket.set_nodelay(true)
    }

    pub fn count(&self) -> usize {
        let mut sockets = lock(&self.0);
        sockets.retain(|fd, inode| {
            std::fs::metadata(format!("/proc/self/fd/{fd}")).is_ok_and(|file| file.ino() == *inode)
        });
        sockets.len()
    }
}
