//! The reading half of a scripted peer.

use super::{ERROR, RESIZE, Sim, message};
use crate::model::Protocol;
use crate::wire::codec::Side;
use crate::wire::spdy;
use crate::wire::websocket::{Opcode, WebSocketHead};
use crate::wire::websocket_reader::WebSocketReader;

/// A peer that reads what the proxy sends it, echoes pings and keeps the rest.
#[derive(Default)]
pub struct PeerReader {
    is_runtime: bool,
    unwrapper: WebSocketReader,
    pub unread: Vec<u8>,
    /// Every frame but pings, pongs, probes and window sizes, exactly as it came.
    pub frames: Vec<u8>,
    pub status: Vec<u8>,
    /// The proxy's own.
    pub pings: usize,
    /// Those of the client that were passed on, as they are inside a long frame of output.
    pub clients_pings: usize,
    pub pongs: usize,
    pub probes: usize,
    /// Answers that are still to be sent.
    pub echoes: Vec<u8>,
}

impl PeerReader {
    pub fn new(side: Side) -> Self {
        Self { is_runtime: side == Side::Upstream, ..Self::default() }
    }

    fn side(&self) -> Side {
        if self.is_runtime { Side::Upstream } else { Side::Client }
    }

    pub fn read(&mut self, sim: &Sim) {
        let received = sim.link(self.side()).take();
        let mut rest = &received[..];
        if sim.is_tunnelled(self.side()) {
            while self.unwrapper.unwrap(&mut rest, &mut self.unread).unwrap().is_some() {}
        }
        self.unread.extend(rest);
        let unread = std::mem::take(&mut self.unread);
        let mut rest = &unread[..];
        while let Some(len) =
            if sim.protocol == Protocol::WebSocket { self.websocket(rest) } else { self.spdy(rest) }
        {
            rest = &rest[len..];
        }
        self.unread = rest.to_vec();
    }

    /// Reads and echoes until the proxy has nothing more to say.
    pub fn keep_up(&mut self, sim: &mut Sim) {
        self.read(sim);
        while !self.echoes.is_empty() {
            sim.send(self.side(), &std::mem::take(&mut self.echoes));
            self.read(sim);
        }
    }

    fn spdy(&mut self, bytes: &[u8]) -> Option<usize> {
        let (frame, len) = spdy::parse(bytes).unwrap()?;
        match frame {
            spdy::Frame::Ping(1) if self.is_runtime => self.clients_pings += 1,
            spdy::Frame::Ping(1) => self.pongs += 1,
            spdy::Frame::Ping(id) => {
                assert_eq!(id % 2 == 1, self.is_runtime, "a real peer would not echo this id");
                self.pings += 1;
                spdy::ping(&mut self.echoes, id);
            }
            spdy::Frame::Data { stream: RESIZE, .. } => {}
            spdy::Frame::Other => self.probes += 1,
            _ => self.frames.extend(&bytes[..len]),
        }
        if let spdy::Frame::Data { stream: ERROR, payload, .. } = frame {
            self.status.extend(payload);
        }
        Some(len)
    }

    fn websocket(&mut self, bytes: &[u8]) -> Option<usize> {
        let head = WebSocketHead::parse(bytes).unwrap().filter(|head| head.frame_len() <= bytes.len())?;
        assert_eq!(head.mask.is_some(), self.is_runtime);
        match (head.opcode, &head.payload(bytes, 1024)[..]) {
            (Opcode::Pong, []) => self.probes += 1,
            (Opcode::Binary, [4, ..]) => {}
            (Opcode::Pong, _) => self.pongs += 1,
            (Opcode::Ping, b"alive?") => self.clients_pings += 1,
            (Opcode::Ping, payload) => {
                self.pings += 1;
                self.echoes.extend(message(self.side(), Opcode::Pong, &[payload]));
            }
            (opcode, payload) => {
                if let (Opcode::Binary, [3, status @ ..]) = (opcode, payload) {
                    self.status.extend(status);
                }
                self.frames.extend(&bytes[..head.frame_len()]);
            }
        }
        Some(head.frame_len())
    }
}
