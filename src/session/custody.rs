//! Decides whether an exec's command is to be hung up, orders that, and records what became of the command.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

use super::engine::{Abandonment, Control, Search};
use super::handle::Handle;
use crate::model::{Fate, Verdict, lock};
use crate::policy::{Abandoned, Rule};
use crate::telemetry::{Audit, audit, catalog};

/// The way to the thread that finds and signals processes.
#[derive(Clone)]
pub struct Signaller {
    /// This queue needs no limit of its own: a session adds to it once for each change of its rule, and at its end.
    pub orders: Sender<Order>,
    /// Under `--observe`, rules send no tag and no signal.
    pub observes: bool,
}

pub enum Order {
    /// Identify this command's process.
    Find(Arc<Custody>),
    /// The command is to outlive its session after all.
    Forget(u64),
    /// The command has ended, and its session with it.
    Exited(u64),
    /// Follows a [`Order::Find`] for the same session.
    HangUp(u64, Abandonment),
    /// No session is left. End when their commands have been seen to.
    Settle,
}

/// One exec's command, shared by its session, `hangup kill` and the thread that signals processes.
pub struct Custody {
    pub session: Arc<Handle>,
    signaller: Signaller,
    audit: Audit,
    state: Mutex<CustodyState>,
}

struct CustodyState {
    /// `None` once the session has left the runtime.
    wish: Option<Wish>,
    search: Search,
    verdict: Option<Verdict>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wish {
    Keep,
    /// A rule would hang the command up, but for `--observe`.
    Observe,
    HangUpByRule,
    /// This outranks any rule, and `--observe`.
    HangUpByOperator,
}

impl Custody {
    pub(super) fn new(session: Arc<Handle>, signaller: Signaller, audit: Audit) -> Arc<Self> {
        let state =
            Mutex::new(CustodyState { wish: Some(Wish::Keep), search: Search::NotWanted, verdict: None });
        let custody = Arc::new(Self { session, signaller, audit, state });
        custody.follow_rule(custody.session.rule().as_deref());
        custody
    }

    pub(super) fn follow_rule(self: &Arc<Self>, rule: Option<&Rule>) {
        self.wish(match rule.map_or(Abandoned::Keep, |rule| rule.abandoned) {
            Abandoned::Keep => Wish::Keep,
            Abandoned::HangUp if self.signaller.observes => Wish::Observe,
            Abandoned::HangUp => Wish::HangUpByRule,
        });
    }

    /// Has the command hung up when its session ends, whatever the session's rule says.
    pub fn ask_to_hang_up(self: &Arc<Self>) {
        self.wish(Wish::HangUpByOperator);
    }

    fn wish(self: &Arc<Self>, wish: Wish) {
        let mut state = lock(&self.state);
        if matches!(state.wish, None | Some(Wish::HangUpByOperator)) {
            return;
        }
        state.wish = Some(wish);
        let (search, order) = match (wish, state.search == Search::NotWanted) {
            (Wish::HangUpByRule | Wish::HangUpByOperator, true) => {
                (Search::Pending, Order::Find(self.clone()))
            }
            (Wish::Keep | Wish::Observe, false) => (Search::NotWanted, Order::Forget(self.session.id)),
            (Wish::HangUpByRule | Wish::HangUpByOperator, false) | (Wish::Keep | Wish::Observe, true) => {
                return;
            }
        };
        state.search = search;
        self.session.send(Control::Search(search));
        self.order(order);
    }

    /// Tells the session how the search for its process stands, unless that search has been called off.
    pub fn report(&self, search: Search) {
        let mut state = lock(&self.state);
        if ![search, Search::NotWanted].contains(&state.search) {
            state.search = search;
            self.session.send(Control::Search(search));
        }
    }

    pub fn is_searching(&self) -> bool {
        let state = lock(&self.state);
        state.search == Search::Pending && state.verdict.is_none()
    }

    /// The session has left the runtime. `None` says that the command has ended. Only the first call counts.
    pub(super) fn end(&self, abandonment: Option<Abandonment>) {
        let Some(wish) = lock(&self.state).wish.take() else { return };
        match (abandonment, wish) {
            (None, Wish::Keep | Wish::Observe) => {}
            (None, Wish::HangUpByRule | Wish::HangUpByOperator) => self.order(Order::Exited(self.session.id)),
            (Some(_), Wish::Keep) => return self.conclude(Fate::Kept.into(), None),
            (Some(_), Wish::Observe) => return self.conclude(Fate::Observed.into(), None),
            (Some(when), Wish::HangUpByRule | Wish::HangUpByOperator) => {
                return self.order(Order::HangUp(self.session.id, when));
            }
        }
        lock(&self.state).verdict = Some(Fate::Ended.into());
    }

    /// Gives `hangup kill` an answer until [`Self::conclude`] has the last one, and records nothing.
    pub fn foretell(&self, verdict: Option<Verdict>) {
        lock(&self.state).verdict = verdict;
    }

    /// Records what became of an abandoned command. `pid` is its process, if that was identified.
    pub fn conclude(&self, verdict: Verdict, pid: Option<u32>) {
        let (outcome, why) = (verdict.fate.label(), verdict.why_it_may_run_on());
        catalog::ABANDONED_COMMANDS.counter([outcome]).increment(1);
        // For a command that is kept, the close line has said all that there is to say.
        if verdict.fate != Fate::Kept {
            let Handle { id, about, handshake, .. } = &*self.session;
            let (session, pod) = (*id, &about.target.pod);
            tracing::info!(session, pod, outcome, pid, why, "a session has abandoned its command");
            let event = audit::AuditEvent::Abandoned {
                id: session,
                rule: self.session.rule_name(),
                outcome,
                pid,
                why,
            };
            self.audit.write(about, handshake.dialect.protocol.label(), event);
        }
        lock(&self.state).verdict = Some(verdict);
    }

    /// What became of the command, once that is known.
    pub fn verdict(&self) -> Option<Verdict> {
        lock(&self.state).verdict.clone()
    }

    fn order(&self, order: Order) {
        // With that thread gone, nothing is signalled.
        let _ = self.signaller.orders.send(order);
    }
}
