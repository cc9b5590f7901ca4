//! A whole session without I/O: two [`Leg`]s and the time go in, the next deadline comes out.
//!
//! The decisions are made by [`lifecycle`], [`pacer`] and [`hold`]. This module gathers the facts
//! that they need and carries out what they say.

mod forward;
mod hold;
mod inbox;
mod leg;
mod lifecycle;
mod pacer;
mod peer;
mod policy;
#[cfg(any(test, feature = "fuzzing"))]
pub mod sim;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

pub use leg::{End, Leg};
pub use pacer::Suspension;
pub use policy::{Idle, Policy};

use crate::model::{Protocol, Reason, State, Target, Via, Waiting, duration};
use crate::wire::codec::{Codec, Side};
use crate::wire::dialect::Dialect;
use crate::wire::{Error, status, websocket};
use hold::Hold;
use lifecycle::{Action, Facts, Lifecycle, Profile};
use pacer::Pacer;
use peer::Peer;

/// Also the most work in one turn, and about the most that a stalled direction holds.
pub const READ_SIZE: usize = 256 << 10;
const FRUGAL_READ_SIZE: usize = 16 << 10;
/// Output read ahead to free a wedged runtime, and the most that is read behind a held status.
const MAX_READ_AHEAD: usize = 16 << 20;

/// Output dropped for a client that has gone, since the runtime last took input. A process that only
/// writes must not keep us busy until the deadline.
const MAX_DISCARDED: u64 = 64 << 20;

/// Something worth a log line or a count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Observed(Reason),
    Suspended(Suspension),
    Unparsed(Error),
    Refused(Error),
    /// We left a kubelet that may be blocked on the runtime, after this many stream bytes each way.
    Unguarded {
        sent: u64,
        received: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// There may be more to do at once.
    Again,
    /// Nothing to do until a leg wakes us or this time comes.
    Wait(Option<Instant>),
    Closed(Outcome),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub reason: Reason,
    /// The code in the status that we passed on or wrote.
    pub exit_code: Option<u8>,
    /// The kubelet sent a status, GOAWAY or Close. If not, the process may still be running.
    pub finished: bool,
    /// We wrote a failure where the client would have seen none.
    pub failure_reported: bool,
    /// The kubelet, or a client with no status yet, went without a TLS close_notify.
    pub unclean: bool,
}

impl Outcome {
    pub fn unfinished(reason: Reason) -> Self {
        Self { reason, exit_code: None, finished: false, failure_reported: false, unclean: true }
    }
}

/// A session as `hangup sessions` shows it.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub state: State,
    pub waiting: Waiting,
    pub last_payload: Instant,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub buffered: usize,
}

impl Progress {
    pub fn opening(now: Instant) -> Self {
        Self {
            state: State::Opening,
            waiting: Waiting::Streams,
            last_payload: now,
            bytes_in: 0,
            bytes_out: 0,
            buffered: 0,
        }
    }
}

pub struct Engine<L> {
    policy: Arc<Policy>,
    dialect: Dialect,
    client: Peer<L>,
    upstream: Peer<L>,
    codec: Codec,
    lifecycle: Lifecycle,
    pacer: Pacer,
    hold: Hold,
    sample_interval: Duration,
    next_sample: Option<Instant>,
    /// The pacer is holding back the next frame, or the end of the input.
    input_held: bool,
    /// We have yet to send [`Codec::open_status`].
    status_to_open: bool,
    finished: bool,
    failure_written: bool,
    /// Something changed that an earlier part of this turn depends on.
    again: bool,
    bytes_in: u64,
    bytes_out: u64,
    discarded: u64,
    notices: Vec<Notice>,
}

