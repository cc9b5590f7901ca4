//! Where the doctor runs, which decides what it can see.

use super::diagnosis::{Diagnosis, DoctorCheck};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Node,
    /// The pod has only the folders that the chart mounts, and no tools.
    Pod,
}

impl Place {
    pub fn here() -> Self {
        // The kubelet gives every container this variable.
        if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() { Self::Pod } else { Self::Node }
    }

    /// For a check that could not be made. On the node that is a fault, which `fix` mends.
    pub fn unchecked(self, check: DoctorCheck, why: &str, fix: &str) -> Diagnosis {
        match self {
            Self::Node => check.warn(why, fix),
            Self::Pod => check.skip("not visible from the pod", "run `hangup doctor` on the node itself"),
        }
    }
}
