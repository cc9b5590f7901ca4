//! `hangup serve` from the outside: the real binary on loopback, with no root and no cluster.
//!
//! The kubelet here is scripted, so these tests show what hangup does and nothing about Kubernetes.
//! They assert outcomes and lower bounds on time, never speed.

mod audit;
mod control;
mod deadlines;
mod drain;
mod history;
mod identity;
mod idle;
mod limits;
mod logs;
mod malformed;
mod output;
mod pacing;
mod policy;
mod port_forward;
mod reload;
mod requests;
mod startup;
mod status;
mod support;
mod translation;
mod upgrades;
