//! One session's protocol: what each frame means, and how to build frames of our own for it.
//!
//! Nothing here rewrites a frame. What we add are frames that touch no compression state.

mod channels;
mod resets;
mod streams;
mod window;

use super::dialect::Dialect;
use super::websocket::{self, Mask, Opcode};
use super::{Error, spdy, status};
use crate::model::cause::Mishap;
use crate::model::{Kind, Tag, Target, WindowSize};
use channels::Channels;
use streams::Streams;
use window::Window;

/// Output is passed on in whole frames, so that a boundary is left when the kubelet dies.
/// This fits every SPDY frame; runtimes send 32 KiB.
pub const MAX_WHOLE_OUTPUT: usize = spdy::HEAD_LEN + spdy::MAX_BODY;
/// Longer input frames are passed on as they arrive.
pub const MAX_WHOLE_INPUT: usize = 64 << 10;
/// How much of a status is kept, to read the exit code from.
const MAX_STATUS: usize = 8 << 10;
/// Tokens name our pings, and must be below this to fit a SPDY ping id.
pub const TOKENS: u32 = 1 << 30;

/// A tag cannot be undone by sending no size, so a terminal that had none gets the usual one.
const USUAL_WINDOW: WindowSize = WindowSize { columns: 80, rows: 24 };

/// The protocol demands a mask, but its purpose, fooling no cache, is already served by TLS.
const MASK: Mask = *b"hang";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Upstream,
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Client => Self::Upstream,
            Self::Upstream => Self::Client,
        }
    }

    fn max_whole(self) -> usize {
        match self {
            Self::Client => MAX_WHOLE_INPUT,
            Self::Upstream => MAX_WHOLE_OUTPUT,
        }
    }

    /// The mask for WebSocket frames sent to this side.
    pub fn mask(self) -> Option<Mask> {
        (self == Self::Upstream).then_some(MASK)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// This many of the user's bytes.
    Payload(usize),
    /// Some of the command's final status.
    Status,
    /// A ping of the client's.
    Ping,
    /// The answer to one of our pings.
    Echo(u32),
    /// GOAWAY or Close.
    Goodbye,
    /// A runtime's report, on this error stream, that the pod has reset one forwarded connection.
    ConnectionReset(u32),
    Other,
}

/// The next frame. Only a payload frame above the bounds is reported before all of it has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    pub meaning: Meaning,
    pub len: usize,
}

/// Where a line for the user goes, if anywhere: never into output that a program may parse.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Console {
    Terminal,
    Stderr,
    Absent,
}

impl Console {
    fn line(self, text: &str) -> String {
        match self {
            Self::Terminal => format!("\r\nhangup: {text}\r\n"),
            Self::Stderr | Self::Absent => format!("hangup: {text}\n"),
        }
    }
}

/// The bytes of a frame that the codec keeps track of.
enum Noted {
    Nothing,
    Status(Vec<u8>),
    Resize(Vec<u8>),
}

enum Multiplexing {
    Spdy(Streams),
    WebSocket(Channels),
}

pub struct Codec {
    pub dialect: Dialect,
    multiplexing: Multiplexing,
    console: Console,
    runs_command: bool,
    status: Vec<u8>,
    /// Only an exec with a terminal has one.
    window: Option<Box<Window>>,
}

impl Codec {
    pub fn new(dialect: Dialect, target: &Target) -> Self {
        let multiplexing = match dialect.carries_spdy() {
            true => Multiplexing::Spdy(Streams::new(dialect, target)),
            false => Multiplexing::WebSocket(Channels::new(dialect, target)),
        };
        let console = match (target.tty && target.stdout, target.stderr) {
            (true, _) => Console::Terminal,
            (false, true) => Console::Stderr,
            (false, false) => Console::Absent,
        };
        let window = (target.tty && target.kind == Kind::Exec).then(|| Box::new(Window::new()));
        Self {
            dialect,
            multiplexing,
            console,
            runs_command: target.kind.runs_command(),
            status: Vec::new(),
            window,
        }
    }

    /// Looks at the frame that `bytes` starts with. `None` asks for more bytes.
    pub fn peek(&self, from: Side, bytes: &[u8]) -> Result<Option<Unit>, Error> {
        match &self.multiplexing {
            Multiplexing::Spdy(streams) => streams.peek(from, bytes),
            Multiplexing::WebSocket(channels) => channels.peek(from, bytes),
        }
    }

    /// Takes note of the peeked frame, which is being passed on.
    pub fn commit(&mut self, from: Side, bytes: &[u8]) -> Result<(), Error> {
        let noted = match &mut self.multiplexing {
            Multiplexing::Spdy(streams) => streams.commit(from, bytes)?,
            Multiplexing::WebSocket(channels) => channels.commit(from, bytes)?,
        };
        match (noted, &mut self.window) {
            (Noted::Status(status), _) => {
                self.status.extend(status.iter().take(MAX_STATUS - self.status.len()))
            }
            (Noted::Resize(sizes), Some(window)) => window.read(&sizes),
            (Noted::Resize(_) | Noted::Nothing, _) => {}
        }
        Ok(())
    }

