//! An upgraded connection from its 101 to its end.

mod batch;
mod custody;
pub(crate) mod engine;
mod handle;
mod log_handle;
mod record;
mod registry;
mod socket;
mod task;
mod tls;

pub use custody::{Custody, Order, Signaller};
pub use engine::{Abandonment, Control, Idle, Search, Settings};
pub use handle::{Handle, Handshake};
pub use log_handle::LogHandle;
pub use registry::{Admission, Full, Limits, LogListing, Registered, Registry, STALLED_AFTER};
pub use socket::SocketLeg;
pub use task::Opened;
