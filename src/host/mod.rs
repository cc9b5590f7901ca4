//! Reads this machine: its processes, sockets and mounts, its kubelet and its container runtime.

pub mod argv;
pub mod cri;
pub mod files;
pub mod kubelet;
pub mod memory;
pub mod mounts;
pub mod process;
pub mod sock_diag;

use std::time::{Duration, SystemTime};

/// A time in the future, as after a clock step, is no age at all.
pub fn age(now: SystemTime, then: SystemTime) -> Duration {
    now.duration_since(then).unwrap_or_default()
}

/// The first few items, and how many follow, so that one line of evidence stays a line.
pub fn some_of(items: impl IntoIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
