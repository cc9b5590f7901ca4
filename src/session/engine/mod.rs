//! A whole session without I/O. Two [`Leg`]s, the time and [`Control`]s go in, and [`Event`]s come out.
//!
//! ```text
//!             +--> input pump  --> gate --+
//! client <-> endpoint                  endpoint <-> upstream (the runtime, or the kubelet)
//!             +--- gate <-- output pump <-+
//! ```
//!
//! A turn runs the pumps, decides, and runs the pumps again. The session sleeps only if that second run moved
//! nothing, so no decision is left without its effect, and no movement without its decision.
//!
//! Deciding starts from a [`Situation`], which is a snapshot of the traffic. Each feature is a struct that keeps
//! its own state and names the time when it next needs a turn. No feature sees the engine. Only the sampler and
//! the steps of closing touch the connections, which [`Peers`] holds; the others can only [`Inject`] a frame.
//!
//! | To add | Change |
//! |---|---|
//! | A deadline that ends a session or warns of its end | [`deadlines`] |
//! | A kind of frame that hangup itself writes | [`own_frame`], which says when each kind fits |
//! | A reason to hold input or output back | [`gate`]: a `HoldReason`, returned by `admit_input` or `admit_output` |

mod activity;
mod budget;
mod closing;
mod deadlines;
mod delivery;
mod endpoint;
mod gate;
mod graceful_close;
mod inbox;
mod keepalive;
mod kernel_buffers;
mod leg;
mod lifecycle;
mod messages;
mod outbox;
mod own_frame;
mod pacer;
mod peers;
mod pump;
mod read_ahead;
mod sampler;
mod settings;
#[cfg(any(test, feature = "fuzzing"))]
pub mod sim;
mod situation;
mod tagger;
#[cfg(test)]
mod tests;
mod timeouts;

use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

pub use budget::{Account, Budget};
pub use kernel_buffers::READ_SIZE;
pub use leg::{End, Leg, Unsent};
pub use messages::{Abandonment, Control, Event, Outcome, PacingSuspension, Progress, Search, Turn};
pub use settings::{Idle, Settings};

use crate::model::{Guard, Protocol, Reason, Target, Via, duration};
use crate::policy::Rule;
use crate::wire::Error;
use crate::wire::codec::Side;
use crate::wire::dialect::Dialect;
use closing::Closing;
use deadlines::{Action, Deadline, Deadlines};
use gate::Gate;
use keepalive::Keepalive;
use lifecycle::{Lifecycle, Step};
use own_frame::{Inject, OwnFrame};
use peers::Peers;
use read_ahead::ReadAhead;
use sampler::Sampler;
use situation::Situation;

/// What a session starts from, apart from its connections.
pub struct Start<'a> {
    pub settings: Arc<Settings>,
    pub target: &'a Target,
    pub rule: Option<Arc<Rule>>,
    pub dialect: Dialect,
    pub via: Via,
    pub guard: Guard,
    pub account: Account,
}

pub struct Engine<L> {
    settings: Arc<Settings>,
    peers: Peers<L>,
    gate: Gate,
    lifecycle: Lifecycle,
    closing: Closing<L>,
    deadlines: Deadlines,
    keepalive: Keepalive,
    read_ahead: ReadAhead,
    sampler: Sampler,
    account: Account,
    events: Vec<Event>,
    kill_reason: Option<Box<str>>,
}

impl<L: Leg> Engine<L> {
    /// `legs` are the client's connection and the upstream one.
    pub fn new(legs: (L, L), start: Start<'_>, now: Instant) -> Self {
        let Start { settings, target, rule, dialect, via, guard, account } = start;
        // An apiserver translates only exec and attach, and only into SPDY.
        let translatable = target.kind.runs_command() && dialect.protocol == Protocol::Spdy;
        let via = if via == Via::Translator && !translatable { Via::Direct } else { via };
        let unknown = Error::Malformed("an unknown path, subprotocol or extension");
        Self {
            peers: Peers::new(legs, dialect, target, now),
            gate: Gate::new(&settings, target, dialect, via, guard),
            lifecycle: Lifecycle::new(),
            closing: Closing::new(target, guard),
            deadlines: Deadlines::new(&settings, target, rule, now),
            keepalive: Keepalive::new(dialect),
            read_ahead: ReadAhead::new(via, guard, now),
            sampler: Sampler::default(),
            account,
            events: Vec::from_iter(dialect.version.is_none().then_some(Event::Unparsed(unknown))),
            kill_reason: None,
            settings,
        }
    }

