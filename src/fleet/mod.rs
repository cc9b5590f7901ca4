//! `kubectl hangup`: asks every node's hangup, through the operator's own kubectl.
//!
//! Each question is an exec of `hangup` in the node's pod, so hangup needs no port and no right for it.

mod cluster;
mod credential_helper;
mod history;
pub mod kill;
mod kubectl;
mod nodes;
pub mod own_exec;
mod pod_exec;
pub mod questions;
pub mod summary;
pub mod verdict;

pub use cluster::Cluster;
pub use kubectl::{Forbidden, KubectlFlags};
pub use nodes::FleetNode;
pub use pod_exec::Round;
