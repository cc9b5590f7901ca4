//! A whole session without I/O: two [`Leg`]s and the time go in, the next deadline comes out.
//!
//! ```text
//! client <-> endpoint <-> bridge <-> endpoint <-> kubelet
//! ```
//!
//! Each turn moves bytes ([`transfer`], [`bridge`]) and sums up the result as a [`Situation`]. From that,
//! [`ending`] decides the stage and [`deadlines`] the timers. [`farewell`] and [`schedule`] carry out
//! what those two decide.

mod bridge;
mod budget;
mod command;
mod deadlines;
mod ending;
mod endpoint;
mod farewell;
mod half;
mod hold;
mod inbox;
mod leg;
mod lookahead;
mod outlet;
mod pacer;
mod parting;
mod policy;
mod report;
mod room;
mod schedule;
#[cfg(any(test, feature = "fuzzing"))]
pub mod sim;
mod terms;
#[cfg(test)]
mod tests;
mod timers;
mod transfer;

use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

pub use budget::{Account, Budget};
pub use command::Plan;
pub use leg::{End, Leg, Unsent};
pub use pacer::Suspension;
pub use policy::{Idle, Policy};
pub use report::{Abandonment, Departure, Notice, Outcome, Progress, Turn};
pub use room::READ_SIZE;

use crate::model::{Guard, Protocol, Reason, State, Target, Via, Waiting};
use crate::policy::Rule;
use crate::wire::Error;
use crate::wire::codec::{Codec, Side};
use crate::wire::dialect::Dialect;
use crate::wire::envelope::Envelope;
use command::Tagging;
use deadlines::Deadlines;
use ending::{Ending, Stage};
use endpoint::{Endpoint, Framing};
use half::{Flow, Half, Holding, Situation, Streams};
use hold::Hold;
use lookahead::Lookahead;
use pacer::Pacer;
use parting::Parting;

/// What a session starts from, apart from its connections.
pub struct Start<'a> {
    pub policy: Arc<Policy>,
    pub target: &'a Target,
    pub dialect: Dialect,
    pub via: Via,
    pub guard: Guard,
    pub account: Account,
}

pub struct Engine<L> {
    policy: Arc<Policy>,
    dialect: Dialect,
    via: Via,
    purpose: Purpose,
    guard: Guard,

    client: Endpoint<L>,
    upstream: Endpoint<L>,
    parting: Option<Box<Parting<L>>>,
    codec: Codec,
    input: Input,
    told: Told,
    goodbye_sent: bool,
    keepalive_unanswered: bool,
    plan: Plan,
    tagging: Tagging,

    ending: Ending,
    deadlines: Deadlines,
    pacer: Pacer,
    lookahead: Lookahead,
    hold: Hold,
    account: Account,
    sampling: Sampling,
    next_probe: Instant,

    counts: Counts,
    notices: Vec<Notice>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Command,
    /// A download of `kubectl cp --retries`, which resumes only after an end that looks like success.
    ResumableCopy,
    Other,
}

/// The client's next frame, or the end of its input.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    Passing,
    /// The guard holds it back.
    Held,
}

/// What the client has had from us about the command's status.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Told {
    /// We have yet to send [`Codec::open_status`].
    StatusToOpen,
    Nothing,
    Failure,
    /// A clean end, so that it resumes.
    ToResume,
}

struct Sampling {
    next: Option<Instant>,
    /// What had been received from each [`Side`] at the last sample.
    received: [u64; 2],
}

#[derive(Default)]
struct Counts {
    bytes_in: u64,
    bytes_out: u64,
    /// Output dropped for a client that has gone, since the runtime last took input.
    discarded: u64,
}

impl<L: Leg> Engine<L> {
    /// `legs` are the client's connection and the kubelet's.
    pub fn new(legs: (L, L), start: Start<'_>, now: Instant) -> Self {
        let Start { policy, target, dialect, via, guard, account } = start;
        let framing = if dialect.version.is_some() { Framing::Boundary } else { Framing::Opaque };
        let endpoint = |side, leg| Endpoint::new(leg, Envelope::of(side, dialect, target), framing, now);
        let purpose = match target.kind.runs_command() {
            true if target.resumable_copy => Purpose::ResumableCopy,
            true => Purpose::Command,
            false => Purpose::Other,
        };
        // An apiserver translates only exec and attach, and only into SPDY.
        let from_translator = purpose != Purpose::Other && dialect.protocol == Protocol::Spdy;
        let via = if via == Via::Translator && !from_translator { Via::Direct } else { via };
        // Only client-go speaks SPDY to an apiserver. A program that dials the kubelet may be anything.
        let opens_status = from_translator && via != Via::Direct && purpose == Purpose::Command;
        let mut engine = Self {
            dialect,
            via,
            purpose,
            guard,
            client: endpoint(Side::Client, legs.0),
            upstream: endpoint(Side::Upstream, legs.1),
            parting: None,
            codec: Codec::new(dialect, target),
            input: Input::Passing,
            told: if policy.require_status && opens_status { Told::StatusToOpen } else { Told::Nothing },
            goodbye_sent: false,
            keepalive_unanswered: false,
            plan: Plan::Keep,
            tagging: Tagging::Untagged,
            ending: Ending::new(),
            deadlines: Deadlines::new(policy.clone(), target, now),
            pacer: Pacer::new(guard == Guard::Pacer),
            lookahead: Lookahead::default(),
            hold: Hold::new(via),
            account,
            sampling: Sampling { next: None, received: [0; 2] },
            next_probe: now,
            counts: Counts::default(),
            notices: Vec::new(),
            policy,
        };
        if framing == Framing::Opaque {
            engine.pacer.stop();
            engine.hold.release();
            engine
                .notices
                .push(Notice::Unparsed(Error::Malformed("an unknown path, subprotocol or extension")));
        }
        engine
    }

