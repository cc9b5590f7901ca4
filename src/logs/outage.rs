//! When to ask a kubelet again for a log that broke, and when to give up.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::model::ResumeOutcome;

const LONGEST_OUTAGE: Duration = Duration::from_secs(300);
/// A kubelet that has just started knows no pods, and may not trust the node CA yet.
const START_UP: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Why one attempt to resume failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setback {
    Unreachable,
    /// The kubelet's answer, which was not 200.
    Status(u16),
    NoOverlap,
}

pub async fn until_resumed<T, F: Future<Output = Result<T, Setback>>>(
    mut attempt: impl FnMut() -> F,
) -> Result<T, ResumeOutcome> {
    let attempts = async {
        let (mut pause, mut declined_since) = (FIRST_PAUSE, None);
        loop {
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
            let declined = match attempt().await {
                Ok(resumed) => return Ok(resumed),
                Err(Setback::NoOverlap) => return Err(ResumeOutcome::NoOverlap),
                Err(Setback::Status(403)) => return Err(ResumeOutcome::Refused),
                Err(Setback::Unreachable | Setback::Status(429 | 500..)) => {
                    declined_since = None;
                    continue;
                }
                Err(Setback::Status(401)) => ResumeOutcome::Refused,
                Err(Setback::Status(_)) => ResumeOutcome::Gone,
            };
            if declined_since.get_or_insert_with(Instant::now).elapsed() >= START_UP {
                return Err(declined);
            }
        }
    };
    timeout(LONGEST_OUTAGE, attempts).await.unwrap_or(Err(ResumeOutcome::TimedOut))
}
