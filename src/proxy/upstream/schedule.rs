//! When to question the kubelet.
//!
//! An accepted stand-in costs the apiserver an access review, and a refused one or a refused suite costs a
//! line in the kubelet's log. So we ask when something has changed, and otherwise seldom.

use std::time::{Duration, Instant};

/// How often to ask with no cause, in order to find a change that nothing announced.
const ROUTINE: Duration = Duration::from_secs(15 * 60);
/// The kubelet reads a changed file by itself, and perhaps after we have.
const CONFIRMATION: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// Some certificates get a 401 on any node, and their holders must not make us ask more often than this.
const DOUBT_SPACING: Duration = Duration::from_secs(1);

/// What has been learned since the kubelet started or a certificate file changed.
#[derive(Default)]
pub struct Schedule {
    surveyed: Option<Instant>,
    last: Option<Asked>,
}

struct Asked {
    at: Instant,
    trusted: bool,
    /// How many times in a row before this the answer was the same.
    repeats: u32,
}

impl Schedule {
    pub fn survey_is_due(&self, now: Instant) -> bool {
        self.surveyed.is_none_or(|at| now >= at + ROUTINE)
    }

    pub fn surveyed(&mut self, now: Instant) {
        self.surveyed = Some(now);
    }

    pub fn request_is_due(&self, doubted: bool, now: Instant) -> bool {
        self.last.as_ref().is_none_or(|last| {
            let wait = match (last.trusted, last.repeats) {
                (false, repeats) => LAST_RETRY.min(FIRST_RETRY * 2_u32.saturating_pow(repeats)),
                (true, _) if doubted => DOUBT_SPACING,
                (true, 0) => CONFIRMATION,
                (true, _) => ROUTINE,
            };
            now >= last.at + wait
        })
    }

    pub fn requested(&mut self, trusted: bool, now: Instant) {
        let same = self.last.take().filter(|last| last.trusted == trusted);
        self.last =
            Some(Asked { at: now, trusted, repeats: same.map_or(0, |last| last.repeats.saturating_add(1)) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which requests are made, when readiness is checked four times a second.
    fn requests(seconds: u64, trusted: bool, doubted: bool) -> Vec<u64> {
        let (start, mut schedule) = (Instant::now(), Schedule::default());
        let asks = |millisecond: &u64| {
            let now = start + Duration::from_millis(*millisecond);
            schedule.request_is_due(doubted, now).then(|| schedule.requested(trusted, now)).is_some()
        };
        (0..seconds * 1000).step_by(250).filter(asks).collect()
    }

    #[test]
    fn a_trusting_kubelet_is_asked_twice_and_then_four_times_an_hour() {
        assert_eq!(requests(3600, true, false), [0, 2000, 902_000, 1_802_000, 2_702_000]);
    }

    #[test]
    fn a_refusing_kubelet_is_asked_ever_less_often_whatever_callers_get() {
        let times = requests(3600, false, true);
        assert_eq!(times[..9], [0, 250, 750, 1750, 3750, 7750, 15_750, 31_750, 61_750]);
        assert_eq!(times.len(), 126);
    }

    #[test]
    fn doubts_are_followed_up_once_a_second() {
        assert_eq!(requests(4, true, true), [0, 1000, 2000, 3000]);
    }
}
