//! The socket options that neither socket2 nor rustix wraps.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use crate::model::TcpHealth;

/// `SO_BUF_LOCK`, from Linux 5.14: stops the kernel from growing the receive buffer, or lets it again.
/// Setting a size stops it too, but for good, and can shrink the buffer under bytes that are on their way.
pub fn lock_receive_buffer(socket: &socket2::Socket, locked: bool) -> io::Result<()> {
    const SO_BUF_LOCK: libc::c_int = 72;
    const SOCK_RCVBUF_LOCK: libc::c_int = 2;
    set(socket, libc::SOL_SOCKET, SO_BUF_LOCK, if locked { SOCK_RCVBUF_LOCK } else { 0 })
}

/// `SO_RCVLOWAT`: the socket is readable only with this many bytes, a full receive window, or at its end.
pub fn wake_at(socket: &socket2::Socket, bytes: usize) -> io::Result<()> {
    set(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes as libc::c_int)
}

/// `TCP_WINDOW_CLAMP`: the largest window to offer. The kernel raises it only with a buffer that it grows itself.
pub fn clamp_window(socket: &socket2::Socket, bytes: usize) -> io::Result<()> {
    set(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, bytes as libc::c_int)
}

#[expect(unsafe_code, reason = "no crate wraps these options")]
fn set(
    socket: &socket2::Socket,
    level: libc::c_int,
    option: libc::c_int,
    value: libc::c_int,
) -> io::Result<()> {
    let (value, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel only reads `len` bytes of a live integer, and the borrow keeps the descriptor open.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// `TCP_INFO`, the only way to tell a dead peer from one that is merely not reading.
#[expect(unsafe_code, reason = "no crate wraps this option")]
pub fn health(socket: &socket2::Socket) -> Option<TcpHealth> {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` holds only integers, so all zeroes is valid and so is whatever the kernel
    // writes. It writes at most `len` bytes, and the borrow keeps the descriptor open.
    let (status, info) = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let status = libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        (status, info)
    };
    (status == 0).then(|| TcpHealth {
        acknowledged: info.tcpi_bytes_acked,
        unsent: info.tcpi_notsent_bytes,
        in_flight: info.tcpi_unacked > 0,
        unanswered: info.tcpi_retransmits.max(info.tcpi_probes),
        silence: Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()),
    })
}
