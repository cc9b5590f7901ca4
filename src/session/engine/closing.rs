//! Carries out the steps that end a session: leaving upstream, and the last frames for the client.

use std::task::Context;
use std::time::Instant;

use super::endpoint::Framing;
use super::gate::Gate;
use super::graceful_close::GracefulClose;
use super::leg::{End, Leg};
use super::messages::{Abandonment, Event, Outcome, Search};
use super::own_frame::{Inject, OwnFrame};
use super::pacer;
use super::peers::Peers;
use super::situation::{CommandEnd, Situation, Source};
use super::tagger::Tagger;
use crate::model::{Guard, Reason, State, Target};
use crate::wire::codec::Side;
use crate::wire::envelope::Envelope;
use crate::wire::status;
use crate::wire::websocket::{CLOSE_INTERNAL_ERROR, CLOSE_NORMAL, close_payload};

pub struct Closing<L> {
    runs_command: bool,
    /// A download of `kubectl cp --retries`, which resumes only after an end that looks like success.
    resumable_copy: bool,
    guard: Guard,
    told: Told,
    graceful: Option<Box<GracefulClose<L>>>,
}

/// What we have told the client in place of a status that never came.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Told {
    Nothing,
    Failure,
    /// A clean end, so that its copy resumes.
    ToResume,
}

impl<L: Leg> Closing<L> {
    pub fn new(target: &Target, guard: Guard) -> Self {
        let runs_command = target.kind.runs_command();
        let resumable_copy = runs_command && target.resumable_copy;
        Self { runs_command, resumable_copy, guard, told: Told::Nothing, graceful: None }
    }

    /// Works on a graceful close of upstream, if one is under way. Returns whether anything changed.
    pub fn poll(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let Some(graceful) = self.graceful.take() else { return false };
        let moved;
        (self.graceful, moved) = graceful.poll(cx, now);
        moved
    }

    /// `None` unless a graceful close is under way.
    pub fn deadline(&self) -> Option<Instant> {
        self.graceful.as_ref().map(|graceful| graceful.until)
    }

    /// Once the last of the input is written, lets the runtime see the client leave as it would without us.
    /// Returns whether that has just happened.
    pub fn relay_clients_end(&self, situation: &Situation, peers: &mut Peers<L>, tagger: &Tagger) -> bool {
        let input = situation.input;
        let left = situation.state == State::ClientClosed && peers.upstream.outbox.is_open();
        let written = input.source.is_exhausted() && peers.client.inbox.is_empty() && input.flow.is_flushed();
        if !left || !written || tagger.awaits_tag(situation.command_end) {
            return false;
        }
        // Kubernetes' own translators leave with a GOAWAY.
        let translated = peers.codec.dialect.translates_channels();
        let says_goodbye = match tagger.search {
            Search::NotWanted => translated,
            Search::Pending | Search::Found => translated || goodbye_spares_command(peers),
            Search::Failed => translated && peers.activity.bytes_in > 0,
        };
        if says_goodbye {
            peers.inject(OwnFrame::Goodbye(Side::Upstream));
        }
        if let Some(close) = peers.client.envelope().and_then(Envelope::their_close) {
            peers.upstream.close_envelope(close);
        }
        peers.upstream.finish(true);
        true
    }

