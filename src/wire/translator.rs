//! Turns the channels of a version 5 WebSocket into SPDY streams, and back.
//!
//! It is the SPDY client of the session: it opens the streams that the request asked for, in kubectl's
//! order. Data passes as it comes. Only the status is kept, since it must be the last message.

use super::dialect::channel::{self, ERROR, RESIZE, STDERR, STDIN, STDOUT};
use super::spdy::{self, Frame};
use super::websocket::{self, Opcode};
use super::websocket_reader::{ControlFrame, Data, Piece, WebSocketReader};
use super::{Error, headers};
use crate::model::{Kind, Target};

/// Each channel and its `streamtype`. The first has stream id 1, the next 3, and so on.
const STREAMS: [(u8, &str); 5] =
    [(ERROR, "error"), (STDIN, "stdin"), (STDOUT, "stdout"), (STDERR, "stderr"), (RESIZE, "resize")];
/// What kubectl sends at most. A runtime holds 50 frames for a command that is not reading.
const MAX_FRAME: usize = 32 << 10;
/// The limit of Kubernetes' own translator.
const MAX_CLIENT_FRAME: usize = 32 << 20;
/// A status is cut here, which leaves JSON that no client takes for success.
const MAX_STATUS: usize = 128 << 10;
/// Starts the payload of a ping that stands for a SPDY one, ahead of its id.
const SPDY_PING: &[u8] = b"hangup";

pub struct Translator {
    /// In the order of [`STREAMS`].
    streams: [TranslatedStream; STREAMS.len()],
    /// An exec's terminal has no end of input. Told of one, containerd tells the command nothing and stops
    /// reading its output, which is then lost or blocks it for good. In an attach the same signal detaches.
    keeps_stdin_open: bool,
    reader: WebSocketReader,
    message: Message,
    status: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TranslatedStream {
    Unused,
    /// The runtime discards data that comes before its reply.
    Requested,
    Open,
    /// In the one direction that the stream is for.
    Ended,
}

/// The client's current message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Message {
    Between,
    /// Its first byte, the channel, is still to come.
    Unnamed,
    Data(u8),
    /// The close signal, and the channel that it names.
    Signal(Option<u8>),
}

impl Translator {
    pub fn new(target: &Target) -> Self {
        let streams = [true, target.stdin, target.stdout, target.stderr, target.tty]
            .map(|wanted| if wanted { TranslatedStream::Requested } else { TranslatedStream::Unused });
        Self {
            streams,
            keeps_stdin_open: target.kind == Kind::Exec && target.tty,
            reader: WebSocketReader::as_server(),
            message: Message::Between,
            status: Vec::new(),
        }
    }

    /// Opens the streams, and greets the client as a runtime does.
    pub fn begin(&self, frames: &mut Vec<u8>, messages: &mut Vec<u8>) {
        let mut writer = headers::Writer::default();
        for (channel, name) in STREAMS.into_iter().filter(|(channel, _)| self.is_used(*channel)) {
            spdy::syn_stream(frames, stream_id(channel), &writer.write(&[("streamtype", name)]));
        }
        let first = [STDOUT, STDERR].into_iter().find(|channel| self.is_used(*channel)).unwrap_or(ERROR);
        websocket::frame(messages, Opcode::Binary, None, &[&[first]]);
    }

    pub fn is_ready(&self) -> bool {
        !self.streams.contains(&TranslatedStream::Requested)
    }

    /// Whether the status and all output have come.
    pub fn is_over(&self) -> bool {
        let ended = |channel| {
            matches!(self.streams[index(channel)], TranslatedStream::Unused | TranslatedStream::Ended)
        };
        !self.status.is_empty() && [ERROR, STDOUT, STDERR].into_iter().all(ended)
    }

    /// Turns the client's `bytes` into `frames`, and stops early at a control frame.
    pub fn read(&mut self, bytes: &mut &[u8], frames: &mut Vec<u8>) -> Result<Option<ControlFrame>, Error> {
        loop {
            match self.reader.next(bytes)? {
                Some(Piece::Data(data)) => self.read_data(data, frames)?,
                Some(Piece::Control(control)) => {
                    if let Some(id) = echoed_ping(&control) {
                        spdy::ping(frames, id);
                    }
                    return Ok(Some(control));
                }
                None => return Ok(None),
            }
        }
    }

