//! WebSocket frames (RFC 6455), without extensions.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::Error;

const MAX_CONTROL_PAYLOAD: usize = 125;
pub const CLOSE_NORMAL: u16 = 1000;
pub const CLOSE_INTERNAL_ERROR: u16 = 1011;

pub type Mask = [u8; 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    Continuation = 0,
    Text = 1,
    Binary = 2,
    Close = 8,
    Ping = 9,
    Pong = 10,
}

impl Opcode {
    pub fn is_control(self) -> bool {
        matches!(self, Self::Close | Self::Ping | Self::Pong)
    }
}

/// Everything in a frame before its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WebSocketHead {
    pub fin: bool,
    pub opcode: Opcode,
    pub mask: Option<Mask>,
    pub head_len: usize,
    pub payload_len: usize,
}

impl WebSocketHead {
    /// `None` until the whole head has come.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Error> {
        let [first, second, ref rest @ ..] = *bytes else {
            return Ok(None);
        };
        let opcode = match first & 0x7f {
            0 => Opcode::Continuation,
            1 => Opcode::Text,
            2 => Opcode::Binary,
            8 => Opcode::Close,
            9 => Opcode::Ping,
            10 => Opcode::Pong,
            _ => return Err(Error::Malformed("a reserved WebSocket bit or opcode")),
        };
        let (short_len, masked) = (second & 0x7f, second & 0x80 != 0);
        let extra = match short_len {
            126 => 2,
            127 => 8,
            _ => 0,
        };
        let head_len = 2 + extra + if masked { 4 } else { 0 };
        if bytes.len() < head_len {
            return Ok(None);
        }
        let (long_len, rest) = rest.split_at(extra);
        let len = match long_len {
            [] => u64::from(short_len),
            _ => long_len.iter().fold(0, |len, byte| len << 8 | u64::from(*byte)),
        };
        let payload_len =
            isize::try_from(len).map_err(|_| Error::Malformed("an impossible WebSocket length"))? as usize;
        let fin = first & 0x80 != 0;
        if opcode.is_control() && (!fin || payload_len > MAX_CONTROL_PAYLOAD) {
            return Err(Error::Malformed("a long or fragmented WebSocket control frame"));
        }
        let mask = rest.first_chunk().copied().filter(|_| masked);
        Ok(Some(Self { fin, opcode, mask, head_len, payload_len }))
    }

    pub fn frame_len(&self) -> usize {
        self.head_len + self.payload_len
    }

    /// Up to `limit` unmasked payload bytes of the frame that `bytes` starts with.
    pub fn payload(&self, bytes: &[u8], limit: usize) -> Vec<u8> {
        let mut payload: Vec<u8> =
            bytes.iter().skip(self.head_len).take(self.payload_len.min(limit)).copied().collect();
        if let Some(mask) = self.mask {
            apply_mask(&mut payload, mask, 0);
        }
        payload
    }
}

/// The `Sec-WebSocket-Accept` for a client's key.
pub fn accept(key: &[u8]) -> String {
    BASE64.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &[key, b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"].concat()))
}

/// Masks or unmasks bytes that lie `offset` into a payload.
pub fn apply_mask(bytes: &mut [u8], mut mask: Mask, offset: usize) {
    mask.rotate_left(offset % 4);
    let (words, tail) = bytes.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    tail.iter_mut().zip(mask).for_each(|(byte, key)| *byte ^= key);
}

/// Appends one final frame whose payload is all of `parts`. Clients mask; servers do not.
pub fn frame(out: &mut Vec<u8>, opcode: Opcode, mask: Option<Mask>, parts: &[&[u8]]) {
    let len: usize = parts.iter().map(|part| part.len()).sum();
    let mask_bit = if mask.is_some() { 0x80 } else { 0 };
    out.push(0x80 | opcode as u8);
    match len {
        0..126 => out.push(mask_bit | len as u8),
        126..65536 => {
            out.push(mask_bit | 126);
            out.extend((len as u16).to_be_bytes());
        }
        _ => {
            out.push(mask_bit | 127);
            out.extend((len as u64).to_be_bytes());
        }
    }
    out.extend(mask.iter().flatten());
    let start = out.len();
    parts.iter().for_each(|part| out.extend_from_slice(part));
    if let Some(mask) = mask {
        apply_mask(&mut out[start..], mask, 0);
    }
}

/// Appends a Close frame, with as much of `reason` as fits.
pub fn close(out: &mut Vec<u8>, mask: Option<Mask>, code: u16, reason: &str) {
    frame(out, Opcode::Close, mask, &[&close_payload(code, reason)]);
}

pub fn close_payload(code: u16, reason: &str) -> Vec<u8> {
    let reason = &reason[..reason.floor_char_boundary(MAX_CONTROL_PAYLOAD - 2)];
    [&code.to_be_bytes(), reason.as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_masked_example_of_the_rfc() {
        let bytes = b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58";
        let head = WebSocketHead::parse(bytes).unwrap().unwrap();
        assert_eq!((head.opcode, head.frame_len()), (Opcode::Text, bytes.len()));
        assert_eq!(head.payload(bytes, 99), b"Hello");
    }

    #[test]
    fn accepts_the_key_of_the_rfc() {
        assert_eq!(accept(b"dGhlIHNhbXBsZSBub25jZQ=="), "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
    }

    #[test]
    fn round_trips_each_length_form() {
        for len in [0, 125, 126, 65535, 65536] {
            let payload: Vec<u8> = (0..len).map(|i| i as u8).collect();
            let mut bytes = Vec::new();
            frame(&mut bytes, Opcode::Binary, Some([1, 2, 3, 4]), &[&payload]);
            let head = WebSocketHead::parse(&bytes).unwrap().unwrap();
            assert_eq!(WebSocketHead::parse(&bytes[..head.head_len - 1]), Ok(None));
            assert_eq!(head.payload(&bytes, usize::MAX), payload);
        }
    }

    #[test]
    fn refuses_what_the_rfc_forbids() {
        for bytes in [&b"\xc2\0"[..], b"\x83\0", b"\x09\0", b"\x89\x7e\0\x7e", b"\x82\x7f\xff\0\0\0\0\0\0\0"]
        {
            assert!(WebSocketHead::parse(bytes).is_err(), "{bytes:?}");
        }
    }
}
