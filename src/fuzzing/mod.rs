//! The fuzzers' checks, one function for each target in `fuzz/`. Each panics when a property fails.

mod engine;
mod target;

pub use engine::{session, spdy, websocket};
pub use target::target;
