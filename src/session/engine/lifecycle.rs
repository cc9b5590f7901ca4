//! The half-close state machine and its deadlines. It holds no socket and reads no clock.
//!
//! ```text
//! Opening -> Open -> ClientClosed -> UpstreamClosed -> Draining -> Lingering -> Closed(reason)
//!              `----------------------^
//! ```
//!
//! A deadline or a kill never closes the client's socket at once, since a session that ends with no
//! status reads as success. It frees the kubelet and gives the client a bounded time to collect the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::policy::Policy;
use crate::model::{Reason, State};

const MAX_IDLE_WARNING: Duration = Duration::from_secs(60);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(5);
const OBSERVABLE: [Reason; 3] = [Reason::IdleTimeout, Reason::StallTimeout, Reason::BlindStallTimeout];

/// What is true of the session now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Facts {
    pub streams_opened: bool,
    /// The client has hung up, though some of its input may still be unread.
    pub client_left: Option<Reason>,
    /// Everything that the client will ever send has been read.
    pub client_exhausted: bool,
    pub client_unreachable: bool,
    pub client_said_goodbye: bool,
    /// The kubelet's connection has ended.
    pub upstream_ended: Option<Reason>,
    pub upstream_said_goodbye: bool,
    /// The kubelet's status, GOAWAY or Close has come.
    pub finished: bool,
    pub input_waits: bool,
    /// The last of the input has been written, and the runtime has confirmed it where it can.
    pub input_delivered: bool,
    /// Output waits for the client, with us or in the kernel.
    pub output_waits: bool,
    /// All output is at least in the kernel.
    pub output_flushed: bool,
    pub holding_status: bool,
    pub holding_close: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send the kubelet a FIN, and keep reading.
    FinishUpstream,
    CloseUpstream,
    /// Time is up: let a held status go.
    Hurry,
    /// Tell the client why, unless the kubelet has.
    SayFarewell(Reason),
    /// Send the client a FIN, and keep reading.
    FinishClient,
    CloseClient,
    /// Write to the client to learn whether it is still there.
    Probe,
    KeepAlive,
    WarnIdle {
        left: Duration,
    },
    /// This deadline would have ended the session.
    Observe(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Live(State),
    Closed(Reason),
}

#[derive(Clone, Copy)]
enum Timer {
    Expire(Reason, Duration),
    Probe(Duration),
    KeepAlive,
    WarnIdle(Duration),
}

/// The traits of one session that its deadlines depend on.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub idle: Option<Duration>,
    pub tty: bool,
    /// Probes cannot reach the client.
    pub blind: bool,
}

/// An ending that we chose.
#[derive(Clone, Copy)]
struct Cut {
    reason: Reason,
    /// How long a client that is not reading has to collect the reason.
    patience: Option<Duration>,
    /// The kubelet had already ended, so this only hurries a delivery that may yet succeed.
    late: bool,
}

pub struct Lifecycle {
    policy: Arc<Policy>,
    profile: Profile,
    phase: Phase,
    cause: Option<Reason>,
    cut: Option<Cut>,
    upstream_finished: bool,
    started: Instant,
    progress: Instant,
    input_waiting_since: Option<Instant>,
    output_waiting_since: Option<Instant>,
    half_closed_since: Option<Instant>,
    /// The rest apply to the current spell without progress.
    next_probe: Option<Instant>,
    last_keepalive: Option<Instant>,
    warned: bool,
    observed: [bool; OBSERVABLE.len()],
}

impl Lifecycle {
    pub fn new(policy: Arc<Policy>, profile: Profile, now: Instant) -> Self {
        Self {
            policy,
            profile,
            phase: Phase::Live(State::Opening),
            cause: None,
            cut: None,
            upstream_finished: false,
            started: now,
            progress: now,
            input_waiting_since: None,
            output_waiting_since: None,
            half_closed_since: None,
            next_probe: None,
            last_keepalive: None,
            warned: false,
            observed: Default::default(),
        }
    }

    /// The state, or the reason once closed.
    pub fn state(&self) -> Result<State, Reason> {
        match self.phase {
            Phase::Live(state) => Ok(state),
            Phase::Closed(reason) => Err(reason),
        }
    }

    pub fn last_progress(&self) -> Instant {
        self.progress
    }

