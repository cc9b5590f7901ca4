//! Unwraps the SPDY stream that port-forward tunnels in WebSocket messages.
//!
//! Messages do not line up with SPDY frames, so their boundaries mean nothing and are not kept.

use super::Error;
use super::websocket::{self, Head, Opcode};

/// A control frame of the outer WebSocket, unmasked.
#[derive(Debug, PartialEq, Eq)]
pub struct Control {
    pub opcode: Opcode,
    pub payload: Vec<u8>,
}

#[derive(Default)]
pub struct Unwrapper {
    /// The start of a head or of a control frame: at most 139 bytes.
    partial: Vec<u8>,
    /// The data frame under way, and how much of its payload has passed.
    current: Option<(Head, usize)>,
}

impl Unwrapper {
    /// Moves tunnelled bytes from `bytes` to `inner`, and stops early at a control frame.
    pub fn unwrap(&mut self, bytes: &mut &[u8], inner: &mut Vec<u8>) -> Result<Option<Control>, Error> {
        loop {
            if let Some((head, passed)) = &mut self.current {
                let (payload, rest) = bytes.split_at(bytes.len().min(head.payload_len - *passed));
                *bytes = rest;
                let start = inner.len();
                inner.extend_from_slice(payload);
                if let Some(mask) = head.mask {
                    websocket::apply_mask(&mut inner[start..], mask, *passed);
                }
                *passed += payload.len();
                if *passed == head.payload_len {
                    self.current = None;
                }
            }
            let Some(byte) = bytes.split_off_first() else {
                return Ok(None);
            };
            self.partial.push(*byte);
            let Some(head) = Head::parse(&self.partial)? else {
                continue;
            };
            if !head.opcode.is_control() {
                self.current = Some((head, 0));
                self.partial.clear();
            } else if self.partial.len() == head.frame_len() {
                let payload = head.payload(&self.partial, usize::MAX);
                self.partial.clear();
                return Ok(Some(Control { opcode: head.opcode, payload }));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yields_the_same_stream_however_it_is_split() {
        let mut outer = Vec::new();
        websocket::frame(&mut outer, Opcode::Binary, Some([9, 8, 7, 6]), &[b"first "]);
        websocket::frame(&mut outer, Opcode::Binary, None, &[]);
        websocket::frame(&mut outer, Opcode::Ping, Some([1, 2, 3, 4]), &[b"hi"]);
        websocket::frame(&mut outer, Opcode::Binary, Some([5, 4, 3, 2]), &[b"second"]);
        for size in 1..outer.len() {
            let (mut unwrapper, mut inner, mut controls) = (Unwrapper::default(), Vec::new(), Vec::new());
            for mut piece in outer.chunks(size) {
                while let Some(control) = unwrapper.unwrap(&mut piece, &mut inner).unwrap() {
                    controls.push(control);
                }
            }
            assert_eq!(inner, b"first second");
            assert_eq!(controls, [Control { opcode: Opcode::Ping, payload: b"hi".to_vec() }]);
        }
    }
}
