//! The fuzzers' checks, one function for each target in `fuzz/`. Each panics when a property fails.

mod chain;
mod engine;
mod head;
mod raw_target;
mod target;

pub use chain::chain;
pub use engine::{session, spdy, translate, websocket};
pub use head::head;
pub use raw_target::raw_target;
pub use target::target;
