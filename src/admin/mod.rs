//! What operators and their tools ask of a running proxy.

pub mod client;
pub mod endpoint;
pub mod handover;
pub mod kill_client;
pub mod kill_server;
pub mod protocol;
pub mod server;
pub mod socket;
