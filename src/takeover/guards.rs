//! Chooses each session's guard, and says which one the node has.

use std::io;
use std::sync::Arc;

use super::{Takeover, TakeoverHealth};
use crate::model::{Guard, GuardLabel};

/// Which of the sessions that go through the kubelet have their input paced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pacing {
    Always,
    /// Only on a node where the takeover cannot work.
    AsFallback,
    Never,
}

pub struct Guards {
    /// The error says why this process has none.
    takeover: Result<Arc<Takeover>, String>,
    pacing: Pacing,
}

/// What a new session would get.
pub struct NodeGuard {
    pub label: GuardLabel,
    /// Why that is not the takeover.
    pub obstacle: Option<String>,
}

impl Guards {
    /// With `takeover`, this adds a table to nftables. It stays for as long as the current tokio runtime does.
    pub fn start(takeover: bool, pacing: Pacing) -> Self {
        let takeover = match takeover.then(Takeover::start) {
            None => Err("--takeover is off".into()),
            Some(Err(error)) => Err(explain(&error)),
            Some(Ok((takeover, upkeep))) => {
                tokio::spawn(upkeep);
                Ok(takeover)
            }
        };
        Self { takeover, pacing }
    }

    pub fn takeover(&self) -> Option<&Takeover> {
        self.takeover.as_deref().ok()
    }

    /// The guard of a session that goes through the kubelet.
    pub fn of_relayed(&self) -> Guard {
        let cannot_work =
            self.takeover().is_none_or(|takeover| takeover.standing() == TakeoverHealth::Failing);
        match self.pacing {
            Pacing::Always => Guard::Pacer,
            Pacing::AsFallback if cannot_work => Guard::Pacer,
            Pacing::AsFallback | Pacing::Never => Guard::None,
        }
    }

    pub fn of_node(&self) -> NodeGuard {
        let obstacle = match self.takeover.as_ref().map(|takeover| takeover.standing()) {
            Ok(TakeoverHealth::Working) => return NodeGuard { label: GuardLabel::Takeover, obstacle: None },
            Ok(TakeoverHealth::Unproven) => return NodeGuard { label: GuardLabel::Unproven, obstacle: None },
            Ok(TakeoverHealth::Paused) => {
                "a session could not be taken over, and the takeover pauses for a minute after that"
            }
            Ok(TakeoverHealth::Failing) => {
                "the takeover has missed session after session, as it does with TLS to the runtime, or with a \
                 kubelet in another network namespace"
            }
            Err(why) => why,
        };
        let label = if self.of_relayed() == Guard::Pacer { GuardLabel::Pacer } else { GuardLabel::None };
        NodeGuard { label, obstacle: Some(obstacle.into()) }
    }
}

fn explain(error: &io::Error) -> String {
    let need = match error.raw_os_error() {
        Some(libc::EPERM) => "; it needs NET_ADMIN on the host's network, outside any user namespace",
        Some(libc::EOPNOTSUPP | libc::ENOENT | libc::EINVAL | libc::EPROTONOSUPPORT) => {
            "; it needs Linux 5.4 or later with nf_tables, nft_log and nfnetlink_log"
        }
        Some(_) | None => "",
    };
    format!("the takeover failed its start-up proof: {error}{need}")
}
