//! Answers sessions' looks, many from one list of sockets.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::proof::Candidates;
use super::search::{Clue, Search, Written};
use crate::node::sockets::table::Table;
use crate::session::Look;

/// A look waits this long for a busy kubelet to read the write that it is about,
const FOR_THE_READ: Duration = Duration::from_secs(10);
/// and then this many more lists for the kubelet to pass it on.
const FOR_THE_WRITE: u32 = 4;
const PAUSES: (Duration, Duration) = (Duration::from_micros(300), Duration::from_millis(100));
/// A search whose last list is older than this many loses one look.
const KEPT_LISTS: usize = 64;

#[derive(Default)]
pub struct Looks {
    waiting: Vec<Waiting>,
    searches: HashMap<u64, Search>,
    lists: VecDeque<Rc<Written>>,
}

struct Waiting {
    look: Look,
    since: Instant,
    misses: u32,
}

impl Looks {
    pub fn add(&mut self, look: Look, now: Instant) {
        self.waiting.push(Waiting { look, since: now, misses: 0 });
    }

    pub fn forget(&mut self, session: u64) {
        self.waiting.retain(|waiting| waiting.look.session != session);
        self.searches.remove(&session);
        self.tidy();
    }

    /// The kubelet's address, if any look waits.
    pub fn kubelet(&self) -> Option<SocketAddr> {
        self.waiting.first().map(|waiting| waiting.look.kubelet)
    }

    /// When to list the sockets, if that was last done at `last`. The pauses grow while a look waits.
    pub fn due(&self, last: Instant) -> Option<Instant> {
        let due = |waiting: &Waiting| {
            last.max(waiting.since) + last.saturating_duration_since(waiting.since).clamp(PAUSES.0, PAUSES.1)
        };
        self.waiting.iter().map(due).min()
    }

    /// The looks that this list answers.
    pub fn answer(&mut self, table: &Table, candidates: &Candidates<'_>, now: Instant) -> Vec<(Look, Clue)> {
        let written = Rc::new(
            candidates.legs.iter().map(|(cookie, leg)| (*cookie, leg.near.written)).collect::<Written>(),
        );
        let mut answers = Vec::new();
        for mut waiting in std::mem::take(&mut self.waiting) {
            let Look { session, sent, bits, .. } = waiting.look;
            let search = self.searches.entry(session).or_default();
            let clue = match kubelet_has_read(table, &waiting.look) {
                _ if written.is_empty() => Clue::Never,
                false if now >= waiting.since + FOR_THE_READ => Clue::Never,
                true if waiting.misses == FOR_THE_WRITE || !search.would_miss(&written, sent) => {
                    search.look(&written, sent, bits, |cookie| candidates.is_kubelets(cookie))
                }
                has_read => {
                    waiting.misses += u32::from(has_read);
                    self.waiting.push(waiting);
                    continue;
                }
            };
            if clue != Clue::NotYet {
                self.searches.remove(&session);
            }
            answers.push((waiting.look, clue));
        }
        if Rc::weak_count(&written) > 0 {
            self.lists.push_front(written);
        }
        self.tidy();
        answers
    }

    fn tidy(&mut self) {
        self.lists.retain(|list| Rc::weak_count(list) > 0);
        self.lists.truncate(KEPT_LISTS);
    }
}

fn kubelet_has_read(table: &Table, look: &Look) -> bool {
    let ends = table.get(look.local, look.kubelet).zip(table.get(look.kubelet, look.local));
    // The side that dialled counts its SYN as a byte.
    ends.is_some_and(|(ours, theirs)| theirs.consumed() + 1 >= ours.written)
}