impl<L: Leg> Engine<L> {
    pub fn new(
        legs: (L, L),
        policy: Arc<Policy>,
        target: &Target,
        dialect: Dialect,
        via: Via,
        now: Instant,
    ) -> Self {
        let parsed = dialect.version.is_some();
        let tunnelled = parsed && dialect.protocol == Protocol::Tunnel;
        let mut client = Peer::new(Side::Client, legs.0, tunnelled, now);
        let mut upstream = Peer::new(Side::Upstream, legs.1, tunnelled, now);
        (client.unparsed, upstream.unparsed) = (!parsed, !parsed);
        let idle = policy.idle.of(target);
        // Only exec and attach over SPDY are ever translated.
        let translated = target.kind.runs_command() && dialect.protocol == Protocol::Spdy;
        let via = if via == Via::Translator && !translated { Via::Direct } else { via };
        let profile = Profile { idle, tty: target.tty, blind: via == Via::Translator };
        let mut hold = Hold::new(via);
        let mut notices = Vec::new();
        if !parsed {
            hold.release();
            notices.push(Notice::Unparsed(Error::Malformed("an unknown path, subprotocol or extension")));
        }
        Self {
            dialect,
            client,
            upstream,
            codec: Codec::new(dialect, target),
            lifecycle: Lifecycle::new(policy.clone(), profile, now),
            pacer: Pacer::new(policy.pacing && parsed),
            hold,
            sample_interval: policy.sample_interval(idle),
            next_sample: None,
            input_held: false,
            // Only client-go speaks SPDY to an apiserver. A program that dials the kubelet may be anything.
            status_to_open: policy.require_status && via != Via::Direct,
            finished: false,
            failure_written: false,
            again: false,
            bytes_in: 0,
            bytes_out: 0,
            discarded: 0,
            notices,
            policy,
        }
    }

    /// Does a bounded amount of work. `frugal` asks it to buffer as little as it can.
    pub fn turn(&mut self, cx: &mut Context<'_>, now: Instant, frugal: bool) -> Turn {
        self.again = false;
        self.sample(now);
        self.transfer(cx, now, frugal);
        let facts = loop {
            let facts = self.facts();
            let Some(action) = self.lifecycle.step(&facts, now) else { break facts };
            self.act(action, cx, now);
            self.again = true;
        };
        if let Err(reason) = self.lifecycle.state() {
            return Turn::Closed(self.outcome(reason));
        }
        if self.client.unconfirmed || self.upstream.unconfirmed {
            self.next_sample.get_or_insert(now + self.sample_interval);
        }
        if self.again {
            return Turn::Again;
        }
        let pacer = self.pacer.deadline(self.input_held, now);
        let deadlines = [self.lifecycle.deadline(&facts), pacer, self.hold.deadline(), self.next_sample];
        Turn::Wait(deadlines.into_iter().flatten().min())
    }

