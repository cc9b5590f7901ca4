//! A client's side of one exec or port-forward.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use tokio::time::{Instant, sleep_until, timeout};

use super::STEP_TIMEOUT;
use crate::load::stream::{CHUNK, ChannelLink, LinkEvent, Protocol};
use crate::model::text;
use crate::wire::dialect::channel;
use crate::wire::status;

/// How much of the status, of stderr and of a short command's output is kept.
const MAX_KEPT: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct ClientStyle {
    pub protocol: Protocol,
    pub ping_interval: Duration,
    /// Offer WebSocket v5 to a kubelet too, and not only to an apiserver.
    pub always_v5: bool,
}

pub struct ClientSession {
    pub link: ChannelLink,
    style: ClientStyle,
    /// `None` while a SPDY ping awaits its echo: client-go sends one at a time.
    next_ping: Option<Instant>,
    status: Vec<u8>,
    stderr: Vec<u8>,
    ended: bool,
    /// Whether the session ended with a GOAWAY or Close, and not with a broken connection.
    ended_in_order: bool,
}

impl ClientSession {
    pub fn new(link: ChannelLink, style: ClientStyle) -> Self {
        let next_ping = Some(Instant::now() + style.ping_interval);
        Self {
            link,
            style,
            next_ping,
            status: Vec::new(),
            stderr: Vec::new(),
            ended: false,
            ended_in_order: false,
        }
    }

    /// Opens a stream and awaits the reply, as client-go does. WebSocket channels need no opening.
    pub async fn open(&mut self, channel: u8, headers: &[(&str, &str)]) -> Result<()> {
        if self.style.protocol == Protocol::Spdy {
            self.link.codec.open(channel, headers);
            while timeout(STEP_TIMEOUT, self.step()).await.ok().context("nothing came for a minute")??
                != LinkEvent::Opened
            {
                ensure!(!self.ended, "the connection closed before its streams were open");
            }
        }
        Ok(())
    }

    /// Sets when the first ping is sent.
    pub fn ping_after(&mut self, delay: Duration) {
        self.next_ping = self.next_ping.map(|_| Instant::now() + delay);
    }

    /// Queues input, which is written while any other method waits.
    pub fn queue(&mut self, input: &[u8]) {
        input.chunks(CHUNK).for_each(|chunk| self.link.codec.data(channel::STDIN, chunk));
    }

    /// Writes all that is queued, for as long as that takes. Output that comes meanwhile is dropped.
    pub async fn flush(&mut self) -> Result<()> {
        while self.link.backlog() > 0 && !self.ended {
            self.step().await?;
        }
        if self.ended || self.link.write_failed {
            return Err(self.ending());
        }
        Ok(())
    }

    /// The next piece of stdout, or `None` at the end.
    pub async fn read(&mut self) -> Result<Option<Bytes>> {
        let next = async {
            while !self.ended {
                if let LinkEvent::Data(channel::STDOUT, bytes) = self.step().await?
                    && !bytes.is_empty()
                {
                    return Ok(Some(bytes));
                }
            }
            Ok(None)
        };
        timeout(STEP_TIMEOUT, next).await.ok().context("no output came for a minute")?
    }

    /// Reads a short command's output to the end, and requires exit code 0.
    pub async fn output(&mut self) -> Result<String> {
        let mut output = Vec::new();
        while let Some(bytes) = self.read().await? {
            output.extend(bytes);
            ensure!(output.len() <= MAX_KEPT, "the command printed more than it should");
        }
        if self.exit_code() != Some(0) {
            return Err(self.ending());
        }
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    /// Sends `input` to a `cat` and requires the same back.
    pub async fn echo(&mut self, mut input: &[u8]) -> Result<()> {
        self.queue(input);
        while !input.is_empty() {
            let Some(bytes) = self.read().await? else { return Err(self.ending()) };
            let Some(rest) = input.strip_prefix(&*bytes) else {
                bail!("the echo differs from what was sent")
            };
            input = rest;
        }
        Ok(())
    }

    /// Only pings, until the server ends the session.
    pub async fn idle(&mut self) {
        while !self.ended && self.step().await.is_ok() {}
    }

    pub fn exit_code(&self) -> Option<u8> {
        status::exit_code(&self.status)
    }

    /// Whether any byte of a status has arrived.
    pub fn status_began(&self) -> bool {
        !self.status.is_empty()
    }

    /// Whether kubectl would exit 0. Over SPDY it takes even a broken connection for a success.
    pub fn looks_successful(&self) -> bool {
        let orderly = self.ended_in_order || self.style.protocol == Protocol::Spdy;
        self.exit_code() == Some(0) || (orderly && !self.status_began())
    }

    pub fn stderr(&self) -> String {
        text::printable(String::from_utf8_lossy(&self.stderr).trim())
    }

    /// How the session ended, for when it should not have.
    pub fn ending(&self) -> anyhow::Error {
        let status: serde_json::Value = serde_json::from_slice(&self.status).unwrap_or_default();
        match (self.exit_code(), status["message"].as_str()) {
            (Some(code), _) => anyhow!("exit code {code} {}", self.stderr()),
            (None, Some(message)) => anyhow!("{}", text::printable(message)),
            (None, None) => anyhow!("the session ended without a status"),
        }
    }

    async fn step(&mut self) -> Result<LinkEvent> {
        let now = Instant::now();
        let later = Some(now + self.style.ping_interval);
        if self.next_ping.is_some_and(|due| due <= now) {
            self.link.codec.ping();
            self.next_ping = later.filter(|_| self.style.protocol == Protocol::WebSocket);
        }
        let event = tokio::select! {
            biased;
            event = self.link.next_event(true) => event?,
            () = sleep_until(self.next_ping.unwrap_or(now)), if self.next_ping.is_some() => LinkEvent::Other,
        };
        let keep = |kept: &mut Vec<u8>, bytes: &[u8]| kept.extend(bytes.iter().take(MAX_KEPT - kept.len()));
        match &event {
            LinkEvent::Data(channel::ERROR, bytes) => keep(&mut self.status, bytes),
            LinkEvent::Data(channel::STDERR, bytes) => keep(&mut self.stderr, bytes),
            LinkEvent::Pong => self.next_ping = self.next_ping.or(later),
            LinkEvent::Goodbye => (self.ended, self.ended_in_order) = (true, true),
            LinkEvent::Closed => self.ended = true,
            LinkEvent::Data(..) | LinkEvent::Opened | LinkEvent::Other => {}
        }
        Ok(event)
    }
}
