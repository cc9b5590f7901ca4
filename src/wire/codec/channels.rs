//! Follows the channels of a WebSocket session.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::{Console, MAX_STATUS, Meaning, Noted, Side, Unit};
use crate::model::Target;
use crate::wire::Error;
use crate::wire::dialect::{Dialect, channel};
use crate::wire::websocket::{self, CLOSE_INTERNAL_ERROR, CLOSE_NORMAL, Opcode, WebSocketHead};

/// Starts the payload of our pings, ahead of the token.
const OUR_PINGS: &[u8] = b"hangup";
/// In port-forward, the error channel of the first port.
const FIRST_PORT_ERROR: u8 = 1;

/// A message whose last fragment is still to come.
#[derive(Clone, Copy)]
struct Fragmented {
    /// `None` while all its fragments have been empty.
    channel: Option<u8>,
}

pub struct Channels {
    base64: bool,
    runs_command: bool,
    /// By [`Side`].
    fragmented: [Option<Fragmented>; 2],
    /// A port-forward channel starts with its port number, and text may only follow that.
    port_announced: bool,
    pub stdin_ended: bool,
}

impl Channels {
    pub fn new(dialect: Dialect, target: &Target) -> Self {
        let runs_command = target.kind.runs_command();
        Self {
            base64: dialect.base64,
            runs_command,
            fragmented: [None; 2],
            port_announced: false,
            stdin_ended: false,
        }
    }

    pub fn peek(&self, from: Side, bytes: &[u8]) -> Result<Option<Unit>, Error> {
        let Some(head) = WebSocketHead::parse(bytes)? else { return Ok(None) };
        let len = head.frame_len();
        let meaning = match head.opcode {
            _ if len > from.max_whole() => Meaning::Payload(self.decoded_len(head.payload_len - 1)),
            _ if len > bytes.len() => return Ok(None),
            Opcode::Close => Meaning::Goodbye,
            Opcode::Ping if from == Side::Client => Meaning::Ping,
            Opcode::Ping => Meaning::Other,
            Opcode::Pong => token(&head.payload(bytes, usize::MAX)).map_or(Meaning::Other, Meaning::Echo),
            Opcode::Text | Opcode::Binary | Opcode::Continuation => {
                let (channel, prefix) = self.channel(from, &head, bytes);
                match (from, channel.filter(|_| self.runs_command)) {
                    // Servers open with a bare channel byte, which can name the error channel.
                    _ if head.payload_len == prefix => Meaning::Other,
                    (Side::Upstream, Some(channel::ERROR)) => Meaning::Status,
                    (Side::Client, Some(channel::RESIZE)) | (_, Some(channel::CLOSE)) => Meaning::Other,
                    _ => Meaning::Payload(self.decoded_len(head.payload_len - prefix)),
                }
            }
        };
        Ok(Some(Unit { meaning, len }))
    }

    pub fn commit(&mut self, from: Side, bytes: &[u8]) -> Result<Noted, Error> {
        let Some(head) = WebSocketHead::parse(bytes)?.filter(|head| !head.opcode.is_control()) else {
            return Ok(Noted::Nothing);
        };
        let (channel, prefix) = self.channel(from, &head, bytes);
        self.fragmented[from as usize] = (!head.fin).then_some(Fragmented { channel });
        self.port_announced |= from == Side::Upstream && channel == Some(FIRST_PORT_ERROR);
        if from == Side::Client && channel == Some(channel::CLOSE) {
            self.stdin_ended |= head.payload(bytes, 3) == [channel::CLOSE, channel::STDIN];
        }
        let noted = match (from, channel.filter(|_| self.runs_command)) {
            (Side::Upstream, Some(channel::ERROR)) => Noted::Status,
            (Side::Client, Some(channel::RESIZE)) if head.frame_len() <= bytes.len() => Noted::Resize,
            _ => return Ok(Noted::Nothing),
        };
        let payload = head.payload(bytes, prefix + MAX_STATUS).split_off(prefix);
        Ok(noted(if self.base64 { BASE64.decode(payload).unwrap_or_default() } else { payload }))
    }

    /// A data frame's channel, and how many of its payload bytes name that channel.
    fn channel(&self, from: Side, head: &WebSocketHead, bytes: &[u8]) -> (Option<u8>, usize) {
        if let (Opcode::Continuation, Some(Fragmented { channel: Some(channel) })) =
            (head.opcode, self.fragmented[from as usize])
        {
            return (Some(channel), 0);
        }
        let Some(first) = bytes.get(head.head_len).filter(|_| head.payload_len > 0) else {
            return (None, 0);
        };
        let first = first ^ head.mask.map_or(0, |mask| mask[0]);
        (Some(if self.base64 { first.wrapping_sub(b'0') } else { first }), 1)
    }

    fn decoded_len(&self, len: usize) -> usize {
        if self.base64 { len.div_ceil(4) * 3 } else { len }
    }

    pub fn print(&self, out: &mut Vec<u8>, console: Console, line: &[u8]) {
        let channel = match console {
            Console::Terminal => channel::STDOUT,
            Console::Stderr => channel::STDERR,
            Console::Absent => return,
        };
        if self.runs_command {
            self.write(out, channel, line);
        }
    }

    /// Returns whether `status` could be sent. If not, the close code carries the failure.
    pub fn fail(&self, out: &mut Vec<u8>, status: &[u8], message: &str) -> bool {
        if self.runs_command && self.write(out, channel::ERROR, status) {
            // Any other code would make kubectl ignore the status.
            self.close(out, Side::Client);
            return true;
        }
        if !self.runs_command && self.port_announced {
            self.write(out, FIRST_PORT_ERROR, status);
        }
        websocket::close(out, None, CLOSE_INTERNAL_ERROR, message);
        false
    }

    pub fn close(&self, out: &mut Vec<u8>, to: Side) {
        let whole = self.fragmented[to.other() as usize].is_none();
        websocket::close(out, to.mask(), if whole { CLOSE_NORMAL } else { CLOSE_INTERNAL_ERROR }, "");
    }

    /// Returns whether `size` could be sent.
    pub fn resize(&self, out: &mut Vec<u8>, size: &[u8]) -> bool {
        self.write_to(Side::Upstream, out, channel::RESIZE, size)
    }

    fn write(&self, out: &mut Vec<u8>, channel: u8, bytes: &[u8]) -> bool {
        self.write_to(Side::Client, out, channel, bytes)
    }

    fn write_to(&self, to: Side, out: &mut Vec<u8>, channel: u8, bytes: &[u8]) -> bool {
        if self.fragmented[to.other() as usize].is_some() {
            return false;
        }
        if self.base64 {
            websocket::frame(
                out,
                Opcode::Text,
                to.mask(),
                &[&[b'0' + channel], BASE64.encode(bytes).as_bytes()],
            );
        } else {
            websocket::frame(out, Opcode::Binary, to.mask(), &[&[channel], bytes]);
        }
        true
    }
}

pub fn ping(to: Side, token: u32) -> Vec<u8> {
    let mut out = Vec::new();
    websocket::frame(&mut out, Opcode::Ping, to.mask(), &[OUR_PINGS, &token.to_be_bytes()]);
    out
}

pub fn pong(ping: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    if let Ok(Some(head)) = WebSocketHead::parse(ping) {
        websocket::frame(&mut out, Opcode::Pong, None, &[&head.payload(ping, usize::MAX)]);
    }
    out
}

fn token(pong: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(pong.strip_prefix(OUR_PINGS)?.try_into().ok()?))
}
