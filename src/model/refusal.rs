//! Why we answered a request ourselves. We never do so to allow or deny access.

super::labels! {
    Refusal {
        BadRequest = "bad_request",
        HeadersTooLarge = "headers_too_large",
        TooManyRequests = "max_requests",
        TooManySessions = "max_sessions",
        TooManySessionsForPod = "max_sessions_per_pod",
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
            Self::TooManySessionsForPod => 429,
            Self::HeadersTooLarge => 431,
            Self::Internal => 500,
            Self::KubeletUnreachable | Self::BadUpgrade => 502,
            Self::TooManyRequests | Self::TooManySessions => 503,
            Self::KubeletSilent => 504,
        }
    }
}
