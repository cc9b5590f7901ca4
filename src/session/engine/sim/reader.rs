//! The reading half of a scripted peer.

use super::{ERROR, RESIZE, Sim, message};
use crate::model::Protocol;
use crate::wire::codec::Side;
use crate::wire::spdy;
use crate::wire::tunnel::Unwrapper;
use crate::wire::websocket::{Opcode, WebSocketHead};

/// A peer that reads what the proxy sends it, echoes pings and keeps the rest.
pub struct PeerReader {
    side: Side,
    unwrapper: Unwrapper,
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
    pub sizes: usize,
    /// Answers that are still to be sent.
    pub echoes: Vec<u8>,
}

impl PeerReader {
    pub fn new(side: Side) -> Self {
        let (unwrapper, unread, frames, status, echoes) = Default::default();
        Self {
            side,
            unwrapper,
            unread,
            frames,
            status,
            pings: 0,
            clients_pings: 0,
            pongs: 0,
            probes: 0,
            sizes: 0,
            echoes,
        }
    }

    pub fn read(&mut self, sim: &Sim) {
        let received = sim.link(self.side).take();
        let mut rest = &received[..];
        if sim.is_tunnelled(self.side) {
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
            sim.send(self.side, &std::mem::take(&mut self.echoes));
            self.read(sim);
        }
    }

    fn spdy(&mut self, bytes: &[u8]) -> Option<usize> {
        let (frame, len) = spdy::parse(bytes).unwrap()?;
        match frame {
            spdy::Frame::Ping(1) if self.side == Side::Upstream => self.clients_pings += 1,
            spdy::Frame::Ping(1) => self.pongs += 1,
            spdy::Frame::Ping(id) => {
                assert_eq!(id % 2 == 1, self.side == Side::Upstream, "a real peer would not echo this id");
                self.pings += 1;
                spdy::ping(&mut self.echoes, id);
            }
            spdy::Frame::Data { stream: RESIZE, .. } => self.sizes += 1,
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
        assert_eq!(head.mask.is_some(), self.side == Side::Upstream);
        match (head.opcode, &head.payload(bytes, 1024)[..]) {
            (Opcode::Pong, []) => self.probes += 1,
            (Opcode::Binary, [4, ..]) => self.sizes += 1,
            (Opcode::Pong, _) => self.pongs += 1,
            (Opcode::Ping, b"alive?") => self.clients_pings += 1,
            (Opcode::Ping, payload) => {
                self.pings += 1;
                self.echoes.extend(message(self.side, Opcode::Pong, &[payload]));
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
