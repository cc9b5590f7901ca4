//! What one leg wraps around the frames that the engine works with.
//!
//! A WebSocket that ends here has an envelope, and inside it the engine sees SPDY on both legs.

use super::Error;
use super::codec::Side;
use super::dialect::Dialect;
use super::translator::Translator;
use super::websocket::{self, Opcode};
use super::websocket_reader::{ControlFrame, WebSocketReader};
use crate::model::{Protocol, Target};

/// kubectl gives up 61 s after its last pong, and megabytes of output can lie ahead of the answer to its
/// ping, in buffers beyond our reach. Any pong will do.
const PONG_EVERY: usize = 256 << 10;

pub struct Envelope {
    side: Side,
    contents: Contents,
    /// The payload of the peer's Close frame, which ends its stream.
    their_close: Option<Vec<u8>>,
    closed: bool,
    has_pinged: bool,
    since_pong: usize,
}

enum Contents {
    /// A SPDY session, cut into messages anywhere.
    Tunnel(WebSocketReader),
    /// The channels of exec and attach, version 5.
    Channels(Translator),
}

impl Envelope {
    /// `None` for a leg whose frames pass as they are.
    pub fn of(side: Side, dialect: Dialect, target: &Target) -> Option<Self> {
        let contents = match dialect.protocol {
            _ if dialect.version.is_none() || (dialect.translated && side == Side::Upstream) => return None,
            Protocol::Tunnel if dialect.translated => Contents::Tunnel(WebSocketReader::as_server()),
            Protocol::Tunnel => Contents::Tunnel(WebSocketReader::default()),
            Protocol::WebSocket if dialect.translated => Contents::Channels(Translator::new(target)),
            Protocol::WebSocket | Protocol::Spdy => return None,
        };
        Some(Self { side, contents, their_close: None, closed: false, has_pinged: false, since_pong: 0 })
    }

    /// The frames that begin a session: `inner` as if the peer had sent them, and `outer` for the peer.
    pub fn begin(&self, inner: &mut Vec<u8>, outer: &mut Vec<u8>) {
        if let Contents::Channels(translator) = &self.contents {
            translator.begin(inner, outer);
        }
    }

    /// False while [`Envelope::open`] would have nowhere to put the peer's data.
    pub fn is_ready(&self) -> bool {
        match &self.contents {
            Contents::Tunnel(_) => true,
            Contents::Channels(translator) => translator.is_ready(),
        }
    }

    pub fn their_close(&self) -> Option<&[u8]> {
        self.their_close.as_deref()
    }

    pub fn has_pinged(&self) -> bool {
        self.has_pinged
    }

    /// Appends to `inner` what `outer` carries, and to `pongs` the answers to its pings.
    pub fn open(&mut self, mut outer: &[u8], inner: &mut Vec<u8>, pongs: &mut Vec<u8>) -> Result<(), Error> {
        while self.their_close.is_none() {
            let control = match &mut self.contents {
                Contents::Tunnel(unwrapper) => unwrapper.unwrap(&mut outer, inner)?,
                Contents::Channels(translator) => translator.read(&mut outer, inner)?,
            };
            match control {
                Some(ControlFrame { opcode: Opcode::Ping, payload }) => {
                    self.has_pinged = true;
                    if !self.closed {
                        websocket::frame(pongs, Opcode::Pong, self.side.mask(), &[&payload]);
                    }
                }
                Some(ControlFrame { opcode: Opcode::Close, payload }) => self.their_close = Some(payload),
                Some(_) => {}
                None => break,
            }
        }
        Ok(())
    }

    /// Appends `inner` to `outer` in the peer's terms. For channels it must be whole frames.
    pub fn seal(&mut self, mut inner: &[u8], outer: &mut Vec<u8>) {
        while !self.closed && !inner.is_empty() {
            let Contents::Channels(translator) = &mut self.contents else {
                return websocket::frame(outer, Opcode::Binary, self.side.mask(), &[inner]);
            };
            self.since_pong += translator.write(&mut inner, outer);
            if translator.is_over() {
                self.close(&websocket::close_payload(websocket::CLOSE_NORMAL, ""), outer);
            } else if self.since_pong >= PONG_EVERY {
                self.since_pong = 0;
                websocket::frame(outer, Opcode::Pong, None, &[]);
            }
        }
    }

    /// Appends what is still owed and a Close frame, once.
    pub fn close(&mut self, payload: &[u8], outer: &mut Vec<u8>) {
        if std::mem::replace(&mut self.closed, true) {
            return;
        }
        if let Contents::Channels(translator) = &mut self.contents {
            translator.write_status(outer);
        }
        websocket::frame(outer, Opcode::Close, self.side.mask(), &[payload]);
    }
}
