//! Reads on behind blocked input, into a buffer whose content is delivered later.
//!
//! A dead client's close waits behind the megabytes that it had in flight, and so does a live one's ping.
//! Reading on reveals both. It also stands in for the kubelet's socket buffers, which a session that is taken
//! over does not have.

use std::time::{Duration, Instant};

use super::budget::{Account, Claim};
use super::room::READ_SIZE;

/// A dead client behind an apiserver leaves 10 to 12 MB in flight.
pub const ROUND: usize = 32 << 20;
/// A client that filled one round was alive then. If it dies, its close is behind one more.
pub const ROUNDS: usize = 2;
/// More than the kubelet's send buffer, so that a client can write as much unread input as on a stock node.
pub const CUSHION: usize = 8 << 20;
/// kubectl gives up on a WebSocket that has been blocked for 60 s, so a second round then finds it gone.
const MIN_BETWEEN_ROUNDS: Duration = Duration::from_secs(65);
/// Bytes in flight keep coming. After this long without any, the room goes to another session.
const QUIET: Duration = Duration::from_millis(500);
/// Room for the pings and the close of a client that has nothing more to send.
const SLACK: usize = 64 << 10;
const RETRY: Duration = Duration::from_secs(1);

/// One reason to read on.
#[derive(Clone, Copy)]
pub struct Need {
    pub due: Instant,
    /// How many bytes to hold.
    pub goal: usize,
    pub claim: Claim,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lookahead {
    /// `None` while no need is due.
    run: Option<Run>,
    next_need: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    goal: usize,
    claim: Claim,
    phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The budget has promised room for `limit` bytes.
    Reading { limit: usize, held: usize, quiet_at: Instant },
    /// The client is alive and has sent all it had. Its close would be seen at once.
    Listening { limit: usize },
    /// The budget has no room.
    Waiting { retry_at: Instant },
    /// The client has reached the goal, so it was alive.
    Full { next_round: Option<Instant> },
}

impl Lookahead {
    /// `held` bytes have been read ahead so far. Returns whether a look for a dead client has just gone blind.
    pub fn update(
        &mut self,
        needs: impl Iterator<Item = Need> + Clone,
        held: usize,
        between_rounds: Duration,
        account: &mut Account,
        now: Instant,
    ) -> bool {
        let was_undecided = self.is_undecided();
        self.next_need = needs.clone().map(|need| need.due).filter(|due| *due > now).min();
        let due = needs.filter(|need| need.due <= now);
        let wanted = due.clone().map(|need| need.goal).max().zip(due.map(|need| need.claim).max());
        self.run = wanted.map(|(goal, claim)| match self.run {
            Some(run) if run.goal >= goal && run.claim >= claim => {
                run.step(held, between_rounds, account, now)
            }
            // Input that is left from an earlier wait must not use up this one's look.
            Some(_) | None if goal >= ROUND => {
                Run::start(goal.max((held / ROUND + 1).min(ROUNDS) * ROUND), claim, held, account, now)
            }
            Some(_) | None => Run::start(goal, claim, held, account, now),
        });
        self.is_undecided() && !was_undecided
    }

    /// How many more bytes may be read ahead, when `held` have been.
    pub fn room(&self, held: usize) -> usize {
        match self.run.map(|run| run.phase) {
            Some(Phase::Reading { limit, .. } | Phase::Listening { limit }) => limit.saturating_sub(held),
            Some(Phase::Waiting { .. } | Phase::Full { .. }) | None => 0,
        }
    }

    /// Whether it is needed and cannot be had, so that a close would go unseen.
    pub fn is_blind(&self) -> bool {
        self.run.is_some_and(|run| matches!(run.phase, Phase::Waiting { .. } | Phase::Full { .. }))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let own = self.run.and_then(|run| match run.phase {
            Phase::Full { next_round } => next_round,
            Phase::Reading { quiet_at: at, .. } | Phase::Waiting { retry_at: at } => Some(at),
            Phase::Listening { .. } => None,
        });
        [own, self.next_need].into_iter().flatten().min()
    }

    fn is_undecided(&self) -> bool {
        self.is_blind() && self.run.is_some_and(|run| run.claim == Claim::FirstLook)
    }
}

impl Run {
    fn start(goal: usize, claim: Claim, held: usize, account: &mut Account, now: Instant) -> Self {
        let further = claim == Claim::FirstLook && held > CUSHION + READ_SIZE;
        let phase = match account
            .reserve(goal.saturating_sub(held), if further { Claim::FurtherLook } else { claim })
        {
            0 if held < goal => Phase::Waiting { retry_at: now + RETRY },
            room => Phase::Reading { limit: held + room, held, quiet_at: now + QUIET },
        };
        Self { goal, claim, phase }
    }

    fn step(self, held: usize, between_rounds: Duration, account: &mut Account, now: Instant) -> Self {
        let Self { goal, claim, phase } = self;
        let phase = match phase {
            Phase::Reading { .. } if held >= goal => {
                let again = claim == Claim::FirstLook && goal < ROUNDS * ROUND;
                Phase::Full { next_round: again.then(|| now + between_rounds.max(MIN_BETWEEN_ROUNDS)) }
            }
            Phase::Reading { limit, .. } | Phase::Listening { limit } if held >= limit => {
                return Self::start(goal, claim, held, account, now);
            }
            Phase::Reading { limit, held: before, .. } if held != before => {
                Phase::Reading { limit, held, quiet_at: now + QUIET }
            }
            Phase::Reading { limit, quiet_at, .. } if now >= quiet_at => {
                Phase::Listening { limit: limit.min(held + SLACK) }
            }
            Phase::Waiting { retry_at } if now >= retry_at => {
                return Self::start(goal, claim, held, account, now);
            }
            Phase::Full { next_round: Some(at) } if now >= at => {
                return Self::start(goal + ROUND, claim, held, account, now);
            }
            Phase::Reading { .. } | Phase::Listening { .. } | Phase::Waiting { .. } | Phase::Full { .. } => {
                phase
            }
        };
        Self { phase, ..self }
    }
}
