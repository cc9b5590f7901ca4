//! Every deadline that ends a session or warns of its end: when it runs, and what happens when it passes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::activity::Activity;
use super::lifecycle::Lifecycle;
use super::settings::Settings;
use super::situation::{Situation, Source, StreamSetup, Withheld};
use super::timeouts::Timeouts;
use crate::model::{Reason, State, Target};
use crate::policy::{IdleCounts, Rule};

const MAX_WARNING: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Deadline {
    pub at: Instant,
    pub reason: Reason,
    pub action: Action,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Leave upstream, and give a client that is not reading this long to collect the reason.
    Cut { patience: Option<Duration> },
    /// Close the client's connection, whatever it is still owed.
    CloseClient,
    /// Only report that the deadline has passed, under `--observe`.
    Observe,
    /// Tell a terminal how long it has left.
    Warn { because: &'static str, left: Duration },
}

pub struct Deadlines {
    pub timeouts: Timeouts,
    /// The session has a terminal, which is warned ahead of the idle deadline and the maximum age.
    warns: bool,
    started: Instant,
    /// When a new rule last changed the idle deadline, and the maximum age.
    idle_changed: Instant,
    age_changed: Instant,
    /// The latest deadline of each reason that has fired, so that it fires again only when its time has changed.
    spent: Vec<Deadline>,
}

impl Deadlines {
    pub fn new(settings: &Settings, target: &Target, rule: Option<Arc<Rule>>, now: Instant) -> Self {
        Self {
            timeouts: Timeouts::new(settings, target, rule),
            warns: target.tty && !settings.observe,
            started: now,
            idle_changed: now,
            age_changed: now,
            spent: Vec::new(),
        }
    }

    /// The time that the session has already been idle, or open, counts under the new rule.
    pub fn set_rule(&mut self, rule: Option<Arc<Rule>>, now: Instant) {
        let timeouts = &mut self.timeouts;
        let (idle, age) = ((timeouts.idle(), timeouts.idle_counts()), timeouts.max_age());
        timeouts.rule = rule;
        if idle != (timeouts.idle(), timeouts.idle_counts()) {
            self.idle_changed = now;
        }
        if age != timeouts.max_age() {
            self.age_changed = now;
        }
    }

    pub fn spend(&mut self, deadline: Deadline) {
        self.spent.retain(|other| other.reason != deadline.reason);
        self.spent.push(deadline);
    }

    /// Of two deadlines that are due at once, the one that is added first wins.
    pub fn earliest(
        &self,
        settings: &Settings,
        situation: &Situation,
        lifecycle: &Lifecycle,
        activity: &Activity,
    ) -> Option<Deadline> {
        let mut earliest: Option<Deadline> = None;
        let mut add = |at: Option<Instant>, reason, action| {
            let sooner = at.filter(|at| earliest.is_none_or(|other| *at < other.at));
            let deadline = sooner.map(|at| Deadline { at, reason, action });
            earliest = deadline.filter(|deadline| !self.spent.contains(deadline)).or(earliest);
        };
        // A reader that paused for one whole timeout may well need as long again to return.
        let cut = |timeout| Action::Cut { patience: settings.half_close.max(timeout) };
        let cut_or_observe = |timeout| if settings.observe { Action::Observe } else { cut(timeout) };
        let Activity { input_waiting_since, output_waiting_since, half_closed_since, .. } = *activity;
        if lifecycle.closed().is_some() {
            return None;
        }

        // One side has closed, nothing is left to deliver, and the other side has not closed.
        let action = if situation.left_upstream() { Action::CloseClient } else { cut(None) };
        add(activity.quiet_for(half_closed_since, settings.half_close), Reason::HalfCloseTimeout, action);

        // We have cut the session, and the client is not reading the reason. No other deadline matters any more.
        if let Some(cut) = lifecycle.cut() {
            add(activity.quiet_for(output_waiting_since, cut.patience), Reason::HalfCloseTimeout, action);
            return earliest;
        }

        // No stream is open. Once one has been asked for, it is the runtime that is slow.
        let timeout =
            if situation.streams == StreamSetup::Requested { settings.answer } else { settings.upgrade };
        let opening = (situation.state == State::Opening).then_some(self.started);
        add(activity.quiet_for(opening, timeout), Reason::UpgradeTimeout, cut(timeout));

        // The client has gone, and the runtime takes none of its input.
        let since = input_waiting_since.filter(|_| situation.input.source != Source::Open);
        let timeout = settings.blind_stall;
        add(activity.quiet_for(since, timeout), Reason::BlindStallTimeout, cut_or_observe(timeout));

        // Bytes wait in either direction.
        let since = [input_waiting_since, output_waiting_since].into_iter().flatten().min();
        let timeout = self.timeouts.stall();
        add(activity.quiet_for(since, timeout), Reason::StallTimeout, cut_or_observe(timeout));

        // No payload moves. Once the command has ended, nobody can be expected to type while its output arrives.
        let last_use = match self.timeouts.idle_counts() {
            IdleCounts::Input if situation.awaits_status() => activity.last_input,
            IdleCounts::Input | IdleCounts::Any => activity.last_payload,
        };
        let idle = self.due(last_use, self.timeouts.idle(), self.idle_changed);
        // A status that waits for a slow reader has its own bound, and that reader is not idle.
        if situation.withheld != Withheld::StatusAndFin || situation.output.flow.waits() {
            add(idle.map(|(at, _)| at), Reason::IdleTimeout, cut_or_observe(self.timeouts.idle()));
        }

        // The session has reached a rule's `maxAge`.
        let running = situation.is_open() && situation.awaits_status() && !situation.input.said_goodbye;
        let age = self.due(self.started, self.timeouts.max_age().filter(|_| running), self.age_changed);
        add(age.map(|(at, _)| at), Reason::MaxAge, cut_or_observe(None));

        for (due, reason, because) in
            [(idle, Reason::IdleTimeout, "is idle"), (age, Reason::MaxAge, "is near its maximum age")]
        {
            if let Some((at, left)) = due.filter(|_| self.warns && situation.is_open()) {
                add(Some(at - left), reason, Action::Warn { because, left });
            }
        }
        earliest
    }

    /// When `timeout` runs out, and how long before that a terminal is warned. A terminal has its whole warning
    /// even after a rule has `changed`.
    fn due(
        &self,
        since: Instant,
        timeout: Option<Duration>,
        changed: Instant,
    ) -> Option<(Instant, Duration)> {
        let warning = if self.warns { (timeout? / 4).min(MAX_WARNING) } else { Duration::ZERO };
        Some(((since + timeout?).max(changed + warning), warning))
    }
}
