//! Finds each session's own socket in the kubelet, and destroys it if the session leaves it stranded.
//!
//! A socket is destroyed only when all of this holds:
//!
//! 1. It is provably the kubelet's ([`proof`]).
//! 2. It alone has kept pace with the session's random writes ([`search`]).
//! 3. The session has closed, the runtime has read nothing for the grace period, and the byte totals
//!    still fit ([`watch`]).

mod looks;
mod proof;
mod search;
mod watch;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::diag;
use super::sockets::table::Table;
use crate::model::{Sighting, labels, lock};
use crate::session::{Errand, Left, LeftBehind, Look, Mailbox};
use crate::telemetry::{Family, Metric};
pub use diag::can_destroy;
use looks::Looks;
use proof::{Candidates, Kubelet, Prover};
use search::Clue;
use watch::{Session, Step, Watch};

/// How often we look at the sockets that we know, at most and at least.
const POLL: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));
/// Sockets of ended sessions. Those of live ones are bounded by `--max-sessions`.
const MAX_LEFT: usize = 65_536;

static VERDICTS: Metric<1> = Metric::new_counter(
    "hangup_node_backstop_total",
    [("outcome", Verdict::LABELS)],
    "Sessions that ended with input on its way, by what became of the kubelet's socket.",
);
static WAITING: Metric<1> = Metric::new_gauge(
    "hangup_node_backstop_sessions",
    [("state", &["watching", "ambiguous"])],
    "Ended sessions whose socket may still be stranded in the kubelet.",
);
static SEARCHES: Metric<1> = Metric::new_counter(
    "hangup_node_socket_searches_total",
    [("outcome", Searched::LABELS)],
    "Searches for a session's own socket to the runtime, by how they ended.",
);

labels! {
    /// What became of a session's socket.
    Verdict {
        /// The kubelet let go by itself.
        Clear = "clear",
        Destroyed = "destroyed",
        /// Its byte totals do not fit the session after all.
        Ambiguous = "ambiguous",
        Denied = "denied",
        /// It would have been destroyed.
        Observed = "observed",
        /// It was never found.
        Unseen = "unseen",
        Overflow = "overflow",
    }
}

labels! {
    Searched {
        Found = "found",
        KubeletUnseen = "kubelet_unseen",
        Unproven = "unproven",
        Unmatched = "unmatched",
    }
}

impl Searched {
    /// Why sessions cannot be guarded by their own socket.
    pub fn obstacle(self) -> Option<&'static str> {
        match self {
            Self::Found => None,
            Self::KubeletUnseen => Some("the kubelet's sockets are not in hangup's network namespace"),
            Self::Unproven => Some(
                "nothing proves which sockets are the kubelet's: hangup needs hostPID and SYS_PTRACE, or a cgroup \
                 v2 group that holds the kubelet and not the runtime",
            ),
            Self::Unmatched => {
                Some("no socket kept pace with the last session's input, as with TLS to the runtime")
            }
        }
    }
}

pub struct Backstop {
    grace: Duration,
    action: Action,
    /// How the latest search ended, for `hangup doctor`.
    latest: Arc<Mutex<Option<Searched>>>,
    looks: Looks,
    prover: Prover,
    watched: HashMap<u64, Watched>,
    left: usize,
    next_poll: Instant,
    settling: bool,
}

/// What happens to a stranded socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Destroy,
    /// The operator wants it counted and no more.
    Observe,
    /// The kernel would refuse.
    Denied,
}

struct Watched {
    watch: Watch,
    kubelet: SocketAddr,
    mailbox: Arc<Mailbox>,
}

impl Backstop {
    /// A socket is stranded once the runtime has taken nothing from it for `grace`.
    pub fn new(grace: Duration, action: Action, latest: Arc<Mutex<Option<Searched>>>) -> Self {
        [&VERDICTS, &WAITING, &SEARCHES].iter().for_each(|metric| metric.register());
        let (looks, prover, watched) = Default::default();
        Self {
            grace,
            action,
            latest,
            looks,
            prover,
            watched,
            left: 0,
            next_poll: Instant::now(),
            settling: false,
        }
    }

