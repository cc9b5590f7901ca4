//! Follows the streams of a SPDY session.

use super::resets::Resets;
use super::{Console, Meaning, Noted, Side, Unit};
use crate::model::Target;
use crate::wire::dialect::Dialect;
use crate::wire::spdy::{self, Frame, SpdyHead};
use crate::wire::{Error, headers};

/// Our ping ids start here. Peers count up from 1 or 2.
const OUR_PINGS: u32 = 0x8000_0000;

/// The blocks that open an exec's streams take about 150 bytes.
const MAX_HISTORY: usize = 512;

const ROLES: [&str; 5] = ["error", "stdin", "stdout", "stderr", "resize"];
const ERROR: usize = 0;
const STDIN: usize = 1;
const STDOUT: usize = 2;
const STDERR: usize = 3;
const RESIZE: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stream {
    Unused,
    Expected,
    Requested(u32),
    /// The client has had the reply, so it accepts data.
    Writable(u32),
    Ended(u32),
}

impl Stream {
    fn is(self, id: u32) -> bool {
        matches!(self, Self::Requested(own) | Self::Writable(own) | Self::Ended(own) if own == id)
    }
}

pub struct Streams {
    roles: [Stream; ROLES.len()],
    /// It checks every header block of the client's, because a runtime allocates whatever a block's counts say.
    inflater: Option<Box<headers::Reader>>,
    /// An idle shell must not carry the inflater's weight. So once an exec's streams are open, only their compressed
    /// blocks are kept, from which the inflater can be made again. `None` where the inflater stays.
    history: Option<Vec<u8>>,
    resets: Resets,
    runs_command: bool,
    last_stream: u32,
    pub client_spoke: bool,
}

impl Streams {
    pub fn new(dialect: Dialect, target: &Target) -> Self {
        let runs_command = target.kind.runs_command();
        let resize = target.tty && dialect.version >= Some(3);
        let roles = [true, target.stdin, target.stdout, target.stderr, resize]
            .map(|wanted| if wanted && runs_command { Stream::Expected } else { Stream::Unused });
        Self {
            roles,
            inflater: None,
            history: runs_command.then(Vec::new),
            resets: Resets::default(),
            runs_command,
            last_stream: 0,
            client_spoke: false,
        }
    }

    pub fn any_opened(&self) -> bool {
        self.last_stream != 0
    }

    pub fn stdin_ended(&self) -> bool {
        matches!(self.roles[STDIN], Stream::Ended(_))
    }

    pub fn peek(&self, from: Side, bytes: &[u8]) -> Result<Option<Unit>, Error> {
        let Some(head) = SpdyHead::parse(bytes)? else { return Ok(None) };
        let len = spdy::HEAD_LEN + head.body_len;
        if len > from.max_whole() {
            return Ok(Some(Unit { meaning: Meaning::Payload(head.body_len), len }));
        }
        let Some((frame, len)) = spdy::parse(bytes)? else { return Ok(None) };
        let meaning = match (from, frame) {
            (_, Frame::Data { payload: [], .. }) => Meaning::Other,
            (Side::Upstream, Frame::Data { stream, .. }) if self.roles[ERROR].is(stream) => Meaning::Status,
            (Side::Client, Frame::Data { stream, .. }) if self.roles[RESIZE].is(stream) => Meaning::Other,
            (Side::Upstream, Frame::Data { stream, payload, .. })
                if self.resets.is_report(stream, payload) =>
            {
                Meaning::ConnectionReset(stream)
            }
            (_, Frame::Data { payload, .. }) => Meaning::Payload(payload.len()),
            (Side::Client, Frame::Ping(id)) if id % 2 == 1 => Meaning::Ping,
            (_, Frame::Ping(id)) if id >= OUR_PINGS && id % 2 == parity(from) => {
                Meaning::Echo((id - OUR_PINGS) / 2)
            }
            (_, Frame::GoAway) => Meaning::Goodbye,
            _ => Meaning::Other,
        };
        Ok(Some(Unit { meaning, len }))
    }

