//! The system's allocator, kept from holding on to the holes that bursts of traffic leave.
//!
//! With 5,000 idle sessions that had each moved data, those holes took as much memory as the sessions.

#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::time::{Duration, Instant};

/// Trimming stops other threads from allocating for a moment, so it waits for this much growth, or this long.
const TRIM_AFTER_PAGES: u64 = 512;
const TRIM_AFTER: Duration = Duration::from_secs(60);

#[global_allocator]
static ALLOCATOR: Compacting = Compacting;

/// Moves a block that shrinks. rustls shrinks each record buffer from 32 KiB to 4 KiB when its session
/// goes quiet, and doing that in place leaves a hole just too small for the next such buffer.
struct Compacting;

// SAFETY: every block comes from `System` and goes back to it with the layout that it was made with.
// Each method passes on what its own caller guarantees.
unsafe impl GlobalAlloc for Compacting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        if new_size >= layout.size() {
            return unsafe { System.realloc(block, layout, new_size) };
        }
        // SAFETY: `new_size` is not zero and is below the old size, so it makes a valid layout and both
        // blocks hold that many bytes. If no new block can be had, the old one is left as it was.
        unsafe {
            let moved = System.alloc(Layout::from_size_align_unchecked(new_size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, new_size);
                System.dealloc(block, layout);
            }
            moved
        }
    }
}

/// Gives the free pages between live blocks back to the kernel, which glibc does only when asked.
#[derive(Default)]
pub struct Trimmer {
    /// When it last did, and the resident pages afterwards.
    last: Option<(Instant, u64)>,
}

impl Trimmer {
    pub fn trim_if_due(&mut self) {
        let pages = resident_pages();
        let (at, before) = *self.last.get_or_insert((Instant::now(), pages));
        if pages >= before + TRIM_AFTER_PAGES || at.elapsed() >= TRIM_AFTER {
            // SAFETY: it touches only memory that is free, under the allocator's own locks.
            #[cfg(target_env = "gnu")]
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
