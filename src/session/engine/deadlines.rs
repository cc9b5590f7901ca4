//! Which of the operator's deadlines run in which situation, and since when.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ending::{Ending, Stage};
use super::half::{Holding, Situation, Source};
use super::policy::Policy;
use super::terms::Terms;
use super::timers::{Timer, Timers};
use crate::model::{Reason, State, Target};
use crate::policy::{IdleCounts, Rule};

const MAX_WARNING: Duration = Duration::from_secs(60);
const STUCK_AFTER: Duration = Duration::from_secs(1);

pub struct Deadlines {
    policy: Arc<Policy>,
    terms: Terms,
    /// It has a terminal, which is warned ahead of the idle deadline and the maximum age.
    warns: bool,
    started: Instant,
    /// When a new rule last changed the idle deadline, and the maximum age.
    idle_changed: Instant,
    age_changed: Instant,
    input_waiting_since: Option<Instant>,
    output_waiting_since: Option<Instant>,
    half_closed_since: Option<Instant>,
    last_payload: Instant,
    last_input: Instant,
    last_keepalive: Instant,
    /// Timers that have fired without ending the session, and the time that they were set for.
    spent: Vec<(Timer, Instant)>,
}

impl Deadlines {
    pub fn new(policy: Arc<Policy>, target: &Target, now: Instant) -> Self {
        Self {
            terms: Terms::new(&policy, target),
            warns: target.tty && !policy.observe,
            started: now,
            idle_changed: now,
            age_changed: now,
            input_waiting_since: None,
            output_waiting_since: None,
            half_closed_since: None,
            last_payload: now,
            last_input: now,
            last_keepalive: now,
            spent: Vec::new(),
            policy,
        }
    }

    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    /// The time that the session has already been idle, or open, counts under the new rule.
    pub fn set_rule(&mut self, rule: Option<Arc<Rule>>, now: Instant) {
        let (idle, age) = ((self.terms.idle(), self.terms.idle_counts()), self.terms.max_age());
        self.terms.rule = rule;
        if idle != (self.terms.idle(), self.terms.idle_counts()) {
            self.idle_changed = now;
        }
        if age != self.terms.max_age() {
            self.age_changed = now;
        }
    }

    pub fn last_payload(&self) -> Instant {
        self.last_payload
    }

    /// How long ahead of a deadline of this length the user is warned.
    pub fn warning(&self, timeout: Option<Duration>) -> Option<Duration> {
        timeout.filter(|_| self.warns).map(|timeout| (timeout / 4).min(MAX_WARNING))
    }

    pub fn input_waiting_since(&self) -> Option<Instant> {
        self.input_waiting_since
    }

    /// When input will have waited for `--blind-stall-timeout` with no payload moving.
    pub fn input_overdue_at(&self) -> Option<Instant> {
        self.after(self.input_waiting_since, self.policy.blind_stall)
    }

    /// When input will have waited for longer than a busy command makes it.
    pub fn input_stuck_at(&self) -> Option<Instant> {
        self.after(self.input_waiting_since, Some(STUCK_AFTER))
    }

    pub fn payload_moved(&mut self, at: Instant) {
        if at >= self.last_payload {
            (self.last_payload, self.last_keepalive) = (at, at);
        }
    }

    /// Input is payload too.
    pub fn input_moved(&mut self, at: Instant) {
        self.last_input = self.last_input.max(at);
        self.payload_moved(at);
    }

    pub fn kept_alive(&mut self, now: Instant) {
        self.last_keepalive = now;
    }

    /// Keeps `timer`, which was set for `at`, from firing again until its time has changed.
    pub fn spend(&mut self, timer: Timer, at: Instant) {
        self.spent.retain(|(other, _)| *other != timer);
        self.spent.push((timer, at));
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
            timers.set(timer, at.filter(|at| !self.spent.contains(&(timer, *at))));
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
        // Once the command has ended, nobody can be expected to type while its output arrives.
        let last_use = match self.terms.idle_counts() {
            IdleCounts::Input if ending.awaits_finale() => self.last_input,
            IdleCounts::Input | IdleCounts::Any => self.last_payload,
        };
        let (idle_at, warn_idle) = self.with_warning(last_use, self.terms.idle(), self.idle_changed);
        set(Timer::Idle, idle_at.filter(|_| !resting));
        if is_open(ending) {
            set(Timer::WarnIdle, warn_idle);
            if ending.awaits_finale() && !input.said_goodbye {
                let (age_at, warn_age) =
                    self.with_warning(self.started, self.terms.max_age(), self.age_changed);
                set(Timer::Age, age_at);
                set(Timer::WarnAge, warn_age);
            }
            let interval = policy.keepalive.filter(|_| waiting_since.is_none());
            set(Timer::KeepAlive, interval.map(|interval| self.last_keepalive + interval));
        }
    }

    /// The reason and the length of a deadline that ends the session.
    pub fn limit(&self, timer: Timer) -> (Reason, Option<Duration>) {
        match timer {
            Timer::Upgrade => (Reason::UpgradeTimeout, self.policy.upgrade),
            Timer::BlindStall => (Reason::BlindStallTimeout, self.policy.blind_stall),
            Timer::Stall => (Reason::StallTimeout, self.policy.stall),
            Timer::Idle | Timer::WarnIdle => (Reason::IdleTimeout, self.terms.idle()),
            Timer::Age | Timer::WarnAge => (Reason::MaxAge, self.terms.max_age()),
            _ => (Reason::HalfCloseTimeout, self.policy.half_close),
        }
    }

    /// A deadline, and when to warn of it. A terminal has its whole warning even after a rule `changed`.
    fn with_warning(
        &self,
        since: Instant,
        timeout: Option<Duration>,
        changed: Instant,
    ) -> (Option<Instant>, Option<Instant>) {
        let warning = self.warning(timeout);
        let at = timeout.map(|timeout| (since + timeout).max(changed + warning.unwrap_or_default()));
        (at, at.zip(warning).map(|(at, warning)| at - warning))
    }

    /// These deadlines start again when payload moves.
    fn after(&self, since: Option<Instant>, timeout: Option<Duration>) -> Option<Instant> {
        Some(since?.max(self.last_payload) + timeout?)
    }
}

fn is_open(ending: &Ending) -> bool {
    matches!(ending.stage(), Stage::Live(State::Opening | State::Open))
}
