//! The streaming protocols: bytes in, events out, no I/O.

pub mod codec;
pub mod dialect;
mod dictionary;
pub mod envelope;
pub mod headers;
pub mod spdy;
pub mod status;
mod translator;
pub mod websocket;
pub mod websocket_reader;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Not the protocol as we know it. The peer may know better.
    #[error("malformed frame: {0}")]
    Malformed(&'static str),
    /// Beyond a bound that no honest peer reaches.
    #[error("oversized frame: {0}")]
    Oversized(&'static str),
}

/// Takes a big-endian `u32` off the front of `bytes`.
fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    let (number, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u32::from_be_bytes(*number))
}
