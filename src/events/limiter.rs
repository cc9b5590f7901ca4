//! Decides which abnormal ends become Events, so that one noisy pod or namespace silences no other.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;

/// How many Events may come at once, and the time in which one more is earned.
type EventRate = (u32, Duration);

const FOR_POD_AND_CAUSE: EventRate = (5, Duration::from_secs(60));
const FOR_NAMESPACE: EventRate = (25, Duration::from_secs(10));
const FOR_NODE: EventRate = (100, Duration::from_secs(1));
const MAX_KEYS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub struct EventLimiter {
    /// For each key, when it will have its whole burst again.
    rested: LruCache<String, Instant>,
}

impl Default for EventLimiter {
    fn default() -> Self {
        Self { rested: LruCache::sparse(MAX_KEYS) }
    }
}

impl EventLimiter {
    /// An end that one limit refuses takes nothing from the others.
    pub fn admit(&mut self, namespace: &str, pod: &str, cause: &str, now: Instant) -> bool {
        let limits = [
            (format!("{namespace}/{pod}/{cause}"), FOR_POD_AND_CAUSE),
            (format!("{namespace}/"), FOR_NAMESPACE),
            (String::new(), FOR_NODE),
        ];
        let charged = limits.map(|(key, (burst, interval))| {
            let rested = self.rested.get(&key).map_or(now, |rested| now.max(*rested)) + interval;
            (key, rested, rested <= now + interval * burst)
        });
        let admitted = charged.iter().all(|(.., fits)| *fits);
        for (key, rested, _) in charged.into_iter().filter(|_| admitted) {
            self.rested.put(key, rested);
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_holds_and_spares_the_neighbours() {
        let (mut limiter, start) = (EventLimiter::default(), Instant::now());
        let mut admitted = |seconds, name: fn(u32) -> (String, String)| {
            let now = start + Duration::from_secs(seconds);
            (0..5000)
                .map(name)
                .filter(|(namespace, pod)| limiter.admit(namespace, pod, "killed", now))
                .count()
        };
        let noisy = |_| ("dev".into(), "noisy".into());
        assert_eq!(admitted(0, noisy), 5);
        assert_eq!(admitted(0, |index| ("dev".into(), index.to_string())), 20);
        assert_eq!(admitted(0, |index| (index.to_string(), "web".into())), 75);
        assert_eq!(admitted(59, noisy), 0);
        assert_eq!(admitted(60, noisy), 1);
    }
}
