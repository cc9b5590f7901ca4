//! An upgraded connection from its 101 to its end.

mod batch;
mod custody;
pub(crate) mod engine;
mod handle;
mod record;
mod registry;
mod socket;
mod task;
mod tls;

pub use custody::{Custody, Order, Signaller};
pub use engine::{Abandonment, Control, Idle, Search, Settings};
pub use handle::{Handle, Handshake};
pub use registry::{Admission, Full, Limits, Registered, Registry, STALLED_AFTER};
pub use socket::SocketLeg;
pub use task::Opened;
