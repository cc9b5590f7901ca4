//! Which of the operator's deadlines run in which situation, and since when.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ending::{Ending, Stage};
use super::half::{Holding, Situation, Source};
use super::policy::Policy;
use super::timers::{Timer, Timers};
use crate::model::{Reason, State, Target};

const MAX_IDLE_WARNING: Duration = Duration::from_secs(60);

pub struct Deadlines {
    policy: Arc<Policy>,
    idle: Option<Duration>,
    /// How long before the idle deadline a terminal is warned.
    warning: Option<Duration>,
    started: Instant,
    input_waiting_since: Option<Instant>,
    output_waiting_since: Option<Instant>,
    half_closed_since: Option<Instant>,
    quiet: Quiet,
}

/// The time since payload last moved, and what has been done once in it.
struct Quiet {
    since: Instant,
    last_keepalive: Instant,
    /// One bit for each [`Timer`].
    silenced: u16,
}

impl Quiet {
    fn since(since: Instant) -> Self {
        Self { since, last_keepalive: since, silenced: 0 }
    }
}

impl Deadlines {
    pub fn new(policy: Arc<Policy>, target: &Target, now: Instant) -> Self {
        let idle = policy.idle.of(target);
        let warned = target.tty && !policy.observe;
        Self {
            idle,
            warning: idle.filter(|_| warned).map(|idle| (idle / 4).min(MAX_IDLE_WARNING)),
            started: now,
            input_waiting_since: None,
            output_waiting_since: None,
            half_closed_since: None,
            quiet: Quiet::since(now),
            policy,
        }
    }

    pub fn last_payload(&self) -> Instant {
        self.quiet.since
    }

    pub fn idle_warning(&self) -> Duration {
        self.warning.unwrap_or_default()
    }

    pub fn input_waiting_since(&self) -> Option<Instant> {
        self.input_waiting_since
    }

    /// When input will have waited for `--blind-stall-timeout` with no payload moving.
    pub fn input_overdue_at(&self) -> Option<Instant> {
        self.after(self.input_waiting_since, self.policy.blind_stall)
    }

    pub fn payload_moved(&mut self, at: Instant) {
        if at >= self.quiet.since {
            self.quiet = Quiet::since(at);
        }
    }

    pub fn kept_alive(&mut self, now: Instant) {
        self.quiet.last_keepalive = now;
    }

    /// Keeps `timer` from firing again until payload has moved.
    pub fn silence(&mut self, timer: Timer) {
        self.quiet.silenced |= 1 << timer as u16;
    }

    /// Each stage has the whole of `--half-close-timeout`.
    pub fn stage_changed(&mut self) {
        self.half_closed_since = None;
    }

    /// The client's time to collect the reason for a cut starts with the cut.
    pub fn session_cut(&mut self, now: Instant) {
        self.output_waiting_since = self.output_waiting_since.map(|_| now);
    }

    /// Notes when each timed condition began.
    pub fn track(&mut self, situation: &Situation, ending: &Ending, now: Instant) {
        let Situation { input, output, holding, .. } = situation;
        let one_side_closed = !is_open(ending) || input.said_goodbye || output.said_goodbye;
        let undelivered = input.flow.waits() || output.flow.waits() || *holding != Holding::Nothing;
        // When a wait has just ended, more input may be about to come from a client that wrote and left.
        if self.input_waiting_since.is_some() {
            self.kept_alive(now);
        }
        for (since, holds) in [
            (&mut self.input_waiting_since, input.flow.waits()),
            (&mut self.output_waiting_since, output.flow.waits()),
            (&mut self.half_closed_since, one_side_closed && !undelivered),
        ] {
            *since = holds.then(|| since.unwrap_or(now));
        }
    }

    pub fn arm(&self, timers: &mut Timers, situation: &Situation, ending: &Ending) {
        let Situation { input, output, holding, .. } = situation;
        let policy = &*self.policy;
        let mut set = |timer: Timer, at: Option<Instant>| {
            timers.set(timer, at.filter(|_| self.quiet.silenced & 1 << timer as u16 == 0));
        };
        set(Timer::HalfClose, self.after(self.half_closed_since, policy.half_close));
        if let Some(cut) = ending.cut() {
            return set(Timer::Collect, self.after(self.output_waiting_since, cut.patience));
        }
        let opening = ending.stage() == Stage::Live(State::Opening);
        set(Timer::Upgrade, self.after(opening.then_some(self.started), policy.upgrade));
        set(Timer::BlindStall, self.input_overdue_at().filter(|_| input.source != Source::Open));
        let waiting_since = [self.input_waiting_since, self.output_waiting_since].into_iter().flatten().min();
        set(Timer::Stall, self.after(waiting_since, policy.stall));
        // A hold has its own bound, and the reader behind it is not idle.
        let resting = *holding != Holding::Nothing && !output.flow.waits();
        let idle_at = self.after(Some(self.started), self.idle);
        set(Timer::Idle, idle_at.filter(|_| !resting));
        if is_open(ending) {
            set(Timer::WarnIdle, idle_at.zip(self.warning).map(|(at, warning)| at - warning));
            let interval = policy.keepalive.filter(|_| waiting_since.is_none());
            set(Timer::KeepAlive, interval.map(|interval| self.quiet.last_keepalive + interval));
        }
    }

    /// The reason and the length of a deadline that ends the session.
    pub fn limit(&self, timer: Timer) -> (Reason, Option<Duration>) {
        match timer {
            Timer::Upgrade => (Reason::UpgradeTimeout, self.policy.upgrade),
            Timer::BlindStall => (Reason::BlindStallTimeout, self.policy.blind_stall),
            Timer::Stall => (Reason::StallTimeout, self.policy.stall),
            Timer::Idle => (Reason::IdleTimeout, self.idle),
            _ => (Reason::HalfCloseTimeout, self.policy.half_close),
        }
    }

    /// Every deadline starts again when payload moves.
    fn after(&self, since: Option<Instant>, timeout: Option<Duration>) -> Option<Instant> {
        Some(since?.max(self.quiet.since) + timeout?)
    }
}

fn is_open(ending: &Ending) -> bool {
    matches!(ending.stage(), Stage::Live(State::Opening | State::Open))
}
