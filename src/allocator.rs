//! The system's allocator, kept from holding on to the holes that bursts of traffic leave.
//!
//! With 5,000 idle sessions that had each moved data, those holes took as much memory as the sessions.

#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};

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
