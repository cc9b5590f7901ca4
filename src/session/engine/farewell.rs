//! The steps of an ending: leaving the kubelet, and the last words to the client.

use std::task::Context;
use std::time::Instant;

use super::ending::{Finale, Stage, Step};
use super::endpoint::Framing;
use super::half::Source;
use super::leg::{End, Leg};
use super::pacer;
use super::parting::Parting;
use super::report::{Departure, Notice, Outcome};
use super::{Engine, Purpose, Told};
use crate::model::{Guard, Reason, State};
use crate::wire::codec::Side;
use crate::wire::envelope::Envelope;
use crate::wire::status;
use crate::wire::websocket::{CLOSE_INTERNAL_ERROR, CLOSE_NORMAL, close_payload};

impl<L: Leg> Engine<L> {
    pub(super) fn take(&mut self, step: Step, cx: &mut Context<'_>, now: Instant) {
        match step {
            Step::Nothing => {}
            Step::LeaveUpstream => self.leave_upstream(cx, now),
            Step::SayFarewell(reason) => self.say_farewell(reason, now),
            Step::FinishClient => self.finish_client(),
            Step::Close => self.client.close(cx),
        }
    }

    /// Once the last of the input is written, the runtime sees the client leave as it would without us.
    pub(super) fn relay_clients_end(&mut self) {
        let left = self.ending.stage() == Stage::Live(State::ClientClosed) && self.upstream.outlet.is_open();
        if !left || !self.input_is_written() || self.awaits_tag() {
            return;
        }
        if self.says_goodbye_for_client() {
            self.say_goodbye();
        }
        if let Some(close) = self.client.envelope().and_then(Envelope::their_close) {
            self.upstream.close_envelope(close);
        }
        self.upstream.finish(true);
    }

    fn input_is_written(&self) -> bool {
        let input = self.situation().input;
        input.source.is_exhausted() && self.client.inbox.is_empty() && input.flow.is_flushed()
    }

    fn say_goodbye(&mut self) {
        self.upstream.send(&self.codec.goodbye(Side::Upstream));
        self.goodbye_sent = true;
    }

    fn leave_upstream(&mut self, cx: &mut Context<'_>, now: Instant) {
        self.notices.push(Notice::LeftUpstream(self.departure()));
        let listening = self.upstream.source() == Source::Open && self.upstream.outlet.is_open();
        if listening && !self.upstream.is_stuck() && self.spares_the_command() {
            self.say_goodbye();
            self.upstream.finish(true);
            self.parting = self.upstream.detach().map(|leg| Box::new(Parting::new(leg, now)));
        }
        self.upstream.close(cx);
        self.pacer.stop();
        if self.upstream.at_boundary() {
            // Our own failure must outlast a slow reader just as the kubelet's status would.
            for token in 0..self.hold.begin(self.hold_patience(), self.counts.bytes_in, now) {
                self.client.send(&self.codec.ping(Side::Client, token));
            }
        }
    }

    fn departure(&self) -> Departure {
        let sent = self.upstream.outlet.sent();
        let unconfirmed =
            self.pacer.overrun() || (self.dialect.kubelet_may_translate() && sent > pacer::WINDOW);
        let unguarded = unconfirmed && self.ending.awaits_finale() && self.guard != Guard::Takeover;
        Departure { unguarded, abandonment: self.abandonment() }
    }

    fn say_farewell(&mut self, reason: Reason, now: Instant) {
        self.forward_output(now);
        // All that can be left is the start of a frame whose end will never come.
        self.upstream.discard();
        let why = self.deadlines.terms().cite(reason.message(), reason);
        let mut ended_well = !self.ending.awaits_finale() || self.client.said_goodbye;
        if self.upstream.at_boundary() && !self.upstream.said_goodbye {
            if !self.ending.awaits_finale() {
                self.client.send(&self.codec.goodbye(Side::Client));
            } else if (self.purpose, reason) == (Purpose::ResumableCopy, Reason::UpstreamLost) {
                // A stock cluster is cut here too, and kubectl resumes only if that looks like success.
                self.client.send(&[self.codec.notice(&why), self.codec.goodbye(Side::Client)].concat());
                (self.told, ended_well) = (Told::ToResume, true);
            } else if !self.client.said_goodbye {
                let (frames, reported) = self.codec.farewell(&why);
                self.client.send(&frames);
                self.told = if reported { Told::Failure } else { Told::Nothing };
            }
        }
        let close = match self.upstream.envelope().and_then(Envelope::their_close) {
            Some(theirs) => theirs.to_vec(),
            None if ended_well => close_payload(CLOSE_NORMAL, ""),
            None => close_payload(CLOSE_INTERNAL_ERROR, &why),
        };
        self.client.close_envelope(&close);
    }

    /// With no frame to carry a failure, a missing close_notify is the last way to show one.
    fn finish_client(&mut self) {
        let told = !self.ending.awaits_finale() || matches!(self.told, Told::Failure | Told::ToResume);
        let clean = match self.upstream.framing {
            Framing::Boundary => told,
            Framing::Inside(_) => false,
            Framing::Opaque => self.upstream.source().end() == Some(End::Closed),
        };
        self.client.finish(clean || self.upstream.said_goodbye);
    }

    pub(super) fn outcome(&self, reason: Reason) -> Outcome {
        // A client that closed first is written to in case it still reads, but has most likely gone.
        let failure_reported = self.told == Told::Failure && reason != Reason::ClientClosed;
        // Many clients just drop their socket once they have the status.
        let ends = [
            self.client.source().end().filter(|_| self.ending.awaits_finale()),
            self.upstream.source().end(),
        ];
        Outcome {
            reason,
            by_rule: self.deadlines.terms().rule_behind(reason).is_some(),
            exit_code: self.codec.exit_code().or(failure_reported.then_some(status::CUT_EXIT_CODE)),
            command_ended: self.ending.finale() == Finale::Over,
            failure_reported,
            goodbye_sent: self.goodbye_sent,
            unclean: ends.iter().flatten().any(|end| *end != End::Closed),
        }
    }
}
