//! The fuzzers' checks, one function for each target in `fuzz/`. Each panics when a property fails.

mod chain;
mod engine;
mod head;
mod splice;
mod target;

pub use chain::chain;
pub use engine::{session, spdy, translate, websocket};
pub use head::head;
pub use splice::splice;
pub use target::target;
