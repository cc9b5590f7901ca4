//! The harness: clients, scenarios, the simulated kubelet and reports.

pub mod agenda;
pub mod client;
pub mod demo;
mod gauges;
pub mod interrupt;
pub mod namespace;
pub mod own_pod;
mod program;
pub mod progress;
pub mod record;
pub mod report;
pub mod run;
pub mod scenario;
pub mod sim;
pub mod size;
pub mod stream;
mod verdict;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Thousands of sessions need more than the usual soft limit of 1024 descriptors.
pub fn raise_fd_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the sessions beyond the limit fail and say why.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
