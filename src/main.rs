//! hangup: a sidecar for the kubelet's streaming port.
//!
//! Modules import only from those listed after them in `docs/architecture.md`.

mod cli;
mod load;
mod model;
mod node;
mod wire;

fn main() -> std::process::ExitCode {
    cli::run()
}
