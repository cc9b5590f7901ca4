//! Fills the table of timers, and does what each is for.

use std::task::Context;
use std::time::{Duration, Instant};

use super::budget::Claim;
use super::ending::Stage;
use super::endpoint::Framing;
use super::half::{Situation, Source};
use super::leg::Leg;
use super::lookahead::{CUSHION, Need, ROUND, ROUNDS};
use super::pacer;
use super::report::Notice;
use super::timers::{Timer, Timers};
use super::{Engine, Input};
use crate::model::{Guard, Reason, Via, duration};
use crate::wire::codec::Side;

const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// kubectl gives up on a WebSocket 61 s after its last pong, and its ping can be stuck behind its input.
/// After this long we read on to find that ping, and from then on send pongs unasked.
const PING_OVERDUE: Duration = Duration::from_secs(15);

impl<L: Leg> Engine<L> {
    /// Takes every step that is due. Returns when the next one is.
    pub(super) fn decide(&mut self, cx: &mut Context<'_>, now: Instant) -> Option<Instant> {
        loop {
            self.relay_clients_end();
            let situation = self.situation();
            if let Some(step) = self.ending.advance(&situation) {
                self.deadlines.stage_changed();
                self.take(step, cx, now);
                continue;
            }
            self.deadlines.track(&situation, &self.ending, now);
            self.update_lookahead(now);
            match self.timers(&situation, now).earliest() {
                Some((timer, at)) if at <= now && self.fire(timer, at, cx, now) => {}
                next => return next.map(|(_, at)| at),
            }
        }
    }

    /// Ends the session for a reason of our own.
    pub(super) fn cut(&mut self, reason: Reason, patience: Option<Duration>, now: Instant) {
        if self.ending.cut_short(reason, patience) {
            self.deadlines.session_cut(now);
        }
        self.hold.hurry();
    }

    fn timers(&mut self, situation: &Situation, now: Instant) -> Timers {
        let mut timers = Timers::default();
        timers.set(Timer::Parting, self.parting.as_ref().map(|parting| parting.until));
        if let Stage::Closed(_) = self.ending.stage() {
            return timers;
        }
        let endpoints = [&self.client, &self.upstream];
        if endpoints.iter().any(|endpoint| endpoint.outlet.needs_sample() || endpoint.room.charge() > 0) {
            self.sampling
                .next
                .get_or_insert(now + self.policy.sample_interval(self.deadlines.terms().idle()));
        }
        self.deadlines.arm(&mut timers, situation, &self.ending);
        timers.set(Timer::Probe, self.probe_due().map(|due| due.max(self.next_probe)));
        timers.set(Timer::Sample, self.sampling.next);
        timers.set(Timer::Lookahead, self.lookahead.deadline());
        timers.set(Timer::Guard, self.pacer.deadline(self.input == Input::Held, now));
        timers.set(Timer::Hold, self.hold.deadline());
        timers
    }

    /// Returns false for a timer that the next transfer deals with.
    fn fire(&mut self, timer: Timer, due: Instant, cx: &mut Context<'_>, now: Instant) -> bool {
        let (reason, timeout) = self.deadlines.limit(timer);
        match timer {
            Timer::BlindStall | Timer::Stall | Timer::Idle | Timer::Age if self.policy.observe => {
                self.deadlines.spend(timer, due);
                self.notices.push(Notice::Observed(reason));
            }
            Timer::HalfClose | Timer::Collect if self.ending.left_upstream() => {
                self.cut(reason, timeout, now);
                self.ending.abandon();
                self.client.close(cx);
            }
            Timer::HalfClose
            | Timer::Collect
            | Timer::Upgrade
            | Timer::BlindStall
            | Timer::Stall
            | Timer::Idle => {
                // A reader that paused for one whole timeout may well need as long again to return.
                self.cut(reason, self.policy.half_close.max(timeout), now);
            }
            Timer::Age => self.end(reason, now),
            Timer::WarnIdle | Timer::WarnAge => {
                self.deadlines.spend(timer, due);
                let why = if timer == Timer::WarnIdle { "is idle" } else { "is near its maximum age" };
                let left = duration::format(self.deadlines.warning(timeout).unwrap_or_default());
                let text = format!("this session {why} and will be closed in {left}");
                self.tell_client(&self.codec.notice(&self.deadlines.terms().cite(&text, reason)));
            }
            Timer::Probe => {
                let interval = self.policy.blind_stall.map_or(Duration::MAX, |timeout| timeout / 4);
                self.next_probe = now + interval.clamp(Duration::from_millis(1), MAX_PROBE_INTERVAL);
                self.tell_client(&self.codec.probe());
            }
            Timer::KeepAlive => self.keep_alive(now),
            Timer::Sample => self.sample(now),
            Timer::Parting | Timer::Lookahead | Timer::Guard | Timer::Hold => return false,
        }
        true
    }

