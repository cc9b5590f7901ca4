//! An upgraded connection from its 101 to its end.

mod batch;
mod command;
mod custody;
pub(crate) mod engine;
mod handle;
mod mailbox;
mod record;
mod registry;
mod socket;
mod task;
mod tls;

pub use command::{Command, Order, Signaller};
pub use engine::{Abandonment, Idle, Policy};
pub use handle::Handle;
pub use mailbox::Finding;
pub use record::{Handshake, Record};
pub use registry::{Admission, Full, Limits, Listing, Registry};
pub use socket::SocketLeg;
pub use task::run;
