//! `kubectl hangup`: asks every node's hangup, through the operator's own kubeconfig.
//!
//! Each question is an exec of `hangup` in the node's pod, so hangup needs no port and no right for it.

mod cluster;
mod history;
pub mod kill;
mod nodes;
pub mod own_exec;
mod pod_exec;
pub mod questions;
pub mod summary;
pub mod verdict;

pub use cluster::{Cluster, Forbidden, explain};
pub use nodes::FleetNode;
pub use pod_exec::Round;
