//! Tells a client that has gone from one that is only blocked, by reading on.
//!
//! A dead client's close waits behind the megabytes that it had in flight. Reading them into a buffer
//! reveals the close, and costs a live client nothing: its input is delivered later.

use std::time::{Duration, Instant};

use super::budget::{Account, Claim};

/// A dead client behind an apiserver leaves 10 to 12 MB in flight.
pub const ROUND: usize = 32 << 20;
/// A client that filled one round was alive then. If it dies, its close is behind one more.
const ROUNDS: usize = 2;
/// kubectl gives up on a WebSocket that has been blocked for 60 s, so a second round then finds it gone.
const MIN_BETWEEN_ROUNDS: Duration = Duration::from_secs(65);
/// Bytes in flight keep coming. After this long without any, the room goes to another session.
const QUIET: Duration = Duration::from_millis(500);
/// Room for the pings and the close of a client that has nothing more to send.
const SLACK: usize = 64 << 10;
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookahead {
    /// Not needed before this time.
    Off { due: Option<Instant> },
    /// The budget has promised room for `limit` bytes.
    Reading { limit: usize, goal: usize, held: usize, quiet_at: Instant },
    /// The client is alive and has sent all it had. Its close would be seen at once.
    Listening { limit: usize, goal: usize },
    /// The budget has no room.
    Waiting { goal: usize, retry_at: Instant },
    /// The client filled the round, so it was alive.
    Full { goal: usize, next_round: Option<Instant> },
}

/// What the decision depends on.
pub struct Need {
    pub due: Option<Instant>,
    /// The bytes that have been read ahead so far.
    pub held: usize,
    pub claim: Claim,
    pub between_rounds: Duration,
}

impl Lookahead {
    pub fn update(&mut self, need: &Need, account: &mut Account, now: Instant) {
        let held = need.held;
        let mut start = |goal: usize| {
            let further = need.claim == Claim::FirstLook && held > 0;
            let claim = if further { Claim::FurtherLook } else { need.claim };
            match account.reserve(goal.saturating_sub(held), claim) {
                0 if held < goal => Self::Waiting { goal, retry_at: now + RETRY },
                room => Self::Reading { limit: held + room, goal, held, quiet_at: now + QUIET },
            }
        };
        *self = match *self {
            _ if need.due.is_none_or(|due| now < due) => Self::Off { due: need.due },
            Self::Off { .. } => start((held / ROUND + 1).min(ROUNDS) * ROUND),
            Self::Reading { goal, .. } if held >= goal => {
                let wait = need.between_rounds.max(MIN_BETWEEN_ROUNDS);
                let again = need.claim == Claim::FirstLook && goal < ROUNDS * ROUND;
                Self::Full { goal, next_round: again.then(|| now + wait) }
            }
            Self::Reading { limit, goal, .. } | Self::Listening { limit, goal } if held >= limit => {
                start(goal)
            }
            Self::Reading { limit, goal, held: before, .. } if held != before => {
                Self::Reading { limit, goal, held, quiet_at: now + QUIET }
            }
            Self::Reading { limit, goal, quiet_at, .. } if now >= quiet_at => {
                Self::Listening { limit: limit.min(held + SLACK), goal }
            }
            Self::Waiting { goal, retry_at } if now >= retry_at => start(goal),
            Self::Full { goal, next_round: Some(at) } if now >= at => start(goal + ROUND),
            unchanged => unchanged,
        };
    }

    /// How many more bytes may be read ahead, when `held` have been.
    pub fn room(&self, held: usize) -> usize {
        match self {
            Self::Reading { limit, .. } | Self::Listening { limit, .. } => limit.saturating_sub(held),
            Self::Off { .. } | Self::Waiting { .. } | Self::Full { .. } => 0,
        }
    }

    /// Whether it is needed and cannot be had, so that a close would go unseen.
    pub fn is_blind(&self) -> bool {
        matches!(self, Self::Waiting { .. } | Self::Full { .. })
    }

    pub fn deadline(&self) -> Option<Instant> {
        match *self {
            Self::Off { due: at } | Self::Full { next_round: at, .. } => at,
            Self::Reading { quiet_at: at, .. } | Self::Waiting { retry_at: at, .. } => Some(at),
            Self::Listening { .. } => None,
        }
    }
}
