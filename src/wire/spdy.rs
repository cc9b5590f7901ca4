//! SPDY/3.1 frames, as Kubernetes uses them.

use super::{Error, take_u32};

pub const HEAD_LEN: usize = 8;
pub const MAX_BODY: usize = (1 << 24) - 1;
/// Real control frames are under 200 bytes.
const MAX_CONTROL_BODY: usize = 32 << 10;

const VERSION: [u8; 2] = [0x80, 3];
const STREAM_MASK: u32 = 0x7fff_ffff;
const FIN: u8 = 1;

const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const SETTINGS: u16 = 4;
const PING: u16 = 6;
const GOAWAY: u16 = 7;
const HEADERS: u16 = 8;
const WINDOW_UPDATE: u16 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Data {
        stream: u32,
        fin: bool,
        payload: &'a [u8],
    },
    /// `headers` is compressed: see [`super::headers`].
    SynStream {
        stream: u32,
        headers: &'a [u8],
    },
    SynReply {
        stream: u32,
        headers: &'a [u8],
    },
    Headers {
        stream: u32,
        headers: &'a [u8],
    },
    Reset {
        stream: u32,
    },
    Ping(u32),
    GoAway,
    /// SETTINGS, WINDOW_UPDATE or a type that we do not know.
    Other,
}

/// The first eight bytes of a frame.
#[derive(Clone, Copy, Debug)]
pub struct SpdyHead {
    word: u32,
    flags: u8,
    pub body_len: usize,
}

impl SpdyHead {
    /// `None` until eight bytes have come.
    pub fn parse(mut bytes: &[u8]) -> Result<Option<Self>, Error> {
        let (Some(word), Some(sizes)) = (take_u32(&mut bytes), take_u32(&mut bytes)) else {
            return Ok(None);
        };
        let head = Self { word, flags: (sizes >> 24) as u8, body_len: sizes as usize & MAX_BODY };
        if head.data_stream().is_none() {
            if word.to_be_bytes()[..2] != VERSION {
                return Err(Error::Malformed("not SPDY version 3"));
            }
            if head.body_len > MAX_CONTROL_BODY {
                return Err(Error::Oversized("a SPDY control frame of over 32 KiB"));
            }
        }
        Ok(Some(head))
    }

    /// The stream of a DATA frame.
    pub fn data_stream(&self) -> Option<u32> {
        (self.word <= STREAM_MASK).then_some(self.word)
    }

    fn frame<'a>(&self, mut body: &'a [u8]) -> Option<Frame<'a>> {
        if let Some(stream) = self.data_stream() {
            return Some(Frame::Data { stream, fin: self.flags & FIN != 0, payload: body });
        }
        let id = take_u32(&mut body);
        let stream = id.map(|id| id & STREAM_MASK);
        Some(match self.word as u16 {
            SYN_STREAM => Frame::SynStream { stream: stream?, headers: body.get(6..)? },
            SYN_REPLY => Frame::SynReply { stream: stream?, headers: body },
            HEADERS => Frame::Headers { stream: stream?, headers: body },
            RST_STREAM if self.body_len == 8 => Frame::Reset { stream: stream? },
            PING if self.body_len == 4 => Frame::Ping(id?),
            GOAWAY if self.body_len == 8 => Frame::GoAway,
            // A runtime allocates by this count before it reads a single setting.
            SETTINGS if u64::from(id?) * 8 == body.len() as u64 => Frame::Other,
            WINDOW_UPDATE if self.body_len == 8 => Frame::Other,
            RST_STREAM | PING | GOAWAY | SETTINGS | WINDOW_UPDATE => return None,
            _ => Frame::Other,
        })
    }
}

/// The first frame of `bytes` and its length, or `None` until all of it has come.
pub fn parse(bytes: &[u8]) -> Result<Option<(Frame<'_>, usize)>, Error> {
    let Some(head) = SpdyHead::parse(bytes)? else {
        return Ok(None);
    };
    let len = HEAD_LEN + head.body_len;
    let Some(body) = bytes.get(HEAD_LEN..len) else {
        return Ok(None);
    };
    let frame = head.frame(body).ok_or(Error::Malformed("a SPDY control frame of the wrong length"))?;
    Ok(Some((frame, len)))
}

/// `payload` must not be longer than [`MAX_BODY`].
pub fn data(out: &mut Vec<u8>, stream: u32, fin: bool, payload: &[u8]) {
    data_head(out, stream, fin, payload.len());
    out.extend_from_slice(payload);
}

/// The caller appends the `len` bytes of payload.
pub fn data_head(out: &mut Vec<u8>, stream: u32, fin: bool, len: usize) {
    debug_assert!(len <= MAX_BODY);
    out.extend(stream.to_be_bytes());
    out.extend((u32::from(fin) << 24 | len as u32).to_be_bytes());
}

pub fn syn_stream(out: &mut Vec<u8>, stream: u32, headers: &[u8]) {
    control(out, SYN_STREAM, &[&stream.to_be_bytes(), &[0; 6], headers]);
}

pub fn syn_reply(out: &mut Vec<u8>, stream: u32, headers: &[u8]) {
    control(out, SYN_REPLY, &[&stream.to_be_bytes(), headers]);
}

pub fn ping(out: &mut Vec<u8>, id: u32) {
    control(out, PING, &[&id.to_be_bytes()]);
}

pub fn goaway(out: &mut Vec<u8>, last_stream: u32) {
    control(out, GOAWAY, &[&last_stream.to_be_bytes(), &[0; 4]]);
}

/// A frame that means nothing and asks for no reply.
pub fn empty_settings(out: &mut Vec<u8>) {
    control(out, SETTINGS, &[&[0; 4]]);
}

fn control(out: &mut Vec<u8>, kind: u16, body: &[&[u8]]) {
    let len: usize = body.iter().map(|part| part.len()).sum();
    out.extend(VERSION);
    out.extend(kind.to_be_bytes());
    out.extend((len as u32).to_be_bytes());
    body.iter().for_each(|part| out.extend_from_slice(part));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_known_bytes() {
        assert_eq!(parse(b"\x80\x03\0\x06\0\0\0\x04\0\0\0\x07rest"), Ok(Some((Frame::Ping(7), 12))));
        let frame = Frame::Data { stream: 3, fin: true, payload: b"hi" };
        assert_eq!(parse(b"\0\0\0\x03\x01\0\0\x02hi"), Ok(Some((frame, 10))));
    }

    #[test]
    fn waits_for_the_whole_frame() {
        let mut bytes = Vec::new();
        syn_stream(&mut bytes, 5, b"block");
        for end in 0..bytes.len() {
            assert_eq!(parse(&bytes[..end]), Ok(None));
        }
        assert_eq!(parse(&bytes), Ok(Some((Frame::SynStream { stream: 5, headers: b"block" }, bytes.len()))));
    }

    #[test]
    fn tells_malformed_from_oversized() {
        assert!(matches!(parse(b"\x80\x02\0\x06\0\0\0\x04"), Err(Error::Malformed(_))));
        assert!(matches!(parse(b"\x80\x03\0\x01\0\0\0\x01x"), Err(Error::Malformed(_))));
        assert!(matches!(parse(b"\x80\x03\0\x01\0\xff\xff\xff"), Err(Error::Oversized(_))));
    }
}