    /// Does a bounded amount of work.
    pub fn turn(&mut self, cx: &mut Context<'_>, now: Instant) -> Turn {
        let before = self.fingerprint();
        self.transfer(cx, now);
        let deadline = self.decide(cx, now);
        self.account.hold(self.memory() + self.lookahead.room(self.client.read_ahead()));
        match self.ending.stage() {
            Stage::Closed(reason) if self.parting.is_none() => Turn::Closed(self.outcome(reason)),
            // One part of a turn can unblock a part that ran before it.
            Stage::Live(_) | Stage::Closed(_) if self.fingerprint() != before => Turn::Again,
            Stage::Live(_) | Stage::Closed(_) => Turn::Wait(deadline),
        }
    }

    /// Ends the session, telling the client why. Takes effect in the turns that follow.
    pub fn end(&mut self, reason: Reason, now: Instant) {
        if reason == Reason::Panic {
            // What they hold may have been half passed on.
            self.client.discard();
            self.upstream.discard();
        }
        self.cut(reason, self.policy.half_close, now);
    }

    /// Returns false for a session that is ending, which keeps the rule that it ended under.
    pub fn set_rule(&mut self, rule: Option<Arc<Rule>>, now: Instant) -> bool {
        let open = self.ending.cut().is_none() && !self.ending.left_upstream();
        if open {
            self.deadlines.set_rule(rule, now);
        }
        open
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn progress(&self) -> Progress {
        let Situation { input, output, holding, .. } = self.situation();
        let state = match self.ending.stage() {
            Stage::Live(state) => state,
            Stage::Closed(_) => State::Lingering,
        };
        let waiting = match state {
            _ if output.flow.waits() || holding != Holding::Nothing => Waiting::ClientRead,
            _ if input.flow.waits() => Waiting::RuntimeRead,
            State::Opening => Waiting::Streams,
            State::Open if self.codec.stdin_ended() => Waiting::Exit,
            State::Open => Waiting::Payload,
            State::ClientClosed => Waiting::UpstreamClose,
            State::UpstreamClosed | State::Draining | State::Lingering => Waiting::ClientClose,
        };
        Progress {
            state,
            waiting,
            last_payload: self.deadlines.last_payload(),
            bytes_in: self.counts.bytes_in,
            bytes_out: self.counts.bytes_out,
            buffered: self.memory(),
        }
    }

    fn situation(&self) -> Situation {
        let half =
            |from: &Endpoint<L>, flow| Half { source: from.source(), said_goodbye: from.said_goodbye, flow };
        let input_flow = match self.upstream.outlet.flow() {
            Flow::Gone => Flow::Gone,
            _ if self.input == Input::Held || self.client.read_ahead() > 0 => Flow::Blocked,
            flow => flow,
        };
        let streams = match (self.client.framing, self.upstream.framing) {
            (_, Framing::Opaque) => Streams::Opaque,
            (Framing::Opaque, _) => Streams::Open,
            _ if self.codec.opened() && self.client.is_ready() => Streams::Open,
            _ => Streams::Awaited,
        };
        Situation {
            input: half(&self.client, input_flow),
            output: half(&self.upstream, self.client.outlet.flow()),
            streams,
            holding: self.hold.holding(),
        }
    }

    /// Changes whenever the engine has done anything.
    fn fingerprint(&self) -> impl PartialEq + use<L> {
        let endpoints = (self.client.fingerprint(), self.upstream.fingerprint());
        let parting = self.parting.as_ref().map(|parting| parting.dropped);
        (endpoints, parting, self.situation(), self.input, self.ending, self.pacer.guarding(), self.lookahead)
    }

    fn memory(&self) -> usize {
        self.client.memory() + self.upstream.memory()
    }

    fn endpoint(&mut self, side: Side) -> &mut Endpoint<L> {
        match side {
            Side::Client => &mut self.client,
            Side::Upstream => &mut self.upstream,
        }
    }

    fn input_moved(&mut self, at: Instant) {
        self.counts.discarded = 0;
        self.deadlines.input_moved(at);
    }

    fn hold_patience(&self) -> Duration {
        self.policy.half_close.unwrap_or(Duration::MAX)
    }
}