    pub fn commit(&mut self, from: Side, bytes: &[u8]) -> Result<Noted, Error> {
        self.client_spoke |= from == Side::Client;
        let Some((frame, _)) = spdy::parse(bytes)? else { return Ok(Noted::Nothing) };
        match (from, frame) {
            (Side::Client, Frame::SynStream { stream, headers }) => {
                self.read_headers(headers, Some(stream))?;
                self.last_stream = self.last_stream.max(stream);
            }
            (Side::Client, Frame::Headers { headers, .. } | Frame::SynReply { headers, .. }) => {
                self.read_headers(headers, None)?;
            }
            (Side::Upstream, Frame::SynReply { stream, .. }) => {
                if let Some(role) = self.roles.iter_mut().find(|role| **role == Stream::Requested(stream)) {
                    *role = Stream::Writable(stream);
                }
            }
            (Side::Upstream, Frame::Data { stream, fin, payload }) => {
                if fin {
                    self.end(stream);
                }
                if self.roles[ERROR].is(stream) {
                    return Ok(Noted::Status(payload.to_vec()));
                }
            }
            (Side::Client, Frame::Data { stream, fin: true, .. }) if self.roles[STDIN].is(stream) => {
                self.end(stream)
            }
            (Side::Client, Frame::Data { stream, fin, payload }) if self.roles[RESIZE].is(stream) => {
                if fin {
                    self.end(stream);
                }
                return Ok(Noted::Resize(payload.to_vec()));
            }
            (_, Frame::Reset { stream }) => self.end(stream),
            _ => {}
        }
        Ok(Noted::Nothing)
    }

    fn read_headers(&mut self, compressed: &[u8], opens: Option<u32>) -> Result<(), Error> {
        let late = self.all_known();
        if late && let Some(history) = self.history.take() {
            self.inflater.insert(Box::default()).inflate(&history)?;
        }
        let block = self.inflater.get_or_insert_default().read(compressed)?;
        if late {
            return Ok(());
        }
        self.history = self.history.take().map(|history| [&history, compressed].concat());
        self.history.take_if(|history| history.len() > MAX_HISTORY);
        let role = ROLES.iter().position(|name| block.get("streamtype") == Some(name.as_bytes()));
        match (role, opens) {
            (Some(role), Some(id)) if self.runs_command => self.roles[role] = Stream::Requested(id),
            (Some(ERROR), Some(id)) => self.resets.error_stream_opened(id),
            _ => {}
        }
        if self.all_known() && self.history.is_some() {
            self.inflater = None;
        }
        Ok(())
    }

    fn all_known(&self) -> bool {
        self.runs_command && !self.roles.contains(&Stream::Expected)
    }

    fn end(&mut self, id: u32) {
        self.resets.stream_ended(id);
        if let Some(role) = self.roles.iter_mut().find(|role| role.is(id)) {
            *role = Stream::Ended(id);
        }
    }

    /// A SPDY ping is answered with itself.
    pub fn pong(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.client_spoke = true;
        bytes.iter().take(spdy::HEAD_LEN + 4).copied().collect()
    }

    pub fn print(&self, out: &mut Vec<u8>, console: Console, line: &[u8]) {
        let role = match console {
            Console::Terminal => STDOUT,
            Console::Stderr => STDERR,
            Console::Absent => return,
        };
        self.write(out, role, false, line);
    }

    /// Returns whether the error stream could take `bytes`. Until every stream is open, nobody reads it.
    pub fn open_status(&self, out: &mut Vec<u8>, bytes: &[u8]) -> bool {
        let opening = |role: &Stream| matches!(role, Stream::Expected | Stream::Requested(_));
        !self.roles.iter().any(opening) && self.write(out, ERROR, false, bytes)
    }

    /// Returns whether the error stream could take `status`.
    pub fn fail(&self, out: &mut Vec<u8>, status: &[u8]) -> bool {
        self.write(out, STDOUT, true, &[]);
        self.write(out, STDERR, true, &[]);
        let reported = self.write(out, ERROR, true, status);
        // With no status, GOAWAY would tell an exec's client that all went well.
        if reported || !self.runs_command {
            self.goaway(out);
        }
        reported
    }

    pub fn ends_resizing(&self, bytes: &[u8]) -> bool {
        let Ok(Some((Frame::Reset { stream } | Frame::Data { stream, fin: true, .. }, _))) =
            spdy::parse(bytes)
        else {
            return false;
        };
        self.roles[RESIZE].is(stream)
    }

    /// Returns whether the resize stream could take `size`.
    pub fn resize(&self, out: &mut Vec<u8>, size: &[u8]) -> bool {
        self.write(out, RESIZE, false, size)
    }

    pub fn goaway(&self, out: &mut Vec<u8>) {
        if self.client_spoke {
            spdy::goaway(out, self.last_stream);
        }
    }

    fn write(&self, out: &mut Vec<u8>, role: usize, fin: bool, bytes: &[u8]) -> bool {
        let Stream::Writable(id) = self.roles[role] else { return false };
        spdy::data(out, id, fin, bytes);
        true
    }
}

pub fn ping(to: Side, token: u32) -> Vec<u8> {
    let mut out = Vec::new();
    spdy::ping(&mut out, OUR_PINGS + token * 2 + parity(to));
    out
}

/// A peer echoes only ids of the other role's parity: clients' are odd, servers' even.
fn parity(peer: Side) -> u32 {
    u32::from(peer == Side::Upstream)
}
