//! SPDY and WebSocket frames. The readers are strict, and panic at anything that Go would refuse.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::{Buf, BytesMut};

use super::text;

/// A protocol, and the subprotocol that the kubelet picks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    Spdy(&'static str),
    WebSocket(&'static str),
    /// Port-forward's SPDY inside WebSocket messages.
    Tunnel,
}

impl Wire {
    pub const SPDY: Self = Self::Spdy("v4.channel.k8s.io");
    pub const WEBSOCKET: Self = Self::WebSocket("v4.channel.k8s.io");
    pub const V5: Self = Self::WebSocket("v5.channel.k8s.io");
    pub const USUAL: [Self; 2] = [Self::SPDY, Self::WEBSOCKET];
    pub const PORT_FORWARD: [Self; 3] = [Self::Spdy("portforward.k8s.io"), Self::WEBSOCKET, Self::Tunnel];
    /// Every form of exec that can carry a failure.
    pub const EXEC: [Self; 9] = [
        Self::Spdy("v2.channel.k8s.io"),
        Self::Spdy("v3.channel.k8s.io"),
        Self::SPDY,
        Self::WebSocket(""),
        Self::WebSocket("channel.k8s.io"),
        Self::WebSocket("base64.channel.k8s.io"),
        Self::WEBSOCKET,
        Self::WebSocket("v4.base64.channel.k8s.io"),
        Self::V5,
    ];

    pub fn subprotocol(self) -> &'static str {
        match self {
            Self::Spdy(name) | Self::WebSocket(name) => name,
            Self::Tunnel => "SPDY/3.1+portforward.k8s.io",
        }
    }

    pub fn has_channels(self) -> bool {
        matches!(self, Self::WebSocket(_))
    }

    pub fn has_json_status(self) -> bool {
        ["v4.", "v5."].iter().any(|version| self.subprotocol().starts_with(version))
    }

    fn is_base64(self) -> bool {
        self.subprotocol().contains("base64")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// On a SPDY stream or a WebSocket channel.
    Data(u32, Vec<u8>),
    /// With its compressed headers.
    Open(u32, Vec<u8>),
    Reply(u32),
    Reset(u32, u32),
    Ping(Vec<u8>),
    Pong(Vec<u8>),
    Settings,
    GoAway,
    Close(u16, String),
}

/// One side's view of a session's frames.
pub struct Codec {
    pub wire: Wire,
    pub is_client: bool,
    tunnelled: BytesMut,
}

impl Codec {
    pub fn new(wire: Wire, is_client: bool) -> Self {
        Self { wire, is_client, tunnelled: BytesMut::new() }
    }

    pub fn encode(&self, frame: &Frame) -> Vec<u8> {
        let message = |opcode: u8, payload: &[u8]| websocket_frame(0x80 | opcode, self.is_client, payload);
        match (self.wire, frame) {
            (_, Frame::Close(code, reason)) => message(8, &[&code.to_be_bytes(), reason.as_bytes()].concat()),
            (Wire::Spdy(_), _) => encode_spdy(frame),
            // Go writes a frame field by field, so messages and frames do not line up.
            (Wire::Tunnel, _) => {
                let bytes = encode_spdy(frame);
                [
                    message(2, &bytes[..3]),
                    message(2, &bytes[3..10.min(bytes.len())]),
                    message(2, bytes.get(10..).unwrap_or_default()),
                ]
                .concat()
            }
            (_, Frame::Data(channel, bytes)) if self.wire.is_base64() => {
                message(1, format!("{channel}{}", BASE64.encode(bytes)).as_bytes())
            }
            (_, Frame::Data(channel, bytes)) => message(2, &[&[*channel as u8], &bytes[..]].concat()),
            (_, Frame::Ping(bytes)) => message(9, bytes),
            (_, Frame::Pong(bytes)) => message(10, bytes),
            _ => panic!("WebSocket has no {frame:?}"),
        }
    }

    pub fn decode(&mut self, unread: &mut BytesMut) -> Option<Frame> {
        if let Wire::Spdy(_) = self.wire {
            return decode_spdy(unread, self.is_client);
        }
        loop {
            if let Some(frame) = decode_spdy(&mut self.tunnelled, self.is_client) {
                return Some(frame);
            }
            let (opcode, payload) = decode_websocket(unread, !self.is_client)?;
            return Some(match opcode {
                2 if self.wire == Wire::Tunnel => {
                    self.tunnelled.extend_from_slice(&payload);
                    continue;
                }
                1 if self.wire.is_base64() => {
                    Frame::Data(u32::from(payload[0] - b'0'), BASE64.decode(&payload[1..]).unwrap())
                }
                2 if !self.wire.is_base64() => Frame::Data(payload[0].into(), payload[1..].to_vec()),
                8 => Frame::Close(u16::from_be_bytes([payload[0], payload[1]]), text(&payload[2..])),
                9 => Frame::Ping(payload),
                10 => Frame::Pong(payload),
                _ => panic!("opcode {opcode} on {:?}", self.wire),
            });
        }
    }

