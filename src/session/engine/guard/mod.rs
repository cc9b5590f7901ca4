//! Sees to it that the kubelet can be freed when a session ends.
//!
//! A kubelet that is blocked writing stdin sees neither our FIN nor our RST, and keeps two fds for as
//! long as the process lives. There are two ways out:
//!
//! - [`search`]: learn which socket it is blocked on, so that the backstop can destroy it afterwards.
//!   A live session notices nothing.
//! - [`pacer`]: never let it block. That needs no privilege, but it holds input back and adds pings.

pub mod pacer;
pub mod search;

use std::time::Instant;

use super::policy::Pacing;
use crate::model::{Guarded, Sighting};
use pacer::Pacer;
use search::{Search, Write};

/// What the process can do about a session's own socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// No backstop runs.
    None,
    /// The backstop can find the socket, but only to report it.
    Sees,
    Frees,
}

pub struct Guard {
    pub pacer: Pacer,
    search: Search,
    pacing: Pacing,
    reach: Reach,
}

impl Guard {
    pub fn new(pacing: Pacing, reach: Reach) -> Self {
        let search = if reach == Reach::None { Search::Failed } else { Search::Ready };
        let mut guard = Self { pacer: Pacer::new(), search, pacing, reach };
        guard.choose();
        guard
    }

    pub fn is_searching(&self) -> bool {
        !self.search.is_over()
    }

    /// Whether the pacer starts if the search fails. Its first marker must then not lie far into the input.
    pub fn is_undecided(&self) -> bool {
        self.is_searching() && (self.pacing, self.reach) == (Pacing::AsFallback, Reach::Frees)
    }

    /// What the search wants released of the `waiting` bytes.
    pub fn next_write(&mut self, waiting: usize, random: impl Fn() -> u32, now: Instant) -> Option<Write> {
        let write = self.search.next(waiting, random, now);
        self.choose();
        write
    }

    pub fn hear(&mut self, sighting: Sighting) {
        self.search.hear(sighting);
        self.choose();
    }

    pub fn in_use(&self) -> Guarded {
        match (self.search, self.reach) {
            (Search::Found, Reach::Frees) => Guarded::Socket,
            _ if self.pacer.is_started() => Guarded::Pacer,
            (Search::Ready | Search::Asked { .. }, Reach::Frees) => Guarded::Pending,
            _ => Guarded::Not,
        }
    }

    /// Changes when the guard needs another turn.
    pub fn fingerprint(&self) -> (Search, bool) {
        (self.search, self.pacer.guarding())
    }

    pub fn deadline(&self, input_held: bool, now: Instant) -> Option<Instant> {
        [self.search.deadline(), self.pacer.deadline(input_held, now)].into_iter().flatten().min()
    }

    fn choose(&mut self) {
        let socket_will_do = self.reach == Reach::Frees && self.search != Search::Failed;
        match self.pacing {
            Pacing::AsFallback if socket_will_do => {}
            Pacing::Always | Pacing::AsFallback => self.pacer.start(),
            Pacing::Never => {}
        }
    }
}
