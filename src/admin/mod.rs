//! What operators and their tools ask of a running proxy.

pub mod endpoint;