    /// Does a bounded amount of work.
    pub fn turn(&mut self, cx: &mut Context<'_>, now: Instant) -> Turn {
        self.run_pumps(cx, now);
        let next = self.decide(cx, now);
        let moved = self.run_pumps(cx, now);
        let ahead = self.peers.client.read_ahead();
        let promised = self.read_ahead.room(ahead);
        self.account.hold(self.peers.memory() + promised, ahead + promised);
        match self.lifecycle.closed() {
            Some(reason) if self.closing.deadline().is_none() => {
                let by_rule = self.deadlines.timeouts.rule_behind(reason).is_some();
                Turn::Closed(self.closing.outcome(&self.peers, reason, by_rule))
            }
            Some(_) | None if moved => Turn::Again,
            Some(_) | None => Turn::Wait(next),
        }
    }

    /// A control takes effect in the turns that follow.
    pub fn control(&mut self, control: Control, now: Instant) {
        match control {
            Control::End(reason) => {
                if reason == Reason::Panic {
                    // A panic may have left a frame half passed on.
                    self.peers.client.discard();
                    self.peers.upstream.discard();
                }
                self.cut(reason, self.settings.half_close, now);
            }
            Control::KillReason(words) => self.kill_reason = Some(words),
            // A session that is ending keeps the rule that it ended under.
            Control::Rule(_) if self.lifecycle.cut().is_some() || self.situation(now).left_upstream() => {}
            Control::Rule(rule) => {
                self.deadlines.set_rule(rule.clone(), now);
                self.sampler.hurry(now);
                self.events.push(Event::RuleTaken(rule));
            }
            Control::Search(search) => self.gate.tagger.search = search,
            Control::Tag(tag) => self.gate.tagger.tag(tag),
            Control::ShutdownIn(left) => {
                let left = duration::format(left);
                let text = format!("this node's proxy is stopping; this session will be closed in {left}");
                if self.situation(now).client_may_be_alive() {
                    self.peers.inject(OwnFrame::Notice(&text));
                }
            }
        }
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub fn progress(&self, now: Instant) -> Progress {
        let situation = self.situation(now);
        Progress {
            state: situation.state,
            waiting: situation.waiting(self.peers.codec.stdin_ended()),
            last_payload: self.peers.activity.last_payload,
            bytes_in: self.peers.activity.bytes_in,
            bytes_out: self.peers.activity.bytes_out,
            buffered: self.peers.memory(),
        }
    }

    /// Reads, forwards and writes once in each direction. Returns whether anything changed.
    fn run_pumps(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let tight = self.account.is_tight();
        let mut moved = self.closing.poll(cx, now) | self.peers.fit_kernel_buffers(tight);
        moved |= self.peers.flush(cx, now);
        // Output goes first, since the echoes in it let input through.
        for from in [Side::Upstream, Side::Client] {
            let want = match from {
                Side::Upstream => self.gate.want_output(&self.peers, tight, now),
                Side::Client => self.gate.want_input(&self.peers, &self.read_ahead),
            };
            moved |= pump::run(from, want, &mut self.peers, &mut self.gate, &mut self.events, cx, now)
                .unwrap_or_else(|error| {
                    self.peers.endpoint(from).discard();
                    self.events.push(Event::Refused(error));
                    self.cut(Reason::ProtocolError, self.settings.half_close, now);
                    true
                });
            moved |= self.peers.flush(cx, now);
        }
        moved
    }

    /// Takes every step that is due. Returns when the next one is.
    fn decide(&mut self, cx: &mut Context<'_>, now: Instant) -> Option<Instant> {
        let (input_held, timeouts) = (self.gate.holds(Side::Client), &self.deadlines.timeouts);
        let next_sample = self.sampler.update(&mut self.peers, input_held, &self.settings, timeouts, now);
        self.gate.update(&self.situation(now), &mut self.peers, &mut self.events);
        let (situation, next_deadline) = loop {
            let situation = self.situation(now);
            if self.closing.relay_clients_end(&situation, &mut self.peers, &self.gate.tagger) {
                continue;
            }
            if let Some(step) = self.lifecycle.advance(&situation) {
                self.take(step, cx, now);
                continue;
            }
            self.peers.activity.track(&situation);
            match self.deadlines.earliest(&self.settings, &situation, &self.lifecycle, &self.peers.activity) {
                Some(deadline) if deadline.at <= now => self.fire(deadline, cx, now),
                next => break (situation, next.map(|deadline| deadline.at)),
            }
        };
        let Self { settings, peers, account, events, .. } = self;
        let activity = peers.activity;
        let next_read = self.read_ahead.update(settings, &situation, &activity, account, peers, events);
        let next_keepalive = self.keepalive.update(settings, &situation, &activity, peers);
        let (next_gate, next_close) = (self.gate.deadline(&situation), self.closing.deadline());
        [next_sample, next_deadline, next_read, next_keepalive, next_gate, next_close]
            .into_iter()
            .flatten()
            .min()
    }

    fn take(&mut self, step: Step, cx: &mut Context<'_>, now: Instant) {
        self.peers.activity.state_changed();
        match step {
            Step::Nothing => {}
            Step::LeaveUpstream => {
                let cut = self.lifecycle.cut().map(|cut| cut.reason);
                self.events.push(self.closing.leave_upstream(&mut self.peers, &mut self.gate, cut, cx, now));
            }
            Step::TellClient(reason) => {
                let why = match &self.kill_reason {
                    Some(words) if reason == Reason::Killed => format!("{}: {words}", reason.message()),
                    Some(_) | None => self.deadlines.timeouts.cite(reason.message(), reason),
                };
                self.closing.tell_client(&mut self.peers, reason, &why);
            }
            Step::FinishClient => self.closing.finish_client(&mut self.peers),
            Step::Close => self.peers.client.close(cx),
        }
    }

    fn fire(&mut self, deadline: Deadline, cx: &mut Context<'_>, now: Instant) {
        self.deadlines.spend(deadline);
        let reason = deadline.reason;
        match deadline.action {
            Action::Cut { patience } => self.cut(reason, patience, now),
            Action::CloseClient => {
                self.lifecycle.close_early(reason);
                self.peers.client.close(cx);
            }
            Action::Observe => self.events.push(Event::Observed(reason)),
            Action::Warn { because, left } => {
                let text = format!("this session {because} and will be closed in {}", duration::format(left));
                self.peers.inject(OwnFrame::Notice(&self.deadlines.timeouts.cite(&text, reason)));
            }
        }
    }

    /// Ends the session for a reason of our own. The client has `patience` to collect that reason.
    fn cut(&mut self, reason: Reason, patience: Option<Duration>, now: Instant) {
        if self.lifecycle.cut_short(reason, patience) {
            self.peers.activity.session_cut(now);
        }
        self.gate.delivery.hurry(now);
    }

    fn situation(&self, now: Instant) -> Situation {
        let peers = &self.peers;
        Situation {
            now,
            state: self.lifecycle.state(),
            input: peers.direction(Side::Client, self.gate.holds(Side::Client)),
            output: peers.direction(Side::Upstream, false),
            streams: peers.streams(),
            parsed: peers.is_parsed(),
            websocket_pings: peers.websocket_pings(),
            command_end: peers.command_end,
            withheld: self.gate.withheld(),
        }
    }
}
