//! Follows ended sessions from one socket table to the next, and says which sockets to destroy.
//!
//! A socket is destroyed only when all of this holds:
//!
//! 1. It is provably the kubelet's, and leads to a loopback listener that is not ours.
//! 2. Its counters and times fit a session that has ended.
//! 3. The runtime has neither read from it nor written to it for the whole grace period.
//! 4. No connected client can own it, in two tables running. One table can miss a socket.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::Verdict;
use crate::model::Unguarded;
use crate::node::sockets::diag::{Handle, Socket};
use crate::node::sockets::table::{Leg, Table, accepts};

pub const MAX_SESSIONS: usize = 4096;
/// How long we wait for the live sessions that make a socket ambiguous to end.
const PATIENCE: Duration = Duration::from_secs(3600);
/// The kubelet may still be working through the input of a session that has just ended.
const QUIET: Duration = Duration::from_secs(5);
/// The kubelet relays all that the runtime sends: the head of its 101, and then the stream.
const RESPONSE_HEAD: RangeInclusive<u64> = 96..=256;
const REQUEST_HEAD: u64 = 64 << 10;
/// The kernel keeps these times in ticks, and we read them a moment late.
const CLOCK_SLACK: Duration = Duration::from_millis(100);

pub struct Watch {
    grace: Duration,
    sessions: Vec<Ended>,
    /// The stuck sockets of the last table, by cookie.
    sockets: HashMap<u64, Stuck>,
}

/// What `/proc` tells about who holds which socket, by inode.
#[derive(Default)]
pub struct Holders {
    /// `None` when the kubelet's process is not in view.
    pub kubelet: Option<HashSet<u32>>,
    pub ours: HashSet<u32>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Destroy { session: u64, socket: Handle },
    Settle { session: u64, verdict: Verdict },
}

struct Ended {
    session: Unguarded,
    at: Instant,
    last_suspect: Instant,
    ambiguous_since: Option<Instant>,
    /// It has been counted. It stays while a socket fits it, which may be a twin's.
    settled: bool,
}

#[derive(Clone, Copy)]
struct Stuck {
    progress: u64,
    since: Instant,
    was_certain: bool,
    handled: bool,
}

impl Watch {
    pub fn new(grace: Duration) -> Self {
        Self { grace, sessions: Vec::new(), sockets: HashMap::new() }
    }

    /// False when too many sessions are watched already.
    pub fn add(&mut self, session: Unguarded, now: Instant) -> bool {
        let room = self.sessions.len() < MAX_SESSIONS;
        if room {
            self.sessions.push(Ended {
                session,
                at: now,
                last_suspect: now,
                ambiguous_since: None,
                settled: false,
            });
        }
        room
    }

    /// The address of the kubelet, while there is anything to watch.
    pub fn kubelet(&self) -> Option<SocketAddr> {
        self.sessions.first().map(|ended| ended.session.kubelet)
    }

    /// The sessions that wait for their grace period, and those that are past it but ambiguous.
    pub fn counts(&self) -> (usize, usize) {
        let open = || self.sessions.iter().filter(|ended| !ended.settled);
        let ambiguous = open().filter(|ended| ended.ambiguous_since.is_some()).count();
        (open().count() - ambiguous, ambiguous)
    }

