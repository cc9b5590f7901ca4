//! hangup: a sidecar for the kubelet's streaming port.
//!
//! Modules import only from those listed after them in `docs/architecture.md`.

mod admin;
mod allocator;
mod cli;
mod identity;
mod load;
mod model;
mod net;
mod node;
mod proxy;
mod redirect;
mod session;
mod setup;
mod telemetry;
mod wire;

fn main() -> std::process::ExitCode {
    cli::run()
}
