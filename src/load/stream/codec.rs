//! SPDY streams and WebSocket channels as one set of numbered channels.

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes, BytesMut};

use super::Protocol;
use crate::wire::codec::Side;
use crate::wire::headers;
use crate::wire::spdy::{self, Frame};
use crate::wire::websocket::{self, Opcode};

/// The limit of Kubernetes' own WebSocket server.
const MAX_MESSAGE: usize = 32 << 20;

/// SPDY's name for each channel, by number.
#[derive(Clone, Copy)]
pub struct StreamTypes(&'static [&'static str]);

impl StreamTypes {
    pub const EXEC: Self = Self(&["stdin", "stdout", "stderr", "error", "resize"]);
    pub const PORT_FORWARD: Self = Self(&["data", "error"]);
}

#[derive(Debug, PartialEq, Eq)]
pub enum LinkEvent {
    /// A SPDY stream has been asked for and answered.
    Opened,
    Data(u8, Bytes),
    Pong,
    /// GOAWAY or Close.
    Goodbye,
    /// The peer closed or reset the connection.
    Closed,
    /// A frame needed nothing more than an answer that is now queued, or the write queue has emptied.
    Other,
}

pub struct ChannelCodec {
    pub(super) outgoing: Vec<u8>,
    pub protocol: Protocol,
    /// The end that we play.
    side: Side,
    names: StreamTypes,
    /// The SPDY stream of each channel, or 0.
    ids: [u32; 5],
    inflater: Option<headers::Reader>,
    deflater: headers::Writer,
    pings: u32,
    /// The channel of the latest WebSocket message, which a continuation belongs to.
    channel: u8,
    /// Set where SPDY travels inside WebSocket messages. It holds at most one message and one unfinished frame.
    tunnel: Option<BytesMut>,
}

impl ChannelCodec {
    pub fn new(protocol: Protocol, side: Side, names: StreamTypes) -> Self {
        Self {
            outgoing: Vec::new(),
            protocol,
            side,
            names,
            ids: [0; 5],
            inflater: None,
            deflater: headers::Writer::default(),
            pings: 0,
            channel: 0,
            tunnel: None,
        }
    }

    /// The client's end of kubectl's port-forward from 1.31 on.
    pub fn tunnelled(names: StreamTypes) -> Self {
        Self { tunnel: Some(BytesMut::new()), ..Self::new(Protocol::Spdy, Side::Client, names) }
    }

    /// Asks for a SPDY stream.
    pub fn open(&mut self, channel: u8, extra: &[(&str, &str)]) {
        let id = self.last_stream().next_multiple_of(2) + 1;
        self.ids[usize::from(channel)] = id;
        let block =
            self.deflater.write(&[&[("streamtype", self.names.0[usize::from(channel)])], extra].concat());
        self.frame(|out| spdy::syn_stream(out, id, &block));
    }

    pub fn data(&mut self, channel: u8, payload: &[u8]) {
        let id = self.ids[usize::from(channel)];
        match self.protocol {
            Protocol::Spdy => self.frame(|out| spdy::data(out, id, false, payload)),
            Protocol::WebSocket => self.message(Opcode::Binary, &[&[channel], payload]),
        }
    }

    pub fn ping(&mut self) {
        self.pings += 1;
        let id = self.pings * 2 - 1;
        match self.protocol {
            Protocol::Spdy => self.frame(|out| spdy::ping(out, id)),
            Protocol::WebSocket => self.message(Opcode::Ping, &[]),
        }
    }

    pub fn goodbye(&mut self) {
        let last = self.last_stream();
        match self.protocol {
            Protocol::Spdy => self.frame(|out| spdy::goaway(out, last)),
            Protocol::WebSocket => self.message(Opcode::Close, &[&websocket::CLOSE_NORMAL.to_be_bytes()]),
        }
    }

    /// Takes one frame off the front of `incoming`, if all of it is there.
    pub fn decode(&mut self, incoming: &mut BytesMut) -> Result<Option<LinkEvent>> {
        match self.protocol {
            Protocol::Spdy if self.tunnel.is_some() => self.decode_tunnel(incoming),
            Protocol::Spdy => self.decode_spdy(incoming),
            Protocol::WebSocket => self.decode_websocket(incoming),
        }
    }

