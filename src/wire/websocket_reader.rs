//! Reads a WebSocket as its bytes come, so that a frame of any length needs no buffer.

use super::Error;
use super::websocket::{self, Opcode, WebSocketHead};

#[derive(Default)]
pub struct WebSocketReader {
    /// The start of a head or of a control frame: at most 139 bytes.
    partial: Vec<u8>,
    /// The data frame under way, and how much of its payload has passed.
    current: Option<(WebSocketHead, usize)>,
    /// Nobody behind us reads these frames, so it is for us to refuse what a server would.
    ends_here: bool,
}

pub enum Piece<'a> {
    Data(Data<'a>),
    Control(ControlFrame),
}

/// Some of a data frame's payload. It is empty only if the frame is.
pub struct Data<'a> {
    pub head: WebSocketHead,
    /// Where in the payload it starts.
    pub offset: usize,
    masked: &'a [u8],
}

/// A whole control frame, unmasked.
#[derive(Debug, PartialEq, Eq)]
pub struct ControlFrame {
    pub opcode: Opcode,
    pub payload: Vec<u8>,
}

impl WebSocketReader {
    /// For a client whose WebSocket we end.
    pub fn as_server() -> Self {
        Self { ends_here: true, ..Self::default() }
    }

    /// Moves the SPDY stream that port-forward tunnels from `bytes` to `inner`, and stops early at a control frame.
    /// Messages do not line up with SPDY frames, so their boundaries are not kept.
    pub fn unwrap(&mut self, bytes: &mut &[u8], inner: &mut Vec<u8>) -> Result<Option<ControlFrame>, Error> {
        while let Some(piece) = self.next(bytes)? {
            match piece {
                Piece::Data(data) => data.append_to(inner),
                Piece::Control(control) => return Ok(Some(control)),
            }
        }
        Ok(None)
    }

    /// Takes the next piece off the front of `bytes`. `None` when they are used up.
    pub fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<Piece<'a>>, Error> {
        loop {
            if let Some((head, offset)) = self.current {
                let left = head.payload_len - offset;
                if bytes.is_empty() && left > 0 {
                    return Ok(None);
                }
                let (masked, rest) = bytes.split_at(bytes.len().min(left));
                *bytes = rest;
                self.current = (masked.len() < left).then_some((head, offset + masked.len()));
                return Ok(Some(Piece::Data(Data { head, offset, masked })));
            }
            let Some(byte) = bytes.split_off_first() else {
                return Ok(None);
            };
            self.partial.push(*byte);
            let Some(head) = WebSocketHead::parse(&self.partial)? else {
                continue;
            };
            if self.ends_here && head.mask.is_none() {
                return Err(Error::Malformed("an unmasked WebSocket frame from a client"));
            }
            if !head.opcode.is_control() {
                self.current = Some((head, 0));
                self.partial.clear();
            } else if self.partial.len() == head.frame_len() {
                let payload = head.payload(&self.partial, usize::MAX);
                self.partial.clear();
                return Ok(Some(Piece::Control(ControlFrame { opcode: head.opcode, payload })));
            }
        }
    }
}

impl Data<'_> {
    pub fn len(&self) -> usize {
        self.masked.len()
    }

    pub fn ends_message(&self) -> bool {
        self.head.fin && self.offset + self.len() == self.head.payload_len
    }

    /// Takes up to `len` bytes off its front.
    pub fn take(&mut self, len: usize) -> Self {
        let (front, rest) = self.masked.split_at(len.min(self.len()));
        let taken = Self { masked: front, ..*self };
        (self.masked, self.offset) = (rest, self.offset + front.len());
        taken
    }

    pub fn take_byte(&mut self) -> Option<u8> {
        let key = self.head.mask.map_or(0, |mask| mask[self.offset % 4]);
        self.take(1).masked.first().map(|byte| byte ^ key)
    }

    pub fn append_to(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(self.masked);
        if let Some(mask) = self.head.mask {
            websocket::apply_mask(&mut out[start..], mask, self.offset);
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
            let (mut unwrapper, mut inner, mut controls) =
                (WebSocketReader::default(), Vec::new(), Vec::new());
            for mut piece in outer.chunks(size) {
                while let Some(control) = unwrapper.unwrap(&mut piece, &mut inner).unwrap() {
                    controls.push(control);
                }
            }
            assert_eq!(inner, b"first second");
            assert_eq!(controls, [ControlFrame { opcode: Opcode::Ping, payload: b"hi".to_vec() }]);
        }
    }
}
