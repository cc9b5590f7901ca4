//! An upgraded connection from its 101 to its end.

pub(crate) mod engine;
mod record;
mod registry;
mod task;
mod tls;

pub use engine::{Idle, Policy};
pub use record::{Handshake, Record};
pub use registry::{Admission, Full, Limits, Listing, Registry};
pub use task::run;
pub use tls::TlsLeg;
