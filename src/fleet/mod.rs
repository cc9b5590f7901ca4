//! `kubectl hangup`: asks every node's hangup, through the operator's own kubeconfig.
//!
//! Each question is an exec of `hangup` in the node's pod, so hangup needs no port and no right for it.

pub mod asker;
mod cluster;
pub mod kill;
mod nodes;
pub mod questions;
mod remote;
pub mod summary;

pub use cluster::{Cluster, explain};
pub use nodes::Node;
pub use remote::Round;