    /// False while a SPDY exec or attach has opened no stream.
    pub fn opened(&self) -> bool {
        match &self.multiplexing {
            Multiplexing::Spdy(streams) => !self.runs_command || streams.any_opened(),
            Multiplexing::WebSocket(_) => true,
        }
    }

    /// client-go throws away SPDY bytes that reach it together with the 101, so it speaks first.
    pub fn client_listens(&self) -> bool {
        match &self.multiplexing {
            Multiplexing::Spdy(streams) => streams.client_spoke,
            Multiplexing::WebSocket(_) => true,
        }
    }

    /// Whether the client has sent the end of stdin, where the protocol has one.
    pub fn stdin_ended(&self) -> bool {
        match &self.multiplexing {
            Multiplexing::Spdy(streams) => streams.stdin_ended(),
            Multiplexing::WebSocket(channels) => channels.stdin_ended,
        }
    }

    /// The command's own exit code, where the protocol carries one.
    pub fn exit_code(&self) -> Option<u8> {
        status::exit_code(&self.status).filter(|_| self.dialect.has_json_status())
    }

    pub fn runtime_failure(&self) -> Option<Mishap> {
        status::runtime_failure(&self.status)
    }

    /// The answer to the client's ping at the start of `bytes`.
    pub fn pong(&mut self, bytes: &[u8]) -> Vec<u8> {
        match &mut self.multiplexing {
            Multiplexing::Spdy(streams) => streams.pong(bytes),
            Multiplexing::WebSocket(_) => channels::pong(bytes),
        }
    }

    /// A ping whose answer comes back as [`Meaning::Echo`] of `token`.
    pub fn ping(&self, to: Side, token: u32) -> Vec<u8> {
        match self.multiplexing {
            Multiplexing::Spdy(_) => streams::ping(to, token),
            Multiplexing::WebSocket(_) => channels::ping(to, token),
        }
    }

    /// A frame for the client that asks for no reply: a ping would deadlock client-go behind its own stdin.
    pub fn probe(&self) -> Vec<u8> {
        let mut out = Vec::new();
        match self.multiplexing {
            Multiplexing::Spdy(_) => spdy::empty_settings(&mut out),
            Multiplexing::WebSocket(_) => websocket::frame(&mut out, Opcode::Pong, None, &[]),
        }
        out
    }

    /// A `hangup:` line for the user. Empty where the session has no place for one.
    pub fn notice(&self, text: &str) -> Vec<u8> {
        let mut out = Vec::new();
        let line = self.console.line(text);
        match &self.multiplexing {
            Multiplexing::Spdy(streams) => streams.print(&mut out, self.console, line.as_bytes()),
            Multiplexing::WebSocket(channels) => channels.print(&mut out, self.console, line.as_bytes()),
        }
        out
    }

    /// A frame for the runtime that sets the terminal's size. `None` while there is no place for one.
    pub fn resize(&self, tag: Tag) -> Option<Vec<u8>> {
        let window = self.window.as_ref().filter(|window| window.is_between_sizes())?;
        let size = window::encode(match tag {
            Tag::Set(size) => size,
            Tag::Remove => window.latest.unwrap_or(USUAL_WINDOW),
        });
        let mut out = Vec::new();
        let written = match &self.multiplexing {
            Multiplexing::Spdy(streams) => streams.resize(&mut out, &size),
            Multiplexing::WebSocket(channels) => channels.resize(&mut out, &size),
        };
        written.then_some(out)
    }

    /// Whether the client's frame at the start of `bytes` ends the stream of window sizes.
    pub fn ends_resizing(&self, bytes: &[u8]) -> bool {
        matches!(&self.multiplexing, Multiplexing::Spdy(streams) if streams.ends_resizing(bytes))
    }

    /// A frame that begins the status, where and once the protocol allows one.
    ///
    /// client-go takes an empty SPDY error stream for success, however the connection ended. After this
    /// frame, a session that is cut where we cannot say so fails too. A WebSocket shows its own cuts.
    pub fn open_status(&self) -> Option<Vec<u8>> {
        let Multiplexing::Spdy(streams) = &self.multiplexing else { return None };
        let mut out = Vec::new();
        (self.dialect.has_json_status() && streams.open_status(&mut out, status::OPENING)).then_some(out)
    }

    /// The frames that end a session which the runtime never ended, and whether a failure status is among them.
    pub fn failure(&self, why: &str) -> (Vec<u8>, bool) {
        let mut out = self.notice(why);
        let message = format!("hangup: {why}");
        let status = match self.runs_command && self.dialect.has_json_status() {
            true => status::failure(status::CUT_EXIT_CODE, &message),
            false => message.clone().into_bytes(),
        };
        let reported = match &self.multiplexing {
            Multiplexing::Spdy(streams) => streams.fail(&mut out, &status),
            Multiplexing::WebSocket(channels) => channels.fail(&mut out, &status, &message),
        };
        (out, reported && self.runs_command)
    }

    /// GOAWAY or Close.
    pub fn goodbye(&self, to: Side) -> Vec<u8> {
        let mut out = Vec::new();
        match &self.multiplexing {
            Multiplexing::Spdy(streams) => streams.goaway(&mut out),
            Multiplexing::WebSocket(channels) => channels.close(&mut out, to),
        }
        out
    }
}
