//! Keeps a statically linked binary from loading the machine's name service plugins.
//!
//! glibc loads those that `/etc/nsswitch.conf` lists even then, and some crash it. With `myhostname`, which
//! many desktops list, looking up the apiserver ends in a segmentation fault.

#![expect(unsafe_code, reason = "no crate wraps this glibc function")]

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Call it before any thread starts.
pub fn use_built_in() {
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both strings are static and end in NUL. If the call fails, the machine's list applies.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
