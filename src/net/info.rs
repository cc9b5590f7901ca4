//! `TCP_INFO`, the only way to tell a dead peer from one that is merely not reading.

use std::os::fd::AsRawFd;
use std::time::Duration;

use crate::model::TcpHealth;

#[expect(unsafe_code, reason = "neither socket2 nor rustix wraps TCP_INFO")]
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
