//! The memory that all sessions of the process share, kernel buffers included.
//!
//! The budget never refuses a session. Each session has an allowance, which is enough to work with small buffers, and
//! the budget decides only who gets more.
//!
//! One half stands in for the buffers that a stock node would give each session. The other is for reading on beyond
//! that. A few blocked uploads can fill the second half, and must not slow anybody else when they do.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What a session may hold without asking.
pub const ALLOWANCE: usize = 192 << 10;
/// So much of what a session reads ahead counts as its buffers, while there is room for it there.
const AHEAD_AS_BUFFERS: usize = 8 << 20;

pub struct Budget {
    half: usize,
    buffers: AtomicUsize,
    beyond: AtomicUsize,
}

/// Why a session reads ahead. Each claim leaves some of the second half to those listed after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// Reading ahead where a probe would do too.
    Spare,
    /// Reading ahead for the sake of a healthy session.
    Comfort,
    /// Reading ahead, to find a dead client.
    FirstLook,
    /// Finishing a first look. Without a share for that, sessions could all be stuck half way.
    FurtherLook,
}

/// One session's share, given back when dropped.
pub struct Account {
    budget: Arc<Budget>,
    /// What it has been charged in each half.
    buffers: usize,
    beyond: usize,
    ahead_as_buffers: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { half: limit.div_ceil(2), buffers: AtomicUsize::new(0), beyond: AtomicUsize::new(0) })
    }

    pub fn account(self: &Arc<Self>) -> Account {
        Account { budget: self.clone(), buffers: 0, beyond: 0, ahead_as_buffers: 0 }
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn used(&self) -> usize {
        self.buffers.load(Relaxed) + self.beyond.load(Relaxed)
    }

    pub fn is_tight(&self) -> bool {
        self.buffers.load(Relaxed) >= self.half
    }

    fn ceiling(&self, claim: Claim) -> usize {
        let share = match claim {
            Claim::Spare => self.half.div_ceil(4),
            Claim::Comfort => self.half.div_ceil(2),
            Claim::FirstLook => self.half - self.half / 8,
            Claim::FurtherLook => self.half,
        };
        // Buffers are charged after they have grown, so they can exceed their half.
        share.saturating_sub(self.buffers.load(Relaxed).saturating_sub(self.half))
    }
}

impl Account {
    pub fn is_tight(&self) -> bool {
        self.budget.is_tight()
    }

    /// Grants as much of `wanted` as there is room to read ahead. It stays ours while [`Account::hold`] includes it.
    pub fn reserve(&mut self, wanted: usize, claim: Claim) -> usize {
        let budget = &self.budget;
        // Reading ahead stops short of making memory tight.
        let ceiling = budget.half - budget.half.div_ceil(4);
        let first = take(&budget.buffers, wanted.min(AHEAD_AS_BUFFERS - self.ahead_as_buffers), ceiling);
        // A client needs this much to write what it could on a stock node, so it is never spare.
        let claim = if wanted <= AHEAD_AS_BUFFERS { claim.max(Claim::Comfort) } else { claim };
        let rest = take(&budget.beyond, wanted - first, budget.ceiling(claim));
        self.ahead_as_buffers += first;
        self.buffers += first;
        self.beyond += rest;
        first + rest
    }

    /// States all that the session holds or has been promised, and how much of that is for reading `ahead`.
    pub fn hold(&mut self, bytes: usize, ahead: usize) {
        self.ahead_as_buffers = self.ahead_as_buffers.min(ahead);
        let charge = bytes.saturating_sub(ALLOWANCE);
        let beyond = charge.min(ahead - self.ahead_as_buffers);
        recharge(&self.budget.buffers, &mut self.buffers, charge - beyond);
        recharge(&self.budget.beyond, &mut self.beyond, beyond);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.hold(0, 0);
    }
}

/// Adds as much of `wanted` as fits under the ceiling, and returns that amount.
fn take(used: &AtomicUsize, wanted: usize, ceiling: usize) -> usize {
    let grant = |used: usize| wanted.min(ceiling.saturating_sub(used));
    grant(used.update(Relaxed, Relaxed, |used| used + grant(used)))
}

fn recharge(used: &AtomicUsize, charged: &mut usize, charge: usize) {
    let before = std::mem::replace(charged, charge);
    if charge != before {
        used.fetch_add(charge.wrapping_sub(before), Relaxed);
    }
}
