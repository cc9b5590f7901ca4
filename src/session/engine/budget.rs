//! The memory that all sessions of the process share, kernel buffers included.
//!
//! The budget never refuses a session. Each session has an allowance, which is enough to work with small buffers, and
//! the budget decides only who gets more.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// What a session may hold without asking.
pub const ALLOWANCE: usize = 192 << 10;

pub struct Budget {
    limit: usize,
    used: AtomicUsize,
}

/// What memory is wanted for. Each claim leaves some of the budget to those listed after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// Reading ahead where a probe would do too.
    Spare,
    /// Large buffers, and reading ahead for the sake of a healthy session.
    Comfort,
    /// Reading ahead, to find a dead client.
    FirstLook,
    /// Finishing a first look. Without a share for that, sessions could all be stuck half way.
    FurtherLook,
}

/// One session's share, given back when dropped.
pub struct Account {
    budget: Arc<Budget>,
    charged: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    pub fn account(self: &Arc<Self>) -> Account {
        Account { budget: self.clone(), charged: 0 }
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub fn is_tight(&self) -> bool {
        self.used() >= self.ceiling(Claim::Comfort)
    }

    fn ceiling(&self, claim: Claim) -> usize {
        match claim {
            Claim::Spare => self.limit.div_ceil(4),
            Claim::Comfort => self.limit.div_ceil(2),
            Claim::FirstLook => self.limit - self.limit / 8,
            Claim::FurtherLook => self.limit,
        }
    }
}

impl Account {
    pub fn is_tight(&self) -> bool {
        self.budget.is_tight()
    }

    /// Grants as much of `wanted` as there is room for. It stays ours while [`Account::hold`] includes it.
    pub fn reserve(&mut self, wanted: usize, claim: Claim) -> usize {
        let ceiling = self.budget.ceiling(claim);
        let grant = |used: usize| wanted.min(ceiling.saturating_sub(used));
        let before = self.budget.used.update(Ordering::Relaxed, Ordering::Relaxed, |used| used + grant(used));
        self.charged += grant(before);
        grant(before)
    }

    /// States all that the session holds or has been promised.
    pub fn hold(&mut self, bytes: usize) {
        let charge = bytes.saturating_sub(ALLOWANCE);
        let before = std::mem::replace(&mut self.charged, charge);
        if charge != before {
            self.budget.used.fetch_add(charge.wrapping_sub(before), Ordering::Relaxed);
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.hold(0);
    }
}
