//! `hangup serve` from the outside: the real binary on loopback, with no root and no cluster.
//!
//! The kubelet here is scripted, so these tests show what hangup does and nothing about Kubernetes.
//! They assert outcomes and lower bounds on time, never speed.

mod deadlines;
mod status;
mod support;
