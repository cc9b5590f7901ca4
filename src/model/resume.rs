//! What became of a followed log whose response broke: one value for the metric label and the log's last line.

super::labels! {
    ResumeOutcome {
        Resumed = "resumed",
        NoOverlap = "no_overlap",
        Refused = "refused",
        Gone = "gone",
        TimedOut = "timed_out",
        /// The request passed unchanged, or no line had come that could prove a resume.
        NotTried = "not_tried",
    }
}

impl ResumeOutcome {
    pub fn message(self) -> &'static str {
        match self {
            Self::Resumed => "the kubelet went away and came back",
            Self::NoOverlap => "the kubelet went away, and the log was rotated or its container replaced",
            Self::Refused => "the kubelet went away, and now refuses this caller",
            Self::Gone => "the kubelet went away, and no longer has this container",
            Self::TimedOut => "the kubelet has been away for five minutes",
            Self::NotTried => "the kubelet went away, and this request cannot be resumed",
        }
    }
}
