//! Why a process cannot come to be trusted by its kubelet.

use super::labels;

labels! {
    /// Why hangup leaves a node stock on purpose.
    StockCause {
        ControlPlane = "control_plane",
        UnknownLayout = "unknown_layout",
        /// `--auto-trust-file` is not the kubelet's client CA file.
        WrongFile = "wrong_file",
        AwaitingSetup = "awaiting_setup",
    }
}

labels! {
    /// How steered connections fail to arrive.
    StandDownCause {
        Unanswered = "unanswered",
        Stalled = "stalled",
        Loop = "loop",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// hangup has decided to leave the node stock, which does not stop a rollout.
    Refusal { cause: StockCause, detail: String, fix: String },
    /// Something that should have worked has failed, which stops a rollout.
    Fault(String),
}

impl Obstacle {
    pub fn refusal(cause: StockCause, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Refusal { cause, detail: detail.into(), fix: fix.into() }
    }

    pub fn detail(&self) -> &str {
        let (Self::Refusal { detail, .. } | Self::Fault(detail)) = self;
        detail
    }

    pub fn cause(&self) -> Option<StockCause> {
        match self {
            Self::Refusal { cause, .. } => Some(*cause),
            Self::Fault(_) => None,
        }
    }
}

impl From<anyhow::Error> for Obstacle {
    fn from(error: anyhow::Error) -> Self {
        Self::Fault(format!("{error:#}"))
    }
}