    /// Blocks until it has been told to settle and has done so. It needs a thread of its own.
    pub fn run(mut self, errands: &Receiver<Errand>) {
        let mut listed = Instant::now();
        while !self.settling || (self.left > 0 && self.action == Action::Destroy) {
            let poll = (!self.watched.is_empty()).then_some(self.next_poll);
            let due = [self.looks.due(listed), poll].into_iter().flatten().min();
            let wait = due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            if wait.is_zero() {
                errands.try_iter().for_each(|errand| self.take(errand));
                self.list();
                listed = Instant::now();
                continue;
            }
            match errands.recv_timeout(wait) {
                Ok(errand) => self.take(errand),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn take(&mut self, errand: Errand) {
        match errand {
            Errand::Look(look) if self.prover.is_hopeless(Instant::now()) => {
                self.conclude(&look, Searched::Unproven)
            }
            Errand::Look(look) => self.looks.add(look, Instant::now()),
            Errand::Left(left) => self.session_left(&left),
            Errand::Settle => self.settling = true,
        }
    }

    fn session_left(&mut self, &Left { session, sent, left_behind, unguarded }: &Left) {
        self.looks.forget(session);
        match self.watched.get_mut(&session) {
            Some(watched) if self.left < MAX_LEFT => {
                watched.watch.session = Session::Left { sent, left_behind };
                self.left += 1;
                self.next_poll = self.next_poll.min(Instant::now() + POLL.0);
            }
            Some(_) => {
                self.watched.remove(&session);
                settle(session, Verdict::Overflow);
            }
            None if unguarded => settle(session, Verdict::Unseen),
            None => {}
        }
    }

    fn list(&mut self) {
        let watched = self.watched.values().next().map(|watched| watched.kubelet);
        let Some(kubelet) = self.looks.kubelet().or(watched) else { return };
        let table = Table::new(diag::dump().unwrap_or_else(|error| {
            tracing::debug!(%error, "the backstop cannot list sockets");
            Vec::new()
        }));
        let now = Instant::now();
        let candidates = self.prover.candidates(&table, kubelet, now);
        for (look, clue) in self.looks.answer(&table, &candidates, now) {
            self.tell(&look, clue, &table, &candidates, now);
        }
        if now >= self.next_poll {
            self.follow(&table, now);
        }
    }

    fn tell(&mut self, look: &Look, clue: Clue, table: &Table, candidates: &Candidates<'_>, now: Instant) {
        let searched = match (clue, candidates.kubelet) {
            (Clue::NotYet, _) => return look.mailbox.sighted(Sighting::NotYet),
            (Clue::Found(lead), _) => {
                let watch = Watch::new(&candidates.legs[&lead.cookie], lead.head, now);
                self.watched.insert(
                    look.session,
                    Watched { watch, kubelet: look.kubelet, mailbox: look.mailbox.clone() },
                );
                Searched::Found
            }
            (Clue::Never, Kubelet::Unseen) => Searched::KubeletUnseen,
            // A session that the kubelet has ended says nothing about the node.
            (Clue::Never, _)
                if table.get(look.kubelet, look.local).is_none_or(|socket| socket.inode == 0) =>
            {
                return look.mailbox.sighted(Sighting::Never);
            }
            (Clue::Never, Kubelet::Listener) if candidates.legs.is_empty() => Searched::Unproven,
            (Clue::Never, Kubelet::Listener | Kubelet::Process(_)) => Searched::Unmatched,
        };
        self.conclude(look, searched);
    }

    fn conclude(&self, look: &Look, searched: Searched) {
        look.mailbox.sighted(if searched == Searched::Found { Sighting::Found } else { Sighting::Never });
        SEARCHES.counter([searched.label()]).increment(1);
        *lock(&self.latest) = Some(searched);
    }

    fn follow(&mut self, table: &Table, now: Instant) {
        let legs: HashMap<_, _> =
            table.legs().into_iter().map(|leg| (leg.near.handle.cookie(), leg)).collect();
        let mut next_poll = now + (self.grace / 8).clamp(POLL.0, POLL.1);
        self.watched.retain(|session, Watched { watch, mailbox, .. }| {
            let leg = legs.get(&watch.socket.cookie());
            let verdict = match watch.step(leg, self.grace, now) {
                step @ (Step::Wait | Step::RuntimeRead) => {
                    if step == Step::RuntimeRead {
                        mailbox.runtime_read(now);
                    }
                    // A socket that has just gone needs one more list to confirm it.
                    let due = watch.due(self.grace).map(|due| if leg.is_some() { due } else { now + POLL.0 });
                    next_poll = due.filter(|due| *due > now).map_or(next_poll, |due| due.min(next_poll));
                    return true;
                }
                Step::Gone => Verdict::Clear,
                Step::Mistaken => Verdict::Ambiguous,
                Step::Destroy => destroy(&watch.socket, self.action),
            };
            let ended_well = matches!(watch.session, Session::Left { left_behind: LeftBehind::Nothing, .. });
            if !(ended_well && verdict == Verdict::Clear) {
                settle(*session, verdict);
            }
            self.left -= 1;
            false
        });
        self.next_poll = next_poll;
        WAITING.gauge(["watching"]).set(self.left as f64);
    }
}

fn destroy(socket: &diag::Handle, action: Action) -> Verdict {
    match action {
        Action::Observe => Verdict::Observed,
        Action::Denied => Verdict::Denied,
        Action::Destroy => match diag::destroy(socket) {
            Ok(true) => Verdict::Destroyed,
            Ok(false) => Verdict::Clear,
            Err(error) => {
                tracing::warn!(%error, "a stranded socket stays");
                Verdict::Denied
            }
        },
    }
}

fn settle(session: u64, verdict: Verdict) {
    match verdict {
        Verdict::Destroyed => tracing::info!(session, "destroyed the kubelet's stranded socket"),
        Verdict::Observed => tracing::info!(session, "would destroy the kubelet's stranded socket"),
        Verdict::Ambiguous | Verdict::Denied | Verdict::Unseen | Verdict::Overflow => {
            tracing::info!(session, "a socket may be stranded; run `hangup node audit`");
        }
        Verdict::Clear => {}
    }
    VERDICTS.counter([verdict.label()]).increment(1);
}
