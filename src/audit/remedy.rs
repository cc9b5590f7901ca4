//! What can be done about a finding, as plain data. The check that proposes a remedy also applies it.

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
            Self::TearDownNetwork(teardown) => Ok(teardown.plan().into()),
            Self::RemoveVolumes(Removal { volumes, kept, .. }) => {
                let plan = format!("unmount and remove {}", some_of(volumes.iter().map(|it| it.display())));
                Ok(if kept.is_empty() { plan } else { format!("{plan}; leave the rest: {}", some_of(kept)) })
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Teardown {
    pub(super) sandbox: String,
    pub(super) through_runtime: bool,
    pub(super) claim: NetworkClaim,
}

impl Teardown {
    fn plan(&self) -> &'static str {
        match (self.through_runtime, self.claim.attachments.is_empty()) {
            (true, _) => "have the runtime stop the sandbox, then free what it leaves",
            _ if self.claim.leases.is_empty() => "remove its network namespace and cache entries",
            (false, false) => "run CNI DEL from the cached configuration",
            (false, true) => "remove the lease under host-local's lock",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Removal {
    pub(super) parent: PathBuf,
    pub(super) uid: String,
    /// In order, and relative to the pod's directory. A point appears once for each mount on it.
    pub(super) unmount: Vec<PathBuf>,
    pub(super) volumes: Vec<PathBuf>,
    /// What stays, and why.
    pub(super) kept: Vec<String>,
}
