//! Keeps the kubelet from ever blocking on the runtime, in a session that was not taken over.
//!
//! A kubelet that is blocked writing stdin sees neither our FIN nor our RST, and keeps two descriptors for as
//! long as the command lives.
//!
//! Input flows only while little of it is unread by the runtime. Our own PING is the marker: its echo
//! acknowledges everything sent before it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::messages::PacingSuspension;
use super::own_frame::{Inject, OwnFrame};
use super::situation::Situation;
use crate::wire::codec::{Meaning, Side, TOKENS, Unit};

/// With default socket buffers the kubelet blocks above 4 MB. A smaller window costs wake-ups.
pub const WINDOW: u64 = 512 << 10;
const MARK_EVERY: u64 = WINDOW / 2;
/// The first marker goes ahead of anything that could block the runtime. Its echo is what tells a
/// blocked runtime from one that never echoes. Smaller sessions see no marker at all.
pub const FIRST_MARK: u64 = 16 << 10;
const MAX_MARKERS: usize = 8;
/// The token of keepalives, which mark nothing.
pub const KEEPALIVE_TOKEN: u32 = 0;

/// An echo can queue behind stdin inside the runtime, where a repeat overtakes it.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const MAX_RETRY: Duration = Duration::from_secs(30);
/// How long a peer that has never echoed is waited for.
const DEAF_AFTER: Duration = Duration::from_secs(3);
/// Output blocks for moments all the time, which is no reason to give up the guard.
const SUSPEND_AFTER: Duration = Duration::from_millis(100);
const WEDGED_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum PacerMode {
    /// The session is not paced. Input is only counted, to tell at the end whether the kubelet may be blocked.
    Counting,
    Pacing,
    /// Output has been blocked since this time, so no echo can come.
    Suspended(Instant),
    /// Pacing is over, because no marker can go into the input or no echo can be read from the output.
    Off,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Echoing {
    Unproven,
    Proven,
    Deaf,
}

#[derive(Clone, Copy)]
struct EchoWait {
    since: Instant,
    retry_at: Instant,
    backoff: Duration,
}

pub struct Pacer {
    mode: PacerMode,
    runtime: Echoing,
    /// Offsets into the input.
    sent: u64,
    acknowledged: u64,
    marked: Option<u64>,
    /// Unanswered markers, oldest first, as token and offset.
    markers: VecDeque<(u32, u64)>,
    last_token: u32,
    wait: Option<EchoWait>,
}

impl Pacer {
    pub fn new(paces: bool) -> Self {
        Self {
            mode: if paces { PacerMode::Pacing } else { PacerMode::Counting },
            runtime: Echoing::Unproven,
            sent: 0,
            acknowledged: 0,
            marked: None,
            markers: VecDeque::new(),
            last_token: KEEPALIVE_TOKEN,
            wait: None,
        }
    }

    /// Whether so much input is unconfirmed that the kubelet could be blocked.
    pub fn overrun(&self) -> bool {
        self.sent - self.acknowledged > WINDOW
    }

    /// Whether a frame of `len` bytes may start. Sends a marker ahead of it if one is due.
    ///
    /// No marker fits inside a frame, so a frame that is larger than the window waits until the runtime has shown
    /// that it is reading. A runtime reads a frame to its end.
    pub fn admit(&mut self, len: usize, output_full: bool, peers: &mut impl Inject) -> bool {
        if !self.guarding() {
            return true;
        }
        let due = match self.marked {
            None => self.sent.saturating_add(len as u64) > FIRST_MARK,
            Some(marked) => self.sent - marked >= MARK_EVERY,
        };
        if due && !output_full {
            self.mark(peers);
        }
        let fits = (self.sent - self.acknowledged).saturating_add(len as u64) <= WINDOW;
        fits || (self.runtime == Echoing::Proven && self.all_echoed())
    }

    /// Whether the input may end. An echo that met a closed kubelet would reset the rest of it.
    pub fn settled(&self) -> bool {
        !self.guarding() || self.marked.is_none() || self.all_echoed()
    }

    pub fn passed(&mut self, unit: Unit) {
        self.sent += unit.len as u64;
        self.wait = None;
        // The runtime reads nothing after a GOAWAY or Close, markers included.
        if unit.meaning == Meaning::Goodbye {
            self.mode = PacerMode::Off;
        }
    }

    /// Returns whether the runtime is now known to have read more.
    pub fn echoed(&mut self, token: u32) -> bool {
        self.runtime = Echoing::Proven;
        let Some(index) = self.markers.iter().position(|(known, _)| *known == token) else { return false };
        let before = std::mem::replace(&mut self.acknowledged, self.markers[index].1);
        self.markers.drain(..=index);
        self.wait = None;
        self.acknowledged > before
    }

    /// `holding` says that input waits for this pacer. Returns a suspension that begins now.
    pub fn update(
        &mut self,
        situation: &Situation,
        holding: bool,
        peers: &mut impl Inject,
    ) -> Option<PacingSuspension> {
        let (now, output_full_since) = (situation.now, situation.output.full_since);
        if !situation.parsed {
            self.mode = PacerMode::Off;
        } else if matches!(self.mode, PacerMode::Suspended(since) if output_full_since != Some(since)) {
            self.mode = PacerMode::Pacing;
        }
        let waited = self.wait.take();
        if !holding || !self.guarding() {
            return None;
        }
        if let Some(since) = output_full_since {
            // A kubelet with output to write notices a close anyway.
            return (now >= since + SUSPEND_AFTER).then(|| {
                self.mode = PacerMode::Suspended(since);
                PacingSuspension::OutputBlocked
            });
        }
        let mut wait =
            waited.unwrap_or(EchoWait { since: now, retry_at: now + FIRST_RETRY, backoff: FIRST_RETRY });
        if self.runtime == Echoing::Unproven && now >= wait.since + DEAF_AFTER {
            self.runtime = Echoing::Deaf;
            return Some(PacingSuspension::NoEcho);
        }
        if now >= wait.retry_at {
            wait.backoff = (wait.backoff * 2).min(MAX_RETRY);
            wait.retry_at = now + wait.backoff;
            self.markers.back().filter(|(_, offset)| *offset == self.sent).inspect(|(token, _)| {
                peers.inject(OwnFrame::Ping(Side::Upstream, *token));
            });
        }
        if self.markers.back().is_none_or(|(_, offset)| *offset != self.sent) {
            self.mark(peers);
        }
        self.wait = Some(wait);
        None
    }

    /// When a marker of ours may have become what blocks the runtime. The runtime cannot write the echo while
    /// output is full, so it stops reading, and a client that writes everything before it reads would wait for ever.
    pub fn wedged_at(&self, output_full_since: Instant) -> Option<Instant> {
        (!self.markers.is_empty()).then(|| output_full_since + WEDGED_AFTER)
    }

    pub fn deadline(&self, situation: &Situation, holding: bool) -> Option<Instant> {
        let full_since = situation.output.full_since;
        [
            self.wait.map(|wait| wait.retry_at),
            self.wait.filter(|_| self.runtime == Echoing::Unproven).map(|wait| wait.since + DEAF_AFTER),
            full_since.filter(|_| holding && self.guarding()).map(|since| since + SUSPEND_AFTER),
            full_since.and_then(|since| self.wedged_at(since)).filter(|at| *at > situation.now),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn all_echoed(&self) -> bool {
        self.sent == self.acknowledged && self.markers.is_empty()
    }

    fn guarding(&self) -> bool {
        self.mode == PacerMode::Pacing && self.runtime != Echoing::Deaf
    }

    fn mark(&mut self, peers: &mut impl Inject) {
        self.last_token = self.last_token % (TOKENS - 1) + 1;
        if self.markers.len() == MAX_MARKERS {
            self.markers.pop_front();
        }
        self.markers.push_back((self.last_token, self.sent));
        self.marked = Some(self.sent);
        peers.inject(OwnFrame::Ping(Side::Upstream, self.last_token));
    }
}
