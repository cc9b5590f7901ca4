//! Why a session ended: one value for the metric label, the audit line and the user's message.

super::labels! {
    Reason {
        /// The kubelet sent a status, GOAWAY or Close.
        Completed = "completed",
        /// The client closed first.
        ClientClosed = "client_closed",
        /// The client's connection was reset.
        ClientLost = "client_lost",
        /// The kubelet's connection ended with no status, GOAWAY or Close.
        UpstreamLost = "upstream_lost",
        DeadPeer = "dead_peer",
        UpgradeTimeout = "upgrade_timeout",
        HalfCloseTimeout = "half_close_timeout",
        BlindStallTimeout = "blind_stall_timeout",
        StallTimeout = "stall_timeout",
        IdleTimeout = "idle_timeout",
        MaxAge = "max_age",
        ProtocolError = "protocol_error",
        Killed = "killed",
        Shutdown = "shutdown",
        Panic = "panic",
    }
}

impl Reason {
    /// What follows `hangup: ` on the user's terminal. A session adds which flag or rule set a deadline that a rule can set.
    pub fn message(self) -> &'static str {
        match self {
            Self::Completed => "the session ended",
            Self::ClientClosed => "the client closed its connection before the command finished",
            Self::ClientLost => "the client's connection was reset",
            Self::UpstreamLost => {
                "the connection to the kubelet or the runtime was lost before the command finished"
            }
            Self::DeadPeer => "a peer stopped acknowledging (--dead-peer-timeout)",
            Self::UpgradeTimeout => "no stream was opened in time (--upgrade-timeout)",
            Self::HalfCloseTimeout => "one side closed and the other did not (--half-close-timeout)",
            Self::BlindStallTimeout => {
                "the client has gone, and the command is not reading its input (--blind-stall-timeout)"
            }
            Self::StallTimeout => "the session stalled with data waiting",
            Self::IdleTimeout => "the session was idle for too long",
            Self::MaxAge => "the session has reached its maximum age",
            Self::ProtocolError => "a peer sent a malformed or oversized frame",
            Self::Killed => "the session was killed by the node's operator",
            Self::Shutdown => "the proxy on this node is shutting down",
            Self::Panic => "the proxy hit an internal error",
        }
    }
}