    fn decode_tunnel(&mut self, incoming: &mut BytesMut) -> Result<Option<LinkEvent>> {
        let mut unwrapped = self.tunnel.replace(BytesMut::new()).unwrap_or_default();
        let event = self.decode_spdy(&mut unwrapped);
        self.tunnel = Some(unwrapped);
        match event? {
            None => self.decode_websocket(incoming),
            event => Ok(event),
        }
    }

    fn decode_spdy(&mut self, incoming: &mut BytesMut) -> Result<Option<LinkEvent>> {
        let Some((frame, len)) = spdy::parse(incoming)? else {
            return Ok(None);
        };
        let event = match frame {
            Frame::Data { stream, .. } => match self.ids.iter().position(|id| *id == stream) {
                Some(channel) => {
                    let payload = incoming.split_to(len).split_off(spdy::HEAD_LEN);
                    return Ok(Some(LinkEvent::Data(channel as u8, payload.freeze())));
                }
                None => LinkEvent::Other,
            },
            Frame::SynStream { stream, headers } if self.side == Side::Upstream => {
                let block = self.inflater.get_or_insert_default().read(headers)?;
                let name = block.get("streamtype");
                if let Some(channel) = self.names.0.iter().position(|known| Some(known.as_bytes()) == name) {
                    self.ids[channel] = stream;
                }
                spdy::syn_reply(&mut self.outgoing, stream, &self.deflater.write(&[]));
                LinkEvent::Opened
            }
            Frame::SynReply { .. } => LinkEvent::Opened,
            // A client's pings are odd and a server's even.
            Frame::Ping(id) if (id % 2 == 1) == (self.side == Side::Client) => LinkEvent::Pong,
            Frame::Ping(id) => {
                self.frame(|out| spdy::ping(out, id));
                LinkEvent::Other
            }
            Frame::GoAway => LinkEvent::Goodbye,
            Frame::SynStream { .. } | Frame::Headers { .. } | Frame::Reset { .. } | Frame::Other => {
                LinkEvent::Other
            }
        };
        incoming.advance(len);
        Ok(Some(event))
    }

    fn decode_websocket(&mut self, incoming: &mut BytesMut) -> Result<Option<LinkEvent>> {
        let Some(head) = websocket::WebSocketHead::parse(incoming)? else {
            return Ok(None);
        };
        ensure!(head.payload_len <= MAX_MESSAGE, "a WebSocket frame of over 32 MiB");
        if incoming.len() < head.frame_len() {
            return Ok(None);
        }
        let mut payload = incoming.split_to(head.frame_len()).split_off(head.head_len);
        if let Some(mask) = head.mask {
            websocket::apply_mask(&mut payload, mask, 0);
        }
        if let (Some(unwrapped), Opcode::Binary | Opcode::Continuation) = (&mut self.tunnel, head.opcode) {
            unwrapped.extend_from_slice(&payload);
            return Ok(Some(LinkEvent::Other));
        }
        Ok(Some(match head.opcode {
            Opcode::Binary if !payload.is_empty() => {
                self.channel = payload.get_u8();
                LinkEvent::Data(self.channel, payload.freeze())
            }
            Opcode::Continuation => LinkEvent::Data(self.channel, payload.freeze()),
            Opcode::Ping => {
                self.message(Opcode::Pong, &[&payload]);
                LinkEvent::Other
            }
            Opcode::Pong => LinkEvent::Pong,
            Opcode::Close => LinkEvent::Goodbye,
            Opcode::Binary | Opcode::Text => LinkEvent::Other,
        }))
    }

    /// Queues the SPDY frame that `write` makes.
    fn frame(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if self.tunnel.is_none() {
            return write(&mut self.outgoing);
        }
        let mut frame = Vec::new();
        write(&mut frame);
        self.message(Opcode::Binary, &[&frame]);
    }

    fn message(&mut self, opcode: Opcode, parts: &[&[u8]]) {
        websocket::frame(&mut self.outgoing, opcode, self.side.other().mask(), parts);
    }

    fn last_stream(&self) -> u32 {
        self.ids.into_iter().max().unwrap_or(0)
    }
}
