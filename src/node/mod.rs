//! Leaks outside the proxy: leases, pod directories and stranded sockets.
