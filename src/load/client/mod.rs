//! Clients that behave as kubectl does, until a scenario tells them not to.

mod endpoint;
mod pod;
mod session;

pub use endpoint::{Credentials, Endpoint};
pub use pod::{Address, Pod};
pub use session::{Session, Style};

/// How long any one step may take before its session counts as failed.
pub const STEP_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
