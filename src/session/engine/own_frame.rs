//! The frames that hangup itself writes into a session, and the one place that decides whether each fits.

use super::leg::Leg;
use super::peers::Peers;
use crate::model::Tag;
use crate::wire::codec::Side;
use crate::wire::spdy;

#[derive(Clone, Copy)]
pub enum OwnFrame<'a> {
    /// A PING, whose echo comes back with this token.
    Ping(Side, u32),
    /// The answer to the PING that is next in the client's inbox.
    Pong,
    /// A frame for the client that means nothing and asks for no reply.
    Probe,
    /// A `hangup:` line for the user.
    Notice(&'a str),
    /// The first byte of the status.
    StatusOpening,
    /// The FIN of this SPDY stream.
    EndOfStream(u32),
    /// A size for the command's terminal.
    Resize(Tag),
    /// A `hangup:` line and a failure status. It counts as written only if the session had a place for the status.
    Failure(&'a str),
    /// A `hangup:` line and a goodbye, with no status.
    LastNotice(&'a str),
    /// GOAWAY or Close.
    Goodbye(Side),
}

/// When a frame may be written. Every frame also needs a boundary between the frames that are passing.
enum When {
    Always,
    /// Until the destination has been sent a GOAWAY or Close.
    BeforeGoodbye,
    /// The same, and only if the destination is reading: the session can do without this frame.
    IfConvenient,
}

/// All that a feature may do to the connections.
pub trait Inject {
    /// Returns whether the frame was written. One that does not fit now is not kept for later.
    fn inject(&mut self, frame: OwnFrame<'_>) -> bool;
}

impl<L: Leg> Inject for Peers<L> {
    fn inject(&mut self, frame: OwnFrame<'_>) -> bool {
        use Side::{Client, Upstream};
        let (parsed, codec) = (self.is_parsed(), &mut self.codec);
        let mut complete = true;
        let (to, when, bytes) = match frame {
            // Where output is relayed unread, the echo would reach the client.
            OwnFrame::Ping(Upstream, token) => {
                (Upstream, When::BeforeGoodbye, parsed.then(|| codec.ping(Upstream, token)))
            }
            OwnFrame::Ping(Client, token) => (Client, When::Always, Some(codec.ping(Client, token))),
            OwnFrame::Pong => (Client, When::Always, Some(codec.pong(self.client.inbox.unread()))),
            OwnFrame::Probe => (Client, When::IfConvenient, codec.client_listens().then(|| codec.probe())),
            OwnFrame::Notice(text) => (Client, When::IfConvenient, Some(codec.notice(text))),
            OwnFrame::StatusOpening => (Client, When::Always, codec.open_status()),
            OwnFrame::EndOfStream(stream) => {
                let mut fin = Vec::new();
                spdy::data(&mut fin, stream, true, &[]);
                (Client, When::Always, Some(fin))
            }
            OwnFrame::Resize(tag) => (Upstream, When::IfConvenient, codec.resize(tag).filter(|_| parsed)),
            OwnFrame::Failure(why) => {
                let frames;
                (frames, complete) = codec.failure(why);
                (Client, When::BeforeGoodbye, Some(frames))
            }
            OwnFrame::LastNotice(why) => {
                (Client, When::BeforeGoodbye, Some([codec.notice(why), codec.goodbye(Client)].concat()))
            }
            OwnFrame::Goodbye(to) => (to, When::BeforeGoodbye, Some(codec.goodbye(to))),
        };
        let Some(bytes) = bytes.filter(|_| self.fits(to, &when)) else { return false };
        self.send_admitted(to.other());
        match frame {
            OwnFrame::Pong => self.client.reply(&bytes),
            _ => self.endpoint(to).send(&bytes),
        }
        self.goodbye_sent |= matches!(frame, OwnFrame::Goodbye(Upstream));
        complete
    }
}

impl<L: Leg> Peers<L> {
    fn fits(&mut self, to: Side, when: &When) -> bool {
        let had_goodbye = if to == Side::Client { self.upstream.said_goodbye } else { self.goodbye_sent };
        let (source, destination) = self.pair(to.other());
        source.at_boundary()
            && match when {
                When::Always => true,
                When::BeforeGoodbye => !had_goodbye,
                When::IfConvenient => !had_goodbye && !destination.outbox.is_full(),
            }
    }
}
