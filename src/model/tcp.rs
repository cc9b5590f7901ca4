//! The kernel's view of what we have written to a TCP connection.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default)]
pub struct TcpHealth {
    /// Bytes that the peer's host has acknowledged since the connection began.
    pub acknowledged: u64,
    /// Bytes that the peer has had no room for.
    pub unsent: u32,
    pub in_flight: bool,
    /// Retransmissions or window probes since the peer's host last answered.
    pub unanswered: u8,
    pub silence: Duration,
}

impl TcpHealth {
    /// A live peer with a full window is asked up to two minutes apart, so silence alone proves
    /// nothing, and one question may simply be on its way. `TCP_USER_TIMEOUT` would cut that peer.
    pub fn is_dead(&self, timeout: Duration) -> bool {
        self.unanswered >= 2 && self.silence >= timeout
    }
}