    pub fn payload_moved(&mut self, now: Instant) {
        self.progress = now;
        self.next_probe = None;
        self.last_keepalive = None;
        self.warned = false;
        self.observed = Default::default();
    }

    /// Ends the session from outside. The first ending stands.
    pub fn end(&mut self, reason: Reason, now: Instant) {
        self.cut_short(reason, self.policy.half_close, now);
    }

    /// The next thing to do. Call it again, with fresh facts, until it returns `None`.
    pub fn step(&mut self, facts: &Facts, now: Instant) -> Option<Action> {
        loop {
            let state = self.state().ok()?;
            if let Some(action) = self.advance(state, facts) {
                return Some(action);
            }
            if self.phase != Phase::Live(state) {
                continue;
            }
            self.track(state, facts, now);
            let (_, timer) = self.next_timer(state, facts).filter(|(at, _)| *at <= now)?;
            return self.fire(timer, now);
        }
    }

    /// When to step again if nothing else happens.
    pub fn deadline(&self, facts: &Facts) -> Option<Instant> {
        self.next_timer(self.state().ok()?, facts).map(|(at, _)| at)
    }

    fn advance(&mut self, state: State, facts: &Facts) -> Option<Action> {
        use State::{ClientClosed, Draining, Lingering, Open, Opening, UpstreamClosed};
        let cut = self.cut.map(|cut| cut.reason);
        match state {
            Opening | Open | ClientClosed => {
                let ended = facts.upstream_ended.or(cut);
                let goodbye = facts.client_said_goodbye.then_some(Reason::ClientClosed);
                let completed = facts.finished.then_some(Reason::Completed);
                self.cause = self.cause.or(completed).or(goodbye).or(facts.client_left).or(ended);
                if ended.is_some() {
                    return self.enter(UpstreamClosed, Some(Action::CloseUpstream));
                }
                match state {
                    Opening | Open if facts.client_left.is_some() => self.enter(ClientClosed, None),
                    Opening if facts.streams_opened => self.enter(Open, None),
                    ClientClosed if facts.input_delivered && !self.upstream_finished => {
                        self.upstream_finished = true;
                        Some(Action::FinishUpstream)
                    }
                    _ => None,
                }
            }
            UpstreamClosed | Draining | Lingering if facts.client_unreachable => self.close(),
            UpstreamClosed if facts.holding_status => None,
            UpstreamClosed => self.enter(Draining, Some(Action::SayFarewell(self.reason()))),
            Draining if facts.output_flushed && !facts.holding_close => {
                self.enter(Lingering, Some(Action::FinishClient))
            }
            Lingering if facts.client_exhausted && facts.output_flushed => self.close(),
            Draining | Lingering => None,
        }
    }

    fn enter(&mut self, state: State, action: Option<Action>) -> Option<Action> {
        self.phase = Phase::Live(state);
        self.half_closed_since = None;
        action
    }

    fn close(&mut self) -> Option<Action> {
        self.phase = Phase::Closed(self.reason());
        Some(Action::CloseClient)
    }

    /// Our own cut outranks an ordinary close, but not the loss of the kubelet, which came first.
    fn reason(&self) -> Reason {
        match (self.cause, self.cut.filter(|cut| !cut.late)) {
            (Some(Reason::UpstreamLost), _) | (None, None) => Reason::UpstreamLost,
            (_, Some(cut)) => cut.reason,
            (Some(cause), None) => cause,
        }
    }

    fn upstream_is_closed(&self) -> bool {
        match self.phase {
            Phase::Live(State::Opening | State::Open | State::ClientClosed) => false,
            Phase::Live(State::UpstreamClosed | State::Draining | State::Lingering) | Phase::Closed(_) => {
                true
            }
        }
    }

    fn cut_short(&mut self, reason: Reason, patience: Option<Duration>, now: Instant) {
        if self.cut.is_none() {
            self.cut = Some(Cut { reason, patience, late: self.upstream_is_closed() });
            self.output_waiting_since = self.output_waiting_since.map(|_| now);
        }
    }

