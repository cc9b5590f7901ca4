//! Recognizes a runtime's report that the pod has reset one forwarded connection.
//!
//! Any text on a port-forward's error stream makes kubectl end the whole forward. containerd 1.7 keeps
//! quiet about a reset for that reason, and containerd 2 and CRI-O do not.

use std::collections::BTreeSet;

/// Beyond this many open connections, reports about the oldest are not recognized.
const MAX_STREAMS: usize = 4096;
const START: &[u8] = b"error forwarding port ";
/// Go's words for a connection that was open. A failure to connect says `connect:` instead.
const ENDS: [&[u8]; 3] =
    [b"read: connection reset by peer", b"write: connection reset by peer", b"write: broken pipe"];

#[derive(Default)]
pub struct Resets {
    error_streams: BTreeSet<u32>,
}

impl Resets {
    pub fn error_stream_opened(&mut self, id: u32) {
        self.error_streams.insert(id);
        if self.error_streams.len() > MAX_STREAMS {
            self.error_streams.pop_first();
        }
    }

    pub fn stream_ended(&mut self, id: u32) {
        self.error_streams.remove(&id);
    }

    pub fn is_report(&self, stream: u32, text: &[u8]) -> bool {
        text.starts_with(START)
            && self.error_streams.contains(&stream)
            && ENDS.iter().any(|end| text.ends_with(end))
    }
}
