//! An upgraded connection from its 101 to its end.

mod command;
mod custody;
pub(crate) mod engine;
mod errand;
mod handle;
mod mailbox;
mod record;
mod registry;
mod task;
mod tls;

pub use command::{Command, Order, Signaller};
pub use engine::{Abandonment, Idle, LeftBehind, Pacing, Policy, Reach};
pub use errand::{Backstop, Errand, Left, Look};
pub use handle::Handle;
pub use mailbox::{Finding, Mailbox};
pub use record::{Handshake, Record};
pub use registry::{Admission, Full, Limits, Listing, Registry};
pub use task::run;
pub use tls::TlsLeg;
