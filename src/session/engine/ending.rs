//! How a session ends: who ended it, why, and what is still owed to the client.
//!
//! ```text
//! Opening -> Open -> ClientClosed -> UpstreamClosed -> Draining -> Lingering -> Closed(reason)
//!              `----------------------^
//! ```
//!
//! A deadline or a kill never closes the client's socket at once, since a session that ends with no
//! status reads as success. It frees the kubelet and gives the client a bounded time to collect the rest.

use std::time::Duration;

use super::half::{Flow, Holding, Situation, Source, Streams};
use super::leg::End;
use crate::model::{Reason, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    stage: Stage,
    /// The first thing that a peer did to end the session.
    cause: Option<Reason>,
    cut: Option<Cut>,
    finale: Finale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Live(State),
    Closed(Reason),
}

/// What the runtime has said about the command's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finale {
    Awaited,
    /// GOAWAY or Close with no status, in answer to the client's own. The command may still run.
    Answer,
    /// A status, or a GOAWAY or Close that the client did not ask for.
    Over,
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
    /// The kubelet had already ended, and what is left for the client may yet arrive whole.
    HurriesDelivery,
}

/// What the engine must do on entering a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Nothing,
    LeaveUpstream,
    /// Tell the client why, unless the kubelet has.
    SayFarewell(Reason),
    /// Send the client a FIN, and keep reading.
    FinishClient,
    Close,
}

impl Ending {
    pub fn new() -> Self {
        Self { stage: Stage::Live(State::Opening), cause: None, cut: None, finale: Finale::Awaited }
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn cut(&self) -> Option<Cut> {
        self.cut
    }

    pub fn finale(&self) -> Finale {
        self.finale
    }

    pub fn awaits_finale(&self) -> bool {
        self.finale == Finale::Awaited
    }

    pub fn hear(&mut self, finale: Finale) {
        if self.finale != Finale::Over {
            self.finale = finale;
        }
    }

    /// Ends the session for a reason of our own. The first cut stands; returns whether this is it.
    pub fn cut_short(&mut self, reason: Reason, patience: Option<Duration>) -> bool {
        let effect = if self.left_upstream() { Effect::HurriesDelivery } else { Effect::EndsTheSession };
        let first = self.cut.is_none();
        self.cut.get_or_insert(Cut { reason, patience, effect });
        first
    }

    /// Stops waiting for the client. Whatever was still owed to it is lost to our cut.
    pub fn abandon(&mut self) {
        self.cut = self.cut.map(|cut| Cut { effect: Effect::EndsTheSession, ..cut });
        self.stage = Stage::Closed(self.reason());
    }

    pub fn left_upstream(&self) -> bool {
        use State::{ClientClosed, Draining, Lingering, Open, Opening, UpstreamClosed};
        match self.stage {
            Stage::Live(Opening | Open | ClientClosed) => false,
            Stage::Live(UpstreamClosed | Draining | Lingering) | Stage::Closed(_) => true,
        }
    }

    /// Enters the next stage, if `now` calls for one.
    pub fn advance(&mut self, now: &Situation) -> Option<Step> {
        use State::{ClientClosed, Draining, Lingering, Open, Opening, UpstreamClosed};
        let Stage::Live(state) = self.stage else { return None };
        let ended = self.upstream_ended(now).or(self.cut.map(|cut| cut.reason));
        if !self.left_upstream() {
            let completed = (!self.awaits_finale()).then_some(Reason::Completed);
            self.cause = self.cause.or(completed).or(client_left(now)).or(ended);
        }
        let live = |state, step| (Stage::Live(state), step);
        let closed = (Stage::Closed(self.reason()), Step::Close);
        let flushed = now.output.flow.is_flushed();
        let (stage, step) = match state {
            Opening | Open | ClientClosed if ended.is_some() => live(UpstreamClosed, Step::LeaveUpstream),
            Opening | Open if now.input.source != Source::Open => live(ClientClosed, Step::Nothing),
            Opening if now.streams != Streams::Awaited => live(Open, Step::Nothing),
            UpstreamClosed | Draining | Lingering if now.output.flow == Flow::Gone => closed,
            UpstreamClosed if now.holding != Holding::StatusAndFin => {
                live(Draining, Step::SayFarewell(self.reason()))
            }
            Draining if flushed && now.holding == Holding::Nothing => live(Lingering, Step::FinishClient),
            Lingering if flushed && now.input.source.is_exhausted() => closed,
            Opening | Open | ClientClosed | UpstreamClosed | Draining | Lingering => return None,
        };
        self.stage = stage;
        Some(step)
    }

    fn upstream_ended(&self, now: &Situation) -> Option<Reason> {
        let Source::Exhausted(end) = now.output.source else { return None };
        Some(match end {
            _ if !self.awaits_finale() || now.output.said_goodbye => Reason::Completed,
            End::Closed if now.streams == Streams::Opaque => Reason::Completed,
            End::Dead => Reason::DeadPeer,
            End::Closed | End::Unclean | End::Broken => Reason::UpstreamLost,
        })
    }

    /// Our own cut outranks an ordinary close, but not the loss of the kubelet, which came first.
    fn reason(&self) -> Reason {
        match (self.cause, self.cut.filter(|cut| cut.effect == Effect::EndsTheSession)) {
            (Some(Reason::UpstreamLost), _) | (None, None) => Reason::UpstreamLost,
            (_, Some(cut)) => cut.reason,
            (Some(cause), None) => cause,
        }
    }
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
