//! An upgraded connection from its 101 to its end.

pub(crate) mod engine;
mod errand;
mod mailbox;
mod record;
mod registry;
mod task;
mod tls;

pub use engine::{Idle, LeftBehind, Pacing, Policy, Reach};
pub use errand::{Backstop, Errand, Left, Look};
pub use mailbox::Mailbox;
pub use record::{Handshake, Record};
pub use registry::{Admission, Full, Limits, Listing, Registry};
pub use task::run;
pub use tls::TlsLeg;
