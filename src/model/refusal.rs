//! Why we answered a request ourselves. We never do so to allow or deny access.

super::labels! {
    Refusal {
        BadRequest = "bad_request",
        /// Never given, like the two below that say so. Their labels stay for queries that name them.
        TargetTooLong = "target_too_long",
        HeadersTooLarge = "headers_too_large",
        /// Never given: an older connection is closed instead.
        TooManyConnections = "max_connections",
        TooManyRequests = "max_requests",
        TooManySessions = "max_sessions",
        TooManySessionsForPod = "max_sessions_per_pod",
        /// Never given: memory refuses no session.
        TooManyBufferedBytes = "max_buffered_bytes",
        KubeletUnreachable = "kubelet_unreachable",
        KubeletSilent = "kubelet_silent",
        /// The kubelet switched to a protocol that was not asked for.
        BadUpgrade = "bad_upgrade",
        Internal = "internal",
    }
}

impl Refusal {
    pub fn status(self) -> u16 {
        match self {
            Self::BadRequest => 400,
            Self::TargetTooLong => 414,
            Self::TooManySessionsForPod => 429,
            Self::HeadersTooLarge => 431,
            Self::Internal => 500,
            Self::KubeletUnreachable | Self::BadUpgrade => 502,
            Self::TooManyConnections
            | Self::TooManyRequests
            | Self::TooManySessions
            | Self::TooManyBufferedBytes => 503,
            Self::KubeletSilent => 504,
        }
    }
}
