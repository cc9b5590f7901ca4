//! The states of a session, who ended it, and why.
//!
//! ```text
//! Opening -> Open -> ClientClosed -> UpstreamClosed -> Draining -> Lingering -> closed
//!    `--------`---------------------------^
//! ```
//!
//! A deadline or a kill never closes the client's socket at once, since a session that ends with no
//! status reads as success. It frees upstream, and gives the client a bounded time to collect the rest.

use std::time::Duration;

use super::leg::End;
use super::situation::{Flow, Situation, Source, StreamSetup, Withheld};
use crate::model::{Reason, State};

pub struct Lifecycle {
    stage: Stage,
    /// The first thing that a peer did to end the session.
    cause: Option<Reason>,
    cut: Option<Cut>,
}

#[derive(Clone, Copy)]
enum Stage {
    Live(State),
    Closed(Reason),
}

/// An ending that we chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    pub reason: Reason,
    /// How long a client that is not reading has to collect the reason.
    pub patience: Option<Duration>,
    effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    EndsTheSession,
    /// Upstream had already ended, and what is left for the client may yet arrive whole.
    HurriesDelivery,
}

/// What the engine must do on entering a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Nothing,
    LeaveUpstream,
    /// Tell the client why, unless the runtime has.
    TellClient(Reason),
    /// Send the client a FIN, and keep reading.
    FinishClient,
    Close,
}

impl Lifecycle {
    pub fn new() -> Self {
        Self { stage: Stage::Live(State::Opening), cause: None, cut: None }
    }

    /// A closed session is listed as lingering for as long as its task lives.
    pub fn state(&self) -> State {
        match self.stage {
            Stage::Live(state) => state,
            Stage::Closed(_) => State::Lingering,
        }
    }

    pub fn closed(&self) -> Option<Reason> {
        match self.stage {
            Stage::Live(_) => None,
            Stage::Closed(reason) => Some(reason),
        }
    }

    pub fn cut(&self) -> Option<Cut> {
        self.cut
    }

    /// Ends the session for a reason of our own. Only the first cut counts; returns whether this is the first.
    pub fn cut_short(&mut self, reason: Reason, patience: Option<Duration>) -> bool {
        let effect =
            if self.state().has_left_upstream() { Effect::HurriesDelivery } else { Effect::EndsTheSession };
        let first = self.cut.is_none();
        self.cut.get_or_insert(Cut { reason, patience, effect });
        first
    }

    /// Stops waiting for the client. Whatever was still owed to it is lost to our cut.
    pub fn close_early(&mut self, reason: Reason) {
        let reason = self.cut.map_or(reason, |cut| cut.reason);
        self.cut = Some(Cut { reason, patience: None, effect: Effect::EndsTheSession });
        self.stage = Stage::Closed(self.reason());
    }

    /// Enters the next state, if `now` calls for one.
    pub fn advance(&mut self, now: &Situation) -> Option<Step> {
        use State::{ClientClosed, Draining, Lingering, Open, Opening, UpstreamClosed};
        let Stage::Live(state) = self.stage else { return None };
        let ended = upstream_ended(now).or(self.cut.map(|cut| cut.reason));
        if !state.has_left_upstream() {
            let completed = (!now.awaits_status()).then_some(Reason::Completed);
            self.cause = self.cause.or(completed).or(client_left(now)).or(ended);
        }
        let live = |state, step| (Stage::Live(state), step);
        let closed = (Stage::Closed(self.reason()), Step::Close);
        let flushed = now.output.flow.is_flushed();
        let (stage, step) = match state {
            Opening | Open | ClientClosed if ended.is_some() => live(UpstreamClosed, Step::LeaveUpstream),
            Opening | Open if now.input.source != Source::Open => live(ClientClosed, Step::Nothing),
            Opening if matches!(now.streams, StreamSetup::Done | StreamSetup::Unknown) => {
                live(Open, Step::Nothing)
            }
            UpstreamClosed | Draining | Lingering if now.output.flow == Flow::Gone => closed,
            UpstreamClosed if now.withheld != Withheld::StatusAndFin => {
                live(Draining, Step::TellClient(self.reason()))
            }
            Draining if flushed && now.withheld == Withheld::Nothing => live(Lingering, Step::FinishClient),
            Lingering if flushed && now.input.source.is_exhausted() => closed,
            Opening | Open | ClientClosed | UpstreamClosed | Draining | Lingering => return None,
        };
        self.stage = stage;
        Some(step)
    }

    /// Our own cut outranks an ordinary close, but not the loss of upstream, which came first.
    fn reason(&self) -> Reason {
        match (self.cause, self.cut.filter(|cut| cut.effect == Effect::EndsTheSession)) {
            (Some(Reason::UpstreamLost), _) | (None, None) => Reason::UpstreamLost,
            (_, Some(cut)) => cut.reason,
            (Some(cause), None) => cause,
        }
    }
}

fn upstream_ended(now: &Situation) -> Option<Reason> {
    let Source::Exhausted(end) = now.output.source else { return None };
    if !now.awaits_status() || now.output.said_goodbye {
        return Some(Reason::Completed);
    }
    Some(match end {
        End::Closed if now.streams == StreamSetup::Unknown => Reason::Completed,
        End::Dead => Reason::DeadPeer,
        End::Closed | End::Unclean | End::Broken => Reason::UpstreamLost,
    })
}

fn client_left(now: &Situation) -> Option<Reason> {
    if now.input.said_goodbye {
        return Some(Reason::ClientClosed);
    }
    now.input.source.end().map(|end| match end {
        End::Closed | End::Unclean => Reason::ClientClosed,
        End::Broken => Reason::ClientLost,
        End::Dead => Reason::DeadPeer,
    })
}
