//! Judges from the latest sessions whether the takeover works on this node.

use std::time::{Duration, Instant};

use crate::model::TakeoverOutcome;

/// How long a runtime keeps a token that nobody has spent. With 1,000 of those it refuses every session.
pub const TOKEN_LIFE: Duration = Duration::from_secs(60);
/// After this many sessions in a row, the cause is the node and not a passing lapse.
const MISSES_TO_FAIL: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TakeoverHealth {
    /// The start-up proof says nothing of the kubelet and the runtime, and no session has.
    Unproven,
    Working,
    /// A token went unspent, so no request is marked until it has expired.
    Paused,
    Failing,
}

pub struct Health {
    proven: bool,
    /// Misses since the last success, while the table is known to have been in place.
    misses: u32,
    /// Misses that a flushed table may yet explain.
    suspected: u32,
    table_since: Instant,
    paused_until: Instant,
}

impl Health {
    pub fn new(now: Instant) -> Self {
        Self { proven: false, misses: 0, suspected: 0, table_since: now, paused_until: now }
    }

    pub fn standing(&self, now: Instant) -> TakeoverHealth {
        match self.proven {
            _ if self.misses >= MISSES_TO_FAIL => TakeoverHealth::Failing,
            _ if !self.may_mark(now) => TakeoverHealth::Paused,
            true => TakeoverHealth::Working,
            false => TakeoverHealth::Unproven,
        }
    }

    /// A failing takeover is still tried, so that one success ends the failure.
    pub fn may_mark(&self, now: Instant) -> bool {
        now >= self.paused_until
    }

    /// Notes the outcome of a request that was marked at `marked`.
    pub fn record(&mut self, outcome: TakeoverOutcome, marked: Instant, now: Instant) {
        match outcome {
            TakeoverOutcome::TakenOver => (self.proven, self.misses, self.suspected) = (true, 0, 0),
            TakeoverOutcome::Missed => {
                self.suspected = self.suspected.saturating_add((marked >= self.table_since).into());
            }
            TakeoverOutcome::CopyLost | TakeoverOutcome::RuntimeFailed => {
                // Requests that were under way together count as one miss.
                self.misses = self.misses.saturating_add(self.may_mark(now).into());
                self.paused_until = now + TOKEN_LIFE;
            }
            TakeoverOutcome::Unmarked => {}
        }
    }

    /// The table has been looked at, and written again if `mended`.
    pub fn table_checked(&mut self, mended: bool, now: Instant) {
        let suspected = std::mem::take(&mut self.suspected);
        match mended {
            true => self.table_since = now,
            false => self.misses = self.misses.saturating_add(suspected),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::TakeoverOutcome::{CopyLost, Missed, TakenOver};
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn fails_after_misses_in_a_row_and_recovers_with_one_success() {
        let now = Instant::now();
        let mut health = Health::new(now);
        for misses in 1..=MISSES_TO_FAIL {
            assert_eq!(health.standing(now), TakeoverHealth::Unproven, "{misses}");
            health.record(Missed, now, now);
            health.table_checked(false, now);
        }
        assert_eq!((health.standing(now), health.may_mark(now)), (TakeoverHealth::Failing, true));
        health.record(TakenOver, now, now);
        assert_eq!(health.standing(now), TakeoverHealth::Working);
    }

    #[test]
    fn misses_that_a_flushed_table_explains_do_not_count_however_late_they_are_reported() {
        let start = Instant::now();
        let mut health = Health::new(start);
        for mended in [true, false] {
            (0..100).for_each(|_| health.record(Missed, start, start + SECOND));
            health.table_checked(mended, start + SECOND);
        }
        assert_eq!(health.standing(start + SECOND), TakeoverHealth::Unproven);
    }

    #[test]
    fn a_lost_copy_pauses_marking_until_its_token_has_expired() {
        let mut now = Instant::now();
        let mut health = Health::new(now);
        for _ in 1..MISSES_TO_FAIL {
            (0..100).for_each(|_| health.record(CopyLost, now, now));
            assert_eq!(health.standing(now + TOKEN_LIFE - SECOND), TakeoverHealth::Paused);
            now += TOKEN_LIFE;
            assert!(health.may_mark(now));
        }
        health.record(CopyLost, now, now);
        assert_eq!((health.standing(now), health.may_mark(now)), (TakeoverHealth::Failing, false));
    }
}
