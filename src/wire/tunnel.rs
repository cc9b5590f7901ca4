//! Unwraps the SPDY stream that port-forward tunnels in WebSocket messages.
//!
//! Messages do not line up with SPDY frames, so their boundaries mean nothing and are not kept.

use super::Error;
use super::pieces::{ControlFrame, Piece, Pieces};

#[derive(Default)]
pub struct Unwrapper(pub(super) Pieces);

impl Unwrapper {
    /// Moves tunnelled bytes from `bytes` to `inner`, and stops early at a control frame.
    pub fn unwrap(&mut self, bytes: &mut &[u8], inner: &mut Vec<u8>) -> Result<Option<ControlFrame>, Error> {
        loop {
            match self.0.next(bytes)? {
                Some(Piece::Data(data)) => data.append_to(inner),
                Some(Piece::Control(control)) => return Ok(Some(control)),
                None => return Ok(None),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::websocket::{self, Opcode};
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
            assert_eq!(controls, [ControlFrame { opcode: Opcode::Ping, payload: b"hi".to_vec() }]);
        }
    }
}
