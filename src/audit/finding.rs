//! What an audit finds, and how the attempt to reclaim it went.

use std::path::Path;
use std::time::Duration;

use super::remedy::Remedy;
use crate::model::labels;

labels! {
    /// A part of the audit that decides, or is unknown, as a whole.
    Check {
        Sockets = "sockets",
        Network = "network",
        Pods = "pods",
    }
}

labels! {
    FindingKind {
        /// The kubelet is blocked towards the runtime, and no connected client can be behind it.
        StrandedSocket = "stranded_socket",
        /// The same, but a client's connection is still open.
        StalledSocket = "stalled_socket",
        OrphanedExec = "orphaned_exec",
        /// The runtime does not know the sandbox that holds the address.
        StaleLease = "stale_lease",
        DeadSandbox = "dead_sandbox",
        StuckPod = "stuck_pod",
        OrphanedDirectory = "orphaned_directory",
        UnreadableFile = "unreadable_file",
    }
}

impl FindingKind {
    pub fn check(self) -> Check {
        match self {
            Self::StrandedSocket | Self::StalledSocket | Self::OrphanedExec => Check::Sockets,
            Self::StaleLease | Self::DeadSandbox | Self::UnreadableFile => Check::Network,
            Self::StuckPod | Self::OrphanedDirectory => Check::Pods,
        }
    }
}

/// The strings quote the node's files and peers: escape them before showing them.
#[derive(Clone, Debug)]
pub struct Finding {
    pub kind: FindingKind,
    /// Names the leak, and stays the same from one audit to the next.
    pub subject: String,
    /// `namespace/name`, where it is known.
    pub pod: Option<String>,
    /// The time since the last sign of life.
    pub age: Duration,
    /// How many leaks this stands for, when they cannot be told apart.
    pub count: usize,
    pub evidence: Vec<String>,
    pub remedy: Remedy,
    /// A counter that would move if the thing were alive.
    pub(super) progress: u64,
}

impl Finding {
    pub(super) fn new(kind: FindingKind, subject: String, age: Duration, remedy: Remedy) -> Self {
        Self { kind, subject, pod: None, age, count: 1, evidence: Vec::new(), remedy, progress: 0 }
    }

    pub(super) fn unreadable(path: &Path, age: Duration, why: &str) -> Self {
        let remedy = Remedy::Leave("nobody can tell whose it is; remove it yourself if it is junk".into());
        let finding = Self::new(FindingKind::UnreadableFile, path.display().to_string(), age, remedy);
        Self { evidence: vec![why.into()], ..finding }
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        (self.kind, &self.subject, self.progress) == (other.kind, &other.subject, other.progress)
    }
}

#[derive(Debug, PartialEq)]
pub enum ReclaimOutcome {
    Reclaimed,
    /// The remedy worked. The text names what remains because hangup may not remove it.
    Partial(String),
    /// The leak went away by itself.
    Gone,
    Left(String),
    Failed(String),
}

impl ReclaimOutcome {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Reclaimed => "reclaimed",
            Self::Partial(_) => "partial",
            Self::Gone => "gone",
            Self::Left(_) => "left",
            Self::Failed(_) => "failed",
        }
    }

    /// Why something remains, if anything does.
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Reclaimed | Self::Gone => None,
            Self::Partial(why) | Self::Left(why) | Self::Failed(why) => Some(why),
        }
    }
}