    /// `cut` is our reason, if we are the ones who end the session.
    pub fn leave_upstream(
        &mut self,
        peers: &mut Peers<L>,
        gate: &mut Gate,
        cut: Option<Reason>,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Event {
        // A kubelet that translates echoes our PINGs itself, so they confirm nothing.
        let unconfirmed = gate.pacer.overrun()
            || (peers.codec.dialect.kubelet_may_translate() && peers.upstream.outbox.sent() > pacer::WINDOW);
        let unguarded = unconfirmed && peers.awaits_status() && self.guard != Guard::Takeover;
        // A cut is meant to stop the work, unless it only ends the wait for a client that has gone.
        let after_input = matches!(cut, None | Some(Reason::HalfCloseTimeout)) && peers.activity.bytes_in > 0;
        let may_run = peers.command_end != CommandEnd::Reported && peers.codec.opened();
        let abandonment =
            may_run.then_some(if after_input { Abandonment::AfterInput } else { Abandonment::AtOnce });

        let upstream = &peers.upstream;
        let listens = upstream.source() == Source::Open && upstream.outbox.is_open() && !upstream.is_stuck();
        let spared = self.runs_command && may_run && gate.tagger.search != Search::Failed;
        if listens
            && spared
            && goodbye_spares_command(peers)
            && peers.inject(OwnFrame::Goodbye(Side::Upstream))
        {
            peers.upstream.finish(true);
            self.graceful = peers.upstream.detach().map(|leg| GracefulClose::new(leg, now));
        }
        peers.upstream.close(cx);
        // Our own failure must outlast a slow reader just as the runtime's status would.
        gate.delivery.begin(peers.activity.bytes_in, now, peers);
        Event::LeftUpstream { unguarded, abandonment }
    }

    /// Ends the client's streams, with `why` if the runtime has sent no status.
    pub fn tell_client(&mut self, peers: &mut Peers<L>, reason: Reason, why: &str) {
        // All that can be left is the start of a frame whose end will never come.
        peers.upstream.discard();
        if !peers.awaits_status() {
            peers.inject(OwnFrame::Goodbye(Side::Client));
        } else if self.resumable_copy && reason == Reason::UpstreamLost {
            // A stock cluster is cut here too, and kubectl resumes only if that looks like success.
            if peers.inject(OwnFrame::LastNotice(why)) {
                self.told = Told::ToResume;
            }
        } else if !peers.client.said_goodbye && peers.inject(OwnFrame::Failure(why)) {
            self.told = Told::Failure;
        }
        let ended_well = !peers.awaits_status() || peers.client.said_goodbye || self.told == Told::ToResume;
        let close = match peers.upstream.envelope().and_then(Envelope::their_close) {
            Some(theirs) => theirs.to_vec(),
            None if ended_well => close_payload(CLOSE_NORMAL, ""),
            None => close_payload(CLOSE_INTERNAL_ERROR, why),
        };
        peers.client.close_envelope(&close);
    }

    /// Sends the FIN. With no frame to carry a failure, a missing TLS close_notify is the last way to show one.
    pub fn finish_client(&self, peers: &mut Peers<L>) {
        let clean = match peers.upstream.framing {
            Framing::Boundary => !peers.awaits_status() || self.told != Told::Nothing,
            Framing::Inside(_) => false,
            Framing::Opaque => peers.upstream.source().end() == Some(End::Closed),
        };
        peers.client.finish(clean || peers.upstream.said_goodbye);
    }

    pub fn outcome(&self, peers: &Peers<L>, reason: Reason, by_rule: bool) -> Outcome {
        // A client that closed first is written to in case it still reads, but has most likely gone.
        let failure_reported = self.told == Told::Failure && reason != Reason::ClientClosed;
        // Many clients just drop their socket once they have the status.
        let ends =
            [peers.client.source().end().filter(|_| peers.awaits_status()), peers.upstream.source().end()];
        Outcome {
            reason,
            by_rule,
            exit_code: peers.codec.exit_code().or(failure_reported.then_some(status::CUT_EXIT_CODE)),
            runtime_failure: peers.codec.runtime_failure(),
            command_ended: peers.command_end == CommandEnd::Reported,
            failure_reported,
            goodbye_sent: peers.goodbye_sent,
            unclean: ends.iter().flatten().any(|end| *end != End::Closed),
        }
    }
}

/// containerd 2 kills a running command whose connection just closes, and spares it after a GOAWAY or Close.
fn goodbye_spares_command<L: Leg>(peers: &Peers<L>) -> bool {
    peers.awaits_status() && !peers.codec.dialect.kubelet_may_translate()
}
