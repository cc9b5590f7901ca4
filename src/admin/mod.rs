//! What operators and their tools ask of a running proxy.

pub mod client;
pub mod endpoint;
pub mod handover;
pub mod kill;
mod killing;
pub mod protocol;
pub mod server;
pub mod socket;
