//! hangup: a sidecar for the kubelet's streaming port.
//!
//! The library exists for the `hangup` binary and the fuzzers, and promises no interface to others.
//! Modules import only from those listed after them in `docs/architecture.md`.

#![cfg_attr(feature = "fuzzing", allow(dead_code, unused_imports, reason = "the fuzzers use only a part"))]

mod admin;
mod audit;
mod blocking;
mod cli;
mod commands;
mod daemon;
mod doctor;
mod events;
mod file;
mod fleet;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod history;
mod host;
mod identity;
mod kubeconfig;
mod load;
mod logs;
mod model;
mod net;
mod nftables;
mod pem;
mod policy;
mod proxy;
mod redirect;
mod session;
mod setup;
mod takeover;
mod telemetry;
mod trust;
mod usage;
mod wire;
mod yaml;

// Without this, the fuzzers' build generates code only for what they reach.
#[cfg(not(fuzzing))]
pub use cli::run;