    /// Notes when each timed condition began.
    fn track(&mut self, state: State, facts: &Facts, now: Instant) {
        let one_side_closed = match state {
            State::Opening | State::Open => facts.client_said_goodbye || facts.upstream_said_goodbye,
            State::ClientClosed | State::UpstreamClosed | State::Draining | State::Lingering => true,
        };
        let undelivered =
            facts.input_waits || facts.output_waits || facts.holding_status || facts.holding_close;
        for (since, holds) in [
            (&mut self.input_waiting_since, facts.input_waits),
            (&mut self.output_waiting_since, facts.output_waits),
            (&mut self.half_closed_since, one_side_closed && !undelivered),
        ] {
            *since = holds.then(|| since.unwrap_or(now));
        }
    }

    fn next_timer(&self, state: State, facts: &Facts) -> Option<(Instant, Timer)> {
        let policy = &*self.policy;
        let mut next: Option<(Instant, Timer)> = None;
        let mut arm = |at: Instant, timer| {
            if next.is_none_or(|(earliest, _)| at < earliest) {
                next = Some((at, timer));
            }
        };
        let mut expire = |reason, since: Option<Instant>, timeout: Option<Duration>| {
            let reported = OBSERVABLE.iter().zip(self.observed).any(|(known, seen)| seen && *known == reason);
            if let (Some(since), Some(timeout), false) = (since, timeout, reported) {
                arm(since.max(self.progress) + timeout, Timer::Expire(reason, timeout));
            }
        };

        expire(Reason::HalfCloseTimeout, self.half_closed_since, policy.half_close);
        if let Some(cut) = self.cut {
            expire(Reason::HalfCloseTimeout, self.output_waiting_since, cut.patience);
            return next;
        }
        expire(Reason::UpgradeTimeout, (state == State::Opening).then_some(self.started), policy.upgrade);
        let unprobeable = self.profile.blind || facts.client_left.is_some();
        expire(
            Reason::BlindStallTimeout,
            self.input_waiting_since.filter(|_| unprobeable),
            policy.blind_stall,
        );
        expire(Reason::StallTimeout, self.input_waiting_since, policy.stall);
        expire(Reason::StallTimeout, self.output_waiting_since, policy.stall);
        // A hold has its own bound, and the reader behind it is not idle.
        let resting = facts.holding_close && !facts.output_waits;
        expire(Reason::IdleTimeout, (!resting).then_some(self.progress), self.profile.idle);

        if !matches!(state, State::Opening | State::Open) {
            return next;
        }
        if let (Some(since), Some(timeout)) = (self.input_waiting_since, policy.dead_peer) {
            // Never earlier: a probe resets a client that wrote and left, and its unsent upload with it.
            let first = since.max(self.progress) + timeout;
            let interval = (timeout / 4).clamp(Duration::from_millis(1), MAX_PROBE_INTERVAL);
            arm(self.next_probe.map_or(first, |again| again.max(first)), Timer::Probe(interval));
        }
        if let (Some(interval), false) = (policy.keepalive, facts.input_waits || facts.output_waits) {
            arm(self.last_keepalive.unwrap_or(self.progress) + interval, Timer::KeepAlive);
        }
        if let (Some(idle), true) = (self.profile.idle, self.profile.tty && !self.warned && !policy.observe) {
            let lead = (idle / 4).min(MAX_IDLE_WARNING);
            arm(self.progress + (idle - lead), Timer::WarnIdle(lead));
        }
        next
    }

    fn fire(&mut self, timer: Timer, now: Instant) -> Option<Action> {
        match timer {
            Timer::Probe(interval) => {
                self.next_probe = Some(now + interval);
                Some(Action::Probe)
            }
            Timer::KeepAlive => {
                self.last_keepalive = Some(now);
                Some(Action::KeepAlive)
            }
            Timer::WarnIdle(left) => {
                self.warned = true;
                Some(Action::WarnIdle { left })
            }
            Timer::Expire(reason, timeout) => {
                if let (Some(slot), true) =
                    (OBSERVABLE.iter().position(|known| *known == reason), self.policy.observe)
                {
                    self.observed[slot] = true;
                    return Some(Action::Observe(reason));
                }
                // A reader that paused for one whole timeout may well need as long again to return.
                self.cut_short(reason, self.policy.half_close.max(Some(timeout)), now);
                if reason != Reason::HalfCloseTimeout || !self.upstream_is_closed() {
                    return Some(Action::Hurry);
                }
                self.cut = self.cut.map(|cut| Cut { late: false, ..cut });
                self.close()
            }
        }
    }
}
