//! Gives memory back after bursts of traffic.

use std::time::{Duration, Instant};

/// Trimming stops other threads from allocating for a moment, so it waits for this much growth, or this long.
const TRIM_AFTER_PAGES: u64 = 512;
const TRIM_AFTER: Duration = Duration::from_secs(60);

/// Gives the free pages between live blocks back to the kernel, which glibc does only when asked.
#[derive(Default)]
pub struct Trimmer {
    /// The time of the last trim, and the resident pages afterwards.
    last: Option<(Instant, u64)>,
}

impl Trimmer {
    pub fn trim_if_due(&mut self) {
        let pages = resident_pages();
        let (at, before) = *self.last.get_or_insert((Instant::now(), pages));
        if pages >= before + TRIM_AFTER_PAGES || at.elapsed() >= TRIM_AFTER {
            // SAFETY: it touches only memory that is free, under the allocator's own locks.
            #[cfg(target_env = "gnu")]
            #[expect(unsafe_code, reason = "only glibc offers this")]
            unsafe {
                libc::malloc_trim(0)
            };
            self.last = Some((Instant::now(), resident_pages()));
        }
    }
}

fn resident_pages() -> u64 {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    statm.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0)
}
