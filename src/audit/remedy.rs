//! What can be done about a finding, as plain data. The check that proposes a remedy also applies it.

use std::fmt;
use std::path::PathBuf;

use super::cni::NetworkClaim;
use crate::host::sock_diag::SocketCookie;
use crate::host::some_of;

#[derive(Clone, Debug, PartialEq)]
pub enum Remedy {
    /// Do nothing, for this reason.
    Leave(String),
    DestroySocket(SocketCookie),
    TearDownNetwork(Teardown),
    RemoveVolumes(Removal),
}

impl Remedy {
    /// What `reclaim` would do, or why it would not.
    pub fn plan(&self) -> Result<String, &str> {
        match self {
            Self::Leave(why) => Err(why),
            Self::DestroySocket(_) => Ok("destroy the socket".into()),
            Self::TearDownNetwork(teardown) => Ok(teardown.to_string()),
            Self::RemoveVolumes(removal) => Ok(removal.to_string()),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Teardown {
    pub(super) sandbox: String,
    pub(super) through_runtime: bool,
    pub(super) claim: NetworkClaim,
}

impl fmt::Display for Teardown {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match (self.through_runtime, self.claim.attachments.is_empty()) {
            (true, _) => "have the runtime stop the sandbox, then free what it leaves",
            _ if self.claim.leases.is_empty() => "remove its network namespace and cache entries",
            (false, false) => "run CNI DEL from the cached configuration",
            (false, true) => "remove the lease under host-local's lock",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Removal {
    pub(super) parent: PathBuf,
    pub(super) uid: String,
    /// In order, and relative to the pod's directory. A point appears once for each mount on it.
    pub(super) unmount: Vec<PathBuf>,
    pub(super) volumes: Vec<PathBuf>,
    /// What stays, and why.
    pub(super) kept: Vec<String>,
}

impl fmt::Display for Removal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "unmount and remove {}",
            some_of(self.volumes.iter().map(|volume| volume.display()))
        )?;
        match self.kept.len() {
            0 => Ok(()),
            _ => write!(formatter, "; leave the rest: {}", some_of(&self.kept)),
        }
    }
}