    pub fn unfinished_bytes(&self) -> usize {
        self.tunnelled.len()
    }
}

pub fn spdy_control(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[0x80, 3, 0, kind], &(body.len() as u32).to_be_bytes(), body].concat()
}

pub fn spdy_data(stream: u32, fin: bool, body: &[u8]) -> Vec<u8> {
    [&stream.to_be_bytes(), &(u32::from(fin) << 24 | body.len() as u32).to_be_bytes(), body].concat()
}

fn encode_spdy(frame: &Frame) -> Vec<u8> {
    match frame {
        Frame::Data(stream, bytes) => spdy_data(*stream, bytes.is_empty(), bytes),
        Frame::Open(stream, headers) => {
            spdy_control(1, &[&stream.to_be_bytes()[..], &[0; 6], headers].concat())
        }
        Frame::Reply(stream) => spdy_control(2, &stream.to_be_bytes()),
        Frame::Reset(stream, status) => {
            spdy_control(3, &[stream.to_be_bytes(), status.to_be_bytes()].concat())
        }
        Frame::Ping(id) | Frame::Pong(id) => spdy_control(6, id),
        Frame::GoAway => spdy_control(7, &[0; 8]),
        Frame::Settings | Frame::Close(..) => panic!("no peer sends {frame:?}"),
    }
}

fn decode_spdy(unread: &mut BytesMut, is_client: bool) -> Option<Frame> {
    let mut head = unread.get(..8)?;
    let (word, len) = (head.get_u32(), head.get_u32() as usize & 0xff_ffff);
    let mut body = (unread.len() >= 8 + len).then(|| unread.split_to(8 + len).split_off(8))?;
    Some(match (word, len) {
        (..0x8000_0000, _) => Frame::Data(word, body.to_vec()),
        (0x8003_0001, 10..) => Frame::Open(body.get_u32(), body[6..].to_vec()),
        (0x8003_0002, 4..) => Frame::Reply(body.get_u32()),
        (0x8003_0003, 8) => Frame::Reset(body.get_u32(), body.get_u32()),
        (0x8003_0004, 4) => Frame::Settings,
        // Clients own the odd ids.
        (0x8003_0006, 4) if (body[3] % 2 == 1) == is_client => Frame::Pong(body.to_vec()),
        (0x8003_0006, 4) => Frame::Ping(body.to_vec()),
        (0x8003_0007, 8) => Frame::GoAway,
        _ => panic!("a SPDY frame {word:#x} of {len} bytes"),
    })
}

/// `first` holds the final bit and the opcode.
pub fn websocket_frame(first: u8, masked: bool, payload: &[u8]) -> Vec<u8> {
    let (bit, len) = (u8::from(masked) << 7, payload.len());
    let mut frame = match len {
        ..126 => vec![first, bit | len as u8],
        126..65_536 => [&[first, bit | 126][..], &(len as u16).to_be_bytes()].concat(),
        _ => [[first, bit | 127].as_slice(), &(len as u64).to_be_bytes()].concat(),
    };
    // Masking bulk data is slow in a debug build, and a mask of zeros is as valid as any.
    let mask = if masked && len < 4096 { [0x37, 0xfa, 0x21, 0x3d] } else { [0; 4] };
    frame.extend(mask.iter().filter(|_| masked));
    [frame, apply(mask, payload.to_vec())].concat()
}

fn decode_websocket(unread: &mut BytesMut, masked: bool) -> Option<(u8, Vec<u8>)> {
    let mut rest = &unread[..];
    let (first, second) = (rest.try_get_u8().ok()?, rest.try_get_u8().ok()?);
    assert_eq!(
        (first & 0xf0, second & 0x80 != 0),
        (0x80, masked),
        "a fragment, a reserved bit or a wrong mask"
    );
    let len = match second & 0x7f {
        126 => rest.try_get_u16().ok()?.into(),
        127 => rest.try_get_u64().ok()? as usize,
        len => len.into(),
    };
    let mask = if masked { rest.try_get_u32().ok()? } else { 0 };
    let payload = apply(mask.to_be_bytes(), rest.get(..len)?.to_vec());
    unread.advance(unread.len() - rest.len() + len);
    Some((first & 0x0f, payload))
}

fn apply(mask: [u8; 4], mut bytes: Vec<u8>) -> Vec<u8> {
    if mask != [0; 4] {
        (0..bytes.len()).for_each(|at| bytes[at] ^= mask[at % 4]);
    }
    bytes
}