    pub fn warn_of_shutdown(&mut self, left: Duration) {
        if self.client_may_be_alive() {
            let left = duration::format(left);
            let text = format!("this node's proxy is stopping; this session will be closed in {left}");
            self.tell_client(&self.codec.notice(&text));
        }
    }

    /// Whether the client is there as far as we know, and we have not cut it.
    fn client_may_be_alive(&self) -> bool {
        self.client.source() == Source::Open && !self.ending.left_upstream()
    }

    /// When a translated client's ping may have been stuck for too long, and whether it has ever pinged.
    fn ping_overdue(&self) -> Option<(Instant, bool)> {
        let envelope = self.client.envelope().filter(|_| self.dialect.translates_channels())?;
        Some((self.deadlines.input_waiting_since()? + PING_OVERDUE, envelope.has_pinged()))
    }

    fn update_lookahead(&mut self, now: Instant) {
        let look = if self.via == Via::Translator { Claim::FirstLook } else { Claim::Spare };
        let to_find_a_ping = self.ping_overdue().filter(|(_, has_pinged)| !has_pinged).map(|(at, _)| at);
        let stuck = self.deadlines.input_stuck_at().filter(|_| self.guard == Guard::Takeover);
        // A client that writes all its input before it reads has lost the kubelet's buffers in both directions.
        let deadlocked = stuck.filter(|_| self.client.outlet.flow().waits());
        let alive = self.client_may_be_alive();
        let needs = [
            (self.deadlines.input_overdue_at(), ROUND, look),
            (to_find_a_ping, ROUND, Claim::Comfort),
            (stuck, CUSHION, Claim::Spare),
            (deadlocked, ROUNDS * ROUND, Claim::Comfort),
        ];
        let needs = needs
            .into_iter()
            .filter_map(|(due, goal, claim)| Some(Need { due: due.filter(|_| alive)?, goal, claim }));
        let between_rounds = self.policy.blind_stall.unwrap_or_default();
        if self.lookahead.update(needs, self.client.read_ahead(), between_rounds, &mut self.account, now) {
            self.notices.push(Notice::Undecided);
        }
    }

    /// A frame resets a client that wrote everything and left, and its unsent upload with it. So only a
    /// client that asks for frames itself gets one before its input is overdue.
    fn probe_due(&self) -> Option<Instant> {
        let to_answer = self.ping_overdue().filter(|(_, has_pinged)| *has_pinged).map(|(at, _)| at);
        let to_know =
            self.deadlines.input_overdue_at().filter(|_| self.lookahead.is_blind() && !self.policy.observe);
        [to_answer, to_know].into_iter().flatten().min().filter(|_| self.client_may_be_alive())
    }

    fn keep_alive(&mut self, now: Instant) {
        self.deadlines.kept_alive(now);
        if now - self.client.last_write >= self.policy.keepalive.unwrap_or_default() / 2 {
            self.tell_client(&self.codec.probe());
        }
        let parsed = self.client.at_boundary() && self.upstream.framing != Framing::Opaque;
        // Behind unread input, the echo of a WebSocket ping could meet a kubelet that has closed, and reset
        // the rest of that input. It would not restart the runtime's idle timer either.
        let harmless = self.dialect.carries_spdy() || self.counts.bytes_in <= pacer::FIRST_MARK;
        let open = self.ending.awaits_finale() && !self.client.said_goodbye;
        // One at a time, as client-go does: more would fill the queue of a stream that nobody reads.
        if parsed && harmless && open && !std::mem::replace(&mut self.keepalive_unanswered, true) {
            self.upstream.send(&self.codec.ping(Side::Upstream, pacer::NO_MARK));
        }
    }

    /// Sends a frame that can be done without, if the client is in a position to take it.
    fn tell_client(&mut self, frame: &[u8]) {
        let open = self.upstream.at_boundary() && !self.upstream.said_goodbye;
        if open && self.codec.client_listens() && !self.client.outlet.is_full() {
            self.client.send(frame);
        }
    }

    fn sample(&mut self, now: Instant) {
        self.sampling.next = None;
        let dead_after = self.policy.dead_peer;
        if self.client.sample(dead_after) {
            self.deadlines.payload_moved(now);
        }
        if self.upstream.sample(dead_after) {
            self.deadlines.input_moved(now);
        }
        let Situation { input, output, .. } = self.situation();
        for (side, half) in [(Side::Client, input), (Side::Upstream, output)] {
            let received = self.endpoint(side).received();
            let news = received - std::mem::replace(&mut self.sampling.received[side as usize], received);
            if !half.flow.waits() {
                self.endpoint(side).rest_room(news);
            }
        }
    }
}