    pub fn step(&mut self, table: &Table, holders: &Holders, now: Instant) -> Vec<Step> {
        let Some(kubelet) = self.kubelet() else { return Vec::new() };
        let Some(listener) = table.listeners(kubelet.port()).find(|listener| accepts(listener, kubelet))
        else {
            let open = self.sessions.drain(..).filter(|ended| !ended.settled);
            return open
                .map(|ended| Step::Settle { session: ended.session.session, verdict: Verdict::Unseen })
                .collect();
        };
        let mut legs = table.legs();
        legs.retain(|leg| may_be_kubelets(leg, listener, holders));
        let clients = table.clients(kubelet.port(), &legs, |inode| holders.kubelet_may_hold(inode));
        legs.retain(Leg::is_stuck);
        legs.sort_by_key(|leg| leg.near.last_received);

        let mut steps = Vec::new();
        let earlier = std::mem::take(&mut self.sockets);
        let mut due = Vec::new();
        for leg in &legs {
            let cookie = leg.near.handle.cookie();
            let fresh = Stuck { progress: leg.progress(), since: now, was_certain: false, handled: false };
            let mut stuck =
                earlier.get(&cookie).copied().filter(|seen| seen.progress == fresh.progress).unwrap_or(fresh);
            let ownerless = clients.possible_owners(leg).next().is_none();
            let is_due = now >= stuck.since + self.grace;
            // The latest start is the tightest fit, and leaves the earlier sessions for other sockets.
            let fitting = self.sessions.iter_mut().filter(|ended| ended.fits_exactly(leg.near));
            let owner = fitting.max_by_key(|ended| (!ended.settled, ended.session.requested_at));
            let owner = owner.filter(|_| ownerless && is_kubelets(leg, holders));
            let was_certain = std::mem::replace(&mut stuck.was_certain, owner.is_some());
            match owner {
                _ if stuck.handled => {}
                Some(ended) if is_due && was_certain => {
                    (ended.settled, stuck.handled) = (true, true);
                    steps.push(Step::Destroy {
                        session: ended.session.session,
                        socket: leg.near.handle.clone(),
                    });
                }
                _ => due.push((leg.near, ownerless, is_due && !stuck.was_certain)),
            }
            self.sockets.insert(cookie, stuck);
        }

        self.sessions.retain_mut(|ended| {
            let suspects = due
                .iter()
                .filter(|(leg, ownerless, _)| ended.fits_exactly(leg) || *ownerless && ended.fits(leg));
            let ambiguous = suspects.map(|(_, _, ambiguous)| *ambiguous).reduce(|a, b| a && b);
            let held = table.get(kubelet, ended.session.local).is_some_and(|socket| socket.inode != 0);
            let verdict = ended.advance(ambiguous, held, now);
            steps.extend(
                verdict
                    .filter(|_| !ended.settled)
                    .map(|verdict| Step::Settle { session: ended.session.session, verdict }),
            );
            verdict.is_none()
        });
        steps
    }
}

impl Holders {
    fn kubelet_may_hold(&self, inode: u32) -> bool {
        self.kubelet.as_ref().map_or(!self.ours.contains(&inode), |inodes| inodes.contains(&inode))
    }
}

impl Ended {
    /// `ambiguous` is `None` when no stuck socket could be this session's. `held` says that the
    /// kubelet still has its end of our connection.
    fn advance(&mut self, ambiguous: Option<bool>, held: bool, now: Instant) -> Option<Verdict> {
        if ambiguous.is_some() {
            self.last_suspect = now;
        }
        self.ambiguous_since = (ambiguous == Some(true)).then(|| self.ambiguous_since.unwrap_or(now));
        if self.ambiguous_since.is_some_and(|since| now >= since + PATIENCE) {
            return Some(Verdict::Ambiguous);
        }
        match (held && !self.settled, now - self.last_suspect) {
            (false, quiet) if ambiguous.is_none() && quiet >= QUIET => Some(Verdict::Clear),
            (true, quiet) if quiet >= PATIENCE => Some(Verdict::Ambiguous),
            _ => None,
        }
    }

    /// All that holds where the kubelet translates WebSocket, and so counts other bytes than we do.
    fn fits(&self, leg: &Socket) -> bool {
        leg.last_received + CLOCK_SLACK >= self.session.requested_at
            && leg.last_received <= self.at + CLOCK_SLACK
            && leg.written <= self.session.sent + REQUEST_HEAD
    }

    fn fits_exactly(&self, leg: &Socket) -> bool {
        self.fits(leg)
            && leg
                .received
                .checked_sub(self.session.received)
                .is_some_and(|head| RESPONSE_HEAD.contains(&head))
    }
}

fn may_be_kubelets(leg: &Leg<'_>, listener: &Socket, holders: &Holders) -> bool {
    let held = match &holders.kubelet {
        Some(inodes) => inodes.contains(&leg.near.inode),
        None => (leg.near.uid, leg.near.cgroup) == (listener.uid, listener.cgroup),
    };
    held && leg.listener.local.port() != listener.local.port() && !holders.ours.contains(&leg.listener.inode)
}

/// Without `/proc`, a cgroup is proof only if it sets the kubelet apart from the runtime.
fn is_kubelets(leg: &Leg<'_>, holders: &Holders) -> bool {
    const ROOT: u64 = 1;
    let apart = leg.near.cgroup.is_some_and(|id| id > ROOT) && leg.near.cgroup != leg.listener.cgroup;
    leg.listener.local.ip().is_loopback() && (holders.kubelet.is_some() || apart)
}

#[cfg(test)]
mod tests;