    fn read_data(&mut self, mut data: Data<'_>, frames: &mut Vec<u8>) -> Result<(), Error> {
        const BAD_SIGNAL: Error = Error::Malformed("a close signal that does not name one channel");
        if data.head.payload_len > MAX_CLIENT_FRAME {
            return Err(Error::Oversized("a WebSocket frame of over 32 MiB"));
        }
        if data.offset == 0
            && (data.head.opcode == Opcode::Continuation) == (self.message == Message::Between)
        {
            return Err(Error::Malformed("WebSocket fragments out of order"));
        }
        if self.message == Message::Between {
            self.message = Message::Unnamed;
        }
        while data.len() > 0 {
            self.message = match self.message {
                Message::Between | Message::Unnamed => match data.take_byte() {
                    Some(channel::CLOSE) => Message::Signal(None),
                    channel => channel.map_or(Message::Unnamed, Message::Data),
                },
                Message::Data(channel) => {
                    let payload = data.take(MAX_FRAME);
                    if self.takes_input(channel) {
                        spdy::data_head(frames, stream_id(channel), false, payload.len());
                        payload.append_to(frames);
                    }
                    Message::Data(channel)
                }
                Message::Signal(None) => Message::Signal(data.take_byte()),
                Message::Signal(Some(_)) => return Err(BAD_SIGNAL),
            };
        }
        if data.ends_message() {
            match std::mem::replace(&mut self.message, Message::Between) {
                Message::Signal(Some(channel)) if self.takes_input(channel) => {
                    self.streams[index(channel)] = TranslatedStream::Ended;
                    if !(channel == STDIN && self.keeps_stdin_open) {
                        spdy::data(frames, stream_id(channel), true, &[]);
                    }
                }
                Message::Signal(Some(..=RESIZE)) | Message::Between | Message::Unnamed | Message::Data(_) => {
                }
                Message::Signal(_) => return Err(BAD_SIGNAL),
            }
        }
        Ok(())
    }

    /// Takes one whole frame off `frames` and appends its messages. Returns the output that it carried.
    pub fn write(&mut self, frames: &mut &[u8], messages: &mut Vec<u8>) -> usize {
        let Ok(Some((frame, len))) = spdy::parse(frames) else {
            *frames = &[];
            return 0;
        };
        *frames = &frames[len..];
        match frame {
            Frame::Data { stream, fin, payload } => {
                let Some(channel @ (STDOUT | STDERR | ERROR)) = self.channel_of(stream) else { return 0 };
                if channel == ERROR {
                    self.status.extend(payload.iter().take(MAX_STATUS - self.status.len()));
                } else if !payload.is_empty() {
                    websocket::frame(messages, Opcode::Binary, None, &[&[channel], payload]);
                }
                if fin {
                    self.streams[index(channel)] = TranslatedStream::Ended;
                }
                return payload.len();
            }
            Frame::SynReply { stream, .. } => {
                let requested = |channel: &u8| self.streams[index(*channel)] == TranslatedStream::Requested;
                if let Some(channel) = self.channel_of(stream).filter(requested) {
                    self.streams[index(channel)] = TranslatedStream::Open;
                }
            }
            Frame::Reset { stream } => {
                if let Some(channel) = self.channel_of(stream) {
                    self.streams[index(channel)] = TranslatedStream::Ended;
                }
            }
            Frame::GoAway => self.streams = [TranslatedStream::Ended; STREAMS.len()],
            Frame::Ping(id) => {
                websocket::frame(messages, Opcode::Ping, None, &[SPDY_PING, &id.to_be_bytes()])
            }
            // Such as our probe, which means nothing and asks for no reply. Neither does a pong.
            Frame::Other => websocket::frame(messages, Opcode::Pong, None, &[]),
            Frame::SynStream { .. } | Frame::Headers { .. } => {}
        }
        0
    }

    pub fn write_status(&mut self, messages: &mut Vec<u8>) {
        if !self.status.is_empty() {
            websocket::frame(messages, Opcode::Binary, None, &[&[ERROR], &std::mem::take(&mut self.status)]);
        }
    }

    fn is_used(&self, channel: u8) -> bool {
        self.streams[index(channel)] != TranslatedStream::Unused
    }

    /// Data for any other channel is dropped, as Kubernetes' own translator does.
    fn takes_input(&self, channel: u8) -> bool {
        matches!(channel, STDIN | RESIZE) && self.streams[index(channel)] == TranslatedStream::Open
    }

    fn channel_of(&self, stream: u32) -> Option<u8> {
        let channels = STREAMS.into_iter().map(|(channel, _)| channel);
        channels.filter(|channel| self.is_used(*channel)).find(|channel| stream_id(*channel) == stream)
    }
}

/// `channel` must be one of the five.
fn index(channel: u8) -> usize {
    STREAMS.iter().take_while(|(known, _)| *known != channel).count()
}

fn stream_id(channel: u8) -> u32 {
    index(channel) as u32 * 2 + 1
}

/// A SPDY client echoes only the ids of a server, which are even.
fn echoed_ping(control: &ControlFrame) -> Option<u32> {
    let id = control.payload.strip_prefix(SPDY_PING).filter(|_| control.opcode == Opcode::Pong)?;
    Some(u32::from_be_bytes(id.try_into().ok()?)).filter(|id| id % 2 == 0)
}