    /// Ends the session, telling the client why. Takes effect in the turns that follow.
    pub fn end(&mut self, reason: Reason, now: Instant) {
        if reason == Reason::Panic {
            // What they hold may have been half passed on.
            self.client.discard();
            self.upstream.discard();
        }
        self.lifecycle.end(reason, now);
        self.hold.hurry();
        self.again = true;
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn progress(&self) -> Progress {
        let facts = self.facts();
        let state = self.lifecycle.state().unwrap_or(State::Lingering);
        let waiting = match state {
            _ if facts.output_waits || facts.holding_close => Waiting::ClientRead,
            _ if facts.input_waits => Waiting::RuntimeRead,
            State::Opening => Waiting::Streams,
            State::Open if self.codec.stdin_ended() => Waiting::Exit,
            State::Open => Waiting::Payload,
            State::ClientClosed => Waiting::UpstreamClose,
            State::UpstreamClosed | State::Draining | State::Lingering => Waiting::ClientClose,
        };
        Progress {
            state,
            waiting,
            last_payload: self.lifecycle.last_progress(),
            bytes_in: self.bytes_in,
            bytes_out: self.bytes_out,
            buffered: [&self.client, &self.upstream]
                .iter()
                .map(|peer| peer.inbox.capacity() + peer.backlog())
                .sum(),
        }
    }

    fn sample(&mut self, now: Instant) {
        if self.next_sample.take_if(|at| *at <= now).is_some() {
            self.client.inbox.trim();
            self.upstream.inbox.trim();
            let dead_after = self.policy.dead_peer;
            if self.client.sample(dead_after) | self.upstream.sample(dead_after) {
                self.lifecycle.payload_moved(now);
            }
        }
    }

    fn transfer(&mut self, cx: &mut Context<'_>, now: Instant, frugal: bool) {
        let limit = if frugal { FRUGAL_READ_SIZE } else { READ_SIZE };
        self.client.flush(cx, now);
        self.upstream.flush(cx, now);
        self.update_pacer_and_hold(now);

        // Output first, since its echoes let input through.
        let unwedging = !frugal && self.upstream.is_behind() && self.pacer.may_have_wedged(now);
        let has_room = match self.hold.holds_status() {
            true => self.upstream.inbox.bytes().len() < MAX_READ_AHEAD,
            false if self.discarded > MAX_DISCARDED => self.upstream.hangup.is_some(),
            false => !self.client.blocked || (unwedging && self.client.backlog() < MAX_READ_AHEAD),
        };
        let read = self.upstream.read(cx, has_room, limit);
        self.note_read(Side::Upstream, read, now);
        self.forward_output(now);
        self.again |= self.client.flush(cx, now);
        self.update_pacer_and_hold(now);

        let was_held = self.input_held;
        let read = self.client.read(cx, !was_held && !self.upstream.blocked, limit);
        self.note_read(Side::Client, read, now);
        let was_holding = self.hold.holds_close();
        self.forward_input(now);
        self.again |= self.upstream.flush(cx, now) | self.client.flush(cx, now);
        self.again |= was_held != self.input_held || was_holding != self.hold.holds_close();
        self.update_pacer_and_hold(now);
    }

    fn note_read(&mut self, side: Side, read: Result<bool, Error>, now: Instant) {
        match read {
            Ok(read) => self.again |= read,
            Err(error) => self.refuse(side, error, now),
        }
    }

    fn update_pacer_and_hold(&mut self, now: Instant) {
        if let Some(suspension) = self.pacer.update(self.client.blocked, self.input_held, now) {
            self.notices.push(Notice::Suspended(suspension));
            self.again = true;
        }
        let was_holding = self.hold.holds_close();
        self.hold.update(self.client.blocked, now);
        // A client that has left echoes nothing, and sends nothing that could draw a reset.
        if self.client.hangup.is_some() || self.client.said_goodbye {
            self.hold.release();
        }
        self.again |= was_holding != self.hold.holds_close();
    }

    fn facts(&self) -> Facts {
        let (client, upstream) = (&self.client, &self.upstream);
        let upstream_ended = upstream.hangup.filter(|_| upstream.exhausted).map(|end| match end {
            _ if self.finished || upstream.said_goodbye => Reason::Completed,
            End::Closed if upstream.unparsed => Reason::Completed,
            End::Dead => Reason::DeadPeer,
            End::Closed | End::Unclean | End::Broken => Reason::UpstreamLost,
        });
        Facts {
            streams_opened: self.codec.opened() || client.unparsed,
            client_left: client.hangup.map(|end| match end {
                End::Closed | End::Unclean => Reason::ClientClosed,
                End::Broken => Reason::ClientLost,
                End::Dead => Reason::DeadPeer,
            }),
            client_exhausted: client.exhausted,
            client_unreachable: client.unreachable,
            client_said_goodbye: client.said_goodbye,
            upstream_ended,
            upstream_said_goodbye: upstream.said_goodbye,
            finished: self.finished,
            input_waits: !upstream.unreachable && (self.input_held || upstream.is_behind()),
            input_delivered: client.exhausted
                && client.inbox.is_empty()
                && !self.input_held
                && upstream.is_flushed(),
            output_waits: client.is_behind(),
            output_flushed: client.is_flushed(),
            holding_status: self.hold.holds_status(),
            holding_close: self.hold.holds_close(),
        }
    }

    fn act(&mut self, action: Action, cx: &mut Context<'_>, now: Instant) {
        match action {
            Action::FinishUpstream => {
                self.upstream.close_tunnel(&self.client, None);
                self.upstream.finish(true);
            }
            Action::CloseUpstream => self.close_upstream(cx, now),
            Action::Hurry => self.hold.hurry(),
            Action::SayFarewell(reason) => self.say_farewell(reason, now),
            Action::FinishClient => {
                // With no frame to carry a failure, a missing close_notify is the last way to show one.
                let relayed_cleanly = self.upstream.unparsed && self.upstream.hangup == Some(End::Closed);
                let told = self.upstream.at_boundary() && (self.finished || self.failure_written);
                self.client.finish(told || relayed_cleanly || self.upstream.said_goodbye);
            }
            Action::CloseClient => self.client.close(cx),
            Action::Probe => self.tell_client(&self.codec.probe()),
            Action::KeepAlive => {
                let interval = self.policy.keepalive.unwrap_or_default();
                if now - self.client.last_write >= interval / 2 {
                    self.tell_client(&self.codec.probe());
                }
                let parsed = self.client.at_boundary() && !self.upstream.unparsed;
                if parsed && !self.finished && !self.client.said_goodbye {
                    self.upstream.send(&self.codec.ping(Side::Upstream, pacer::NO_MARK));
                }
            }
            Action::WarnIdle { left } => {
                let text = format!("this session is idle and will be closed in {}", duration::format(left));
                self.tell_client(&self.codec.notice(&text));
            }
            Action::Observe(reason) => self.notices.push(Notice::Observed(reason)),
        }
    }

    /// Sends a frame that can be done without, if the client is in a position to take it.
    fn tell_client(&mut self, frame: &[u8]) {
        let open = self.upstream.at_boundary() && !self.upstream.said_goodbye;
        if open && self.codec.client_listens() && !self.client.blocked {
            self.client.send(frame);
        }
    }

    fn close_upstream(&mut self, cx: &mut Context<'_>, now: Instant) {
        let sent = self.pacer.total_sent();
        let unconfirmed = self.pacer.overrun() || (self.dialect.kubelet_may_echo() && sent > pacer::WINDOW);
        if unconfirmed && !self.finished {
            self.notices
                .push(Notice::Unguarded { sent: self.upstream.sent, received: self.upstream.received });
        }
        self.upstream.close(cx);
        self.pacer.disable();
        if self.upstream.at_boundary() {
            // Our own failure must outlast a slow reader just as the kubelet's status would.
            for token in 0..self.hold.begin(self.hold_patience(), self.bytes_in, now) {
                self.client.send(&self.codec.ping(Side::Client, token));
            }
        }
    }

    fn say_farewell(&mut self, reason: Reason, now: Instant) {
        self.forward_output(now);
        // All that can be left is the start of a frame whose end will never come.
        self.upstream.discard();
        if self.upstream.at_boundary() && !self.upstream.said_goodbye {
            if self.finished {
                self.client.send(&self.codec.goodbye());
            } else if !self.client.said_goodbye {
                let (frames, reported) = self.codec.farewell(reason.message());
                self.client.send(&frames);
                self.failure_written = reported;
            }
        }
        let close = match self.finished || self.client.said_goodbye {
            true => (websocket::CLOSE_NORMAL, ""),
            false => (websocket::CLOSE_INTERNAL_ERROR, reason.message()),
        };
        self.client.close_tunnel(&self.upstream, Some(close));
    }

    fn outcome(&self, reason: Reason) -> Outcome {
        // A client that closed first is written to in case it still reads, but has most likely gone.
        let failure_reported = self.failure_written && reason != Reason::ClientClosed;
        let ours = failure_reported.then_some(status::CUT_EXIT_CODE);
        Outcome {
            reason,
            exit_code: self.codec.exit_code().or(ours),
            finished: self.finished,
            failure_reported,
            // Many clients just drop their socket once they have the status.
            unclean: [self.client.hangup.filter(|_| !self.finished), self.upstream.hangup]
                .iter()
                .flatten()
                .any(|end| *end != End::Closed),
        }
    }
}
