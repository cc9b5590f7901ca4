//! `--auto-trust`: makes a running kubelet trust a CA that exists only in this process.
//!
//! The kubelet reads its client CA file again whenever that changes, so we add the CA's certificate to it.
//! Where an apiserver reads the same file, that would make this process an administrator of the cluster.
//!
//! `facts` looks at the node and `decision` says whether the file may be written. `block` works out each
//! write, `ca_file` makes it, and `keeper` repeats all that for as long as we serve.

mod authority;
mod block;
mod ca_file;
mod decision;
mod facts;
mod keeper;
mod reach;

pub use ca_file::has_dead_blocks;
pub use decision::{TrustPlan, decide};
pub use facts::{AutoTrust, Facts, Options};
pub use keeper::{Keeper, TrustStatus};
