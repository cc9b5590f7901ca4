//! Keeps the kubelet from ever blocking on the runtime, in a session that was not taken over.
//!
//! A kubelet that is blocked writing stdin sees neither our FIN nor our RST, and keeps two descriptors for as
//! long as the command lives.
//!
//! Input flows only while little of it is unread by the runtime. Our own ping is the marker: its echo
//! acknowledges everything sent before it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::wire::codec::TOKENS;

/// With default socket buffers the kubelet blocks above 4 MB. A smaller window costs wake-ups.
pub const WINDOW: u64 = 512 << 10;
const MARK_EVERY: u64 = WINDOW / 2;
/// The first marker goes ahead of anything that could block the runtime. Its echo is what tells a
/// blocked runtime from one that never echoes. Smaller sessions see no marker at all.
pub const FIRST_MARK: u64 = 16 << 10;
const MAX_MARKERS: usize = 8;
/// The token of keepalives, which mark nothing.
pub const NO_MARK: u32 = 0;

/// An echo can queue behind stdin inside the runtime, where a repeat overtakes it.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const MAX_RETRY: Duration = Duration::from_secs(30);
/// How long a peer that has never echoed is waited for.
const DEAF_AFTER: Duration = Duration::from_secs(3);
/// Output blocks for moments all the time, which is no reason to give up the guard.
const SUSPEND_AFTER: Duration = Duration::from_millis(100);
const WEDGED_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspension {
    /// Echoes are stuck behind output that the client is not reading.
    OutputBlocked,
    /// The peer has never echoed.
    NoEcho,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// The session is not paced. Input is only counted, to tell at the end whether the kubelet may be blocked.
    Counting,
    Pacing,
    /// Output is blocked, so no echo can come.
    Suspended,
    /// For good: no marker can go into the input, or no echo be read from the output.
    Off,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Runtime {
    Unproven,
    Echoes,
    Deaf,
}

#[derive(Clone, Copy)]
struct Wait {
    since: Instant,
    retry_at: Instant,
    backoff: Duration,
}

pub struct Pacer {
    mode: Mode,
    runtime: Runtime,
    /// Offsets into the input.
    sent: u64,
    acknowledged: u64,
    marked: Option<u64>,
    /// Unanswered markers, oldest first, as token and offset.
    markers: VecDeque<(u32, u64)>,
    last_token: u32,
    wait: Option<Wait>,
    output_blocked_since: Option<Instant>,
}

impl Pacer {
    pub fn new(paces: bool) -> Self {
        Self {
            mode: if paces { Mode::Pacing } else { Mode::Counting },
            runtime: Runtime::Unproven,
            sent: 0,
            acknowledged: 0,
            marked: None,
            markers: VecDeque::new(),
            last_token: NO_MARK,
            wait: None,
            output_blocked_since: None,
        }
    }

    pub fn stop(&mut self) {
        self.mode = Mode::Off;
        self.wait = None;
    }

    /// Whether so much input is unconfirmed that the kubelet could be blocked.
    pub fn overrun(&self) -> bool {
        self.sent - self.acknowledged > WINDOW
    }

    /// The marker to send ahead of a frame of `len` bytes, if one is due.
    pub fn marker_before(&mut self, len: usize) -> Option<u32> {
        let due = match self.marked {
            None => self.sent.saturating_add(len as u64) > FIRST_MARK,
            Some(marked) => self.sent - marked >= MARK_EVERY,
        };
        (due && self.may_mark()).then(|| self.mark())
    }

    /// Whether a frame of `len` bytes may start. No marker fits inside a frame, so one that is larger than
    /// the window waits until the runtime has shown that it is reading. A runtime reads a frame to its end.
    pub fn admits(&self, len: usize) -> bool {
        let fits = (self.sent - self.acknowledged).saturating_add(len as u64) <= WINDOW;
        !self.guarding() || fits || (self.runtime == Runtime::Echoes && self.all_echoed())
    }

    /// Whether the input may end. An echo that met a closed kubelet would reset the rest of it.
    pub fn settled(&self) -> bool {
        !self.guarding() || self.marked.is_none() || self.all_echoed()
    }

    pub fn sent(&mut self, len: usize) {
        if len > 0 {
            self.sent += len as u64;
            self.wait = None;
        }
    }

    /// Returns whether the runtime is now known to have read more.
    pub fn echoed(&mut self, token: u32) -> bool {
        self.runtime = Runtime::Echoes;
        let Some(index) = self.markers.iter().position(|(known, _)| *known == token) else { return false };
        let before = std::mem::replace(&mut self.acknowledged, self.markers[index].1);
        self.markers.drain(..=index);
        self.wait = None;
        self.acknowledged > before
    }

    /// Call while input is held back, at a frame boundary. Returns a marker to send.
    pub fn waiting(&mut self, now: Instant) -> Option<u32> {
        if !self.may_mark() {
            return None;
        }
        let first = Wait { since: now, retry_at: now + FIRST_RETRY, backoff: FIRST_RETRY };
        let wait = self.wait.get_or_insert(first);
        match self.markers.back() {
            Some((token, offset)) if *offset == self.sent => (now >= wait.retry_at).then(|| {
                wait.backoff = (wait.backoff * 2).min(MAX_RETRY);
                wait.retry_at = now + wait.backoff;
                *token
            }),
            _ => Some(self.mark()),
        }
    }

    /// Brings the pacer up to date. Returns a suspension that begins now.
    pub fn update(&mut self, output_blocked: bool, input_held: bool, now: Instant) -> Option<Suspension> {
        self.output_blocked_since = output_blocked.then(|| self.output_blocked_since.unwrap_or(now));
        if self.mode == Mode::Suspended && !output_blocked {
            self.mode = Mode::Pacing;
        }
        if output_blocked || !input_held {
            self.wait = None;
        }
        if !input_held || !self.guarding() {
            return None;
        }
        // A kubelet with output to write notices a close anyway.
        if self.output_blocked_since.is_some_and(|since| now >= since + SUSPEND_AFTER) {
            self.mode = Mode::Suspended;
            return Some(Suspension::OutputBlocked);
        }
        if self.runtime == Runtime::Unproven && self.wait.is_some_and(|wait| now >= wait.since + DEAF_AFTER) {
            self.runtime = Runtime::Deaf;
            return Some(Suspension::NoEcho);
        }
        None
    }

    /// Whether a marker of ours may be what blocks the runtime: it cannot write the echo, so it stops
    /// reading, and a client that writes everything before it reads would wait for ever.
    pub fn may_have_wedged(&self, now: Instant) -> bool {
        self.wedged_at().is_some_and(|at| now >= at)
    }

    pub fn deadline(&self, input_held: bool, now: Instant) -> Option<Instant> {
        let held = input_held && self.guarding();
        let wait = self.wait.filter(|_| held);
        [
            wait.map(|wait| wait.retry_at),
            wait.filter(|_| self.runtime == Runtime::Unproven).map(|wait| wait.since + DEAF_AFTER),
            self.output_blocked_since.filter(|_| held).map(|since| since + SUSPEND_AFTER),
            self.wedged_at().filter(|at| *at > now),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn wedged_at(&self) -> Option<Instant> {
        self.output_blocked_since.filter(|_| !self.markers.is_empty()).map(|since| since + WEDGED_AFTER)
    }

    fn all_echoed(&self) -> bool {
        self.sent == self.acknowledged && self.markers.is_empty()
    }

    pub fn guarding(&self) -> bool {
        self.mode == Mode::Pacing && self.runtime != Runtime::Deaf
    }

    fn may_mark(&self) -> bool {
        self.guarding() && self.output_blocked_since.is_none()
    }

    fn mark(&mut self) -> u32 {
        self.last_token = self.last_token % (TOKENS - 1) + 1;
        if self.markers.len() == MAX_MARKERS {
            self.markers.pop_front();
        }
        self.markers.push_back((self.last_token, self.sent));
        self.marked = Some(self.sent);
        self.last_token
    }
}
