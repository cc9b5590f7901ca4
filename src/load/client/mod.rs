//! Clients that behave as kubectl does, until a scenario tells them not to.

mod endpoint;
mod pod;
mod session;

pub use endpoint::{Credentials, Dialer};
pub use pod::{FoundHangup, PodAddress, RefusedUpgrade, TargetPod};
pub use session::{ClientSession, ClientStyle};

/// How long any one step may take before its session counts as failed.
pub const STEP_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
