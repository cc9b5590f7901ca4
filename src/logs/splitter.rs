//! Finds the lines, and the timestamps before them, in a log that arrives in pieces of any size.

use std::io::BufRead;

use bytes::Bytes;

/// What the kubelet writes before a line. `0` stands for any digit, and `+` for either sign.
const SHAPES: [&[u8]; 2] = [b"0000-00-00T00:00:00.000000000Z ", b"0000-00-00T00:00:00.000000000+00:00 "];

#[derive(Default)]
pub struct Splitter {
    mid_line: bool,
    /// The start of a line, while it is too short to tell from a timestamp. It is under 36 bytes.
    held: Vec<u8>,
}

/// The bytes at the front of the input that belong to one line.
pub struct Span {
    pub len: usize,
    /// How many of them are a timestamp and its space. The kubelet's own errors have none.
    pub stamp: usize,
}

impl Splitter {
    /// The caller must take the span off `input` before it asks again. `None` leaves `input` empty.
    pub fn next(&mut self, input: &mut Bytes) -> Option<Span> {
        if !self.held.is_empty() {
            *input = [&std::mem::take(&mut self.held)[..], &input[..]].concat().into();
        }
        if input.is_empty() {
            return None;
        }
        let shape = if self.mid_line { None } else { SHAPES.into_iter().find(|shape| fits(input, shape)) };
        let stamp = shape.map_or(0, <[u8]>::len);
        let Some(mut text) = input.get(stamp..) else {
            self.held = std::mem::take(input).into();
            return None;
        };
        let len = stamp + text.skip_until(b'\n').unwrap_or_default();
        self.mid_line = input[len - 1] != b'\n';
        Some(Span { len, stamp })
    }

    pub fn take_held(&mut self) -> Bytes {
        std::mem::take(&mut self.held).into()
    }
}

/// Whether the two agree for as long as both last.
fn fits(bytes: &[u8], shape: &[u8]) -> bool {
    bytes.iter().zip(shape).all(|(byte, wanted)| match wanted {
        b'0' => byte.is_ascii_digit(),
        b'+' => matches!(byte, b'+' | b'-'),
        _ => byte == wanted,
    })
}
