//! Tells which of the kubelet's sockets to the runtime has kept pace with a session's input.
//!
//! The kubelet writes a request head and then the session's bytes, unchanged. So on the right socket the
//! bytes written, less those that the session has sent, come to the same number at every look. Each look
//! follows a write of random size, which another socket matches only by chance.

use std::collections::HashMap;
use std::rc::{Rc, Weak};

/// The odds against a wrong match are at least 2 to this power.
const BITS: u32 = 24;
/// The kubelet's request to the runtime is a few hundred bytes, and the caller's headers.
const MAX_HEAD: u64 = 64 << 10;
/// A look can miss when it falls between the kubelet's read and its write.
const MAX_MISSES: u32 = 6;
/// Keystrokes carry 3 bits each.
const MAX_LOOKS: u32 = 64;

/// The bytes written to each socket that may be the kubelet's, by cookie. Searches share it.
pub type Written = HashMap<u64, u64>;

#[derive(Default)]
pub struct Search {
    /// The sockets at the last look, unless that has been forgotten, and what the session had sent by then.
    before: (Weak<Written>, u64),
    leads: Vec<Lead>,
    looks: u32,
    misses: u32,
}

/// A socket that has kept pace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lead {
    pub cookie: u64,
    /// What was written to it ahead of the session's bytes.
    pub head: u64,
    bits: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clue {
    NotYet,
    Found(Lead),
    Never,
}

impl Search {
    /// Whether a look now would be a miss, which a moment later it may not be.
    pub fn would_miss(&self, written: &Written, sent: u64) -> bool {
        self.looks > 0 && self.follow(written, sent, 0).is_empty()
    }

    /// `is_kubelets` is the proof that a socket is held by the kubelet.
    pub fn look(
        &mut self,
        written: &Rc<Written>,
        sent: u64,
        bits: u32,
        is_kubelets: impl Fn(u64) -> bool,
    ) -> Clue {
        self.leads = self.follow(written, sent, bits);
        self.leads.retain(|lead| lead.bits < BITS || is_kubelets(lead.cookie));
        self.before = (Rc::downgrade(written), sent);
        self.looks += 1;
        self.misses = if self.leads.is_empty() { self.misses + 1 } else { 0 };
        match self.leads[..] {
            [only] if only.bits >= BITS => Clue::Found(only),
            _ if written.is_empty() || self.misses >= MAX_MISSES || self.looks >= MAX_LOOKS => Clue::Never,
            _ => Clue::NotYet,
        }
    }

    fn follow(&self, written: &Written, sent: u64, bits: u32) -> Vec<Lead> {
        let (before, sent_before) = (self.before.0.upgrade(), self.before.1);
        let lead = |(&cookie, now): (&u64, &u64)| {
            let head = now.checked_sub(sent).filter(|head| (1..=MAX_HEAD).contains(head))?;
            let known = self.leads.iter().find(|lead| (lead.cookie, lead.head) == (cookie, head));
            let kept_pace =
                before.as_ref().and_then(|before| before.get(&cookie)) == Some(&(head + sent_before));
            let earlier = known.map(|lead| lead.bits).or(kept_pace.then_some(0))?;
            Some(Lead { cookie, head, bits: earlier + bits })
        };
        written.iter().filter_map(lead).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: u64 = 700;

    /// Looks once for each row: what the session has sent, and what has been written to sockets 1, 2 and so on.
    fn search(bits: u32, rows: &[(u64, &[u64])], is_kubelets: impl Fn(u64) -> bool) -> Vec<Option<u64>> {
        let (mut search, mut kept) = (Search::default(), Vec::new());
        let look = |(sent, sockets): &(u64, &[u64])| {
            let written = Rc::new((1..).zip(sockets.iter().map(|bytes| bytes + HEAD)).collect());
            kept.push(Rc::clone(&written));
            match search.look(&written, *sent, bits, &is_kubelets) {
                Clue::NotYet => None,
                Clue::Found(lead) => Some(lead.cookie),
                Clue::Never => Some(0),
            }
        };
        rows.iter().map(look).collect()
    }

    #[test]
    fn finds_the_one_socket_that_grows_by_each_write() {
        // Beside it an idle twin, and one that matches the first write by chance.
        let rows: [(u64, &[u64]); 3] =
            [(100, &[100, 100, 100]), (350, &[100, 350, 350]), (900, &[100, 900, 901])];
        assert_eq!(search(12, &rows, |_| true), [None, None, Some(2)]);
    }

    #[test]
    fn wants_24_bits_one_candidate_and_proof() {
        let alone: [(u64, &[u64]); 4] = [(1, &[1]), (5, &[5]), (9, &[9]), (20, &[20])];
        assert_eq!(search(11, &alone, |_| true), [None, None, None, Some(1)]);
        assert_eq!(search(12, &alone, |_| false), [None; 4]);
        let twins: [(u64, &[u64]); 4] = [(1, &[1, 1]), (5, &[5, 5]), (9, &[9, 9]), (20, &[19, 20])];
        assert_eq!(search(12, &twins, |_| true), [None, None, None, Some(2)]);
    }

    #[test]
    fn a_miss_costs_the_evidence_so_far() {
        let rows: [(u64, &[u64]); 6] =
            [(1, &[1]), (5, &[5]), (9, &[5]), (20, &[20]), (30, &[30]), (45, &[45])];
        assert_eq!(search(12, &rows, |_| true), [None, None, None, None, None, Some(1)]);
    }

    #[test]
    fn gives_up_where_the_kubelet_writes_other_bytes_than_it_reads() {
        let sockets: Vec<[u64; 1]> = (1..=6).map(|records| [records * (100 + 22)]).collect();
        let rows: Vec<(u64, &[u64])> =
            (1..).zip(&sockets).map(|(n, socket)| (n * 100, &socket[..])).collect();
        assert_eq!(search(12, &rows, |_| true), [None, None, None, None, None, Some(0)]);
        assert_eq!(search(12, &[(1, &[])], |_| true), [Some(0)]);
    }
}
