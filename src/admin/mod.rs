//! The admin socket: its protocol, its clients, and the handover of listening sockets.

pub mod client;
pub mod handover;
pub mod kill_client;
pub mod kill_server;
pub mod neighbours;
pub mod protocol;
pub mod socket;
