//! Reads ahead of blocked input, into a buffer whose content is delivered later.
//!
//! A dead client's FIN waits behind the megabytes that it had in flight, and so does a live client's PING.
//! Reading ahead reveals both. It also stands in for the kubelet's socket buffers, which a session that is taken
//! over does not have. Where there is no memory for it, a probe draws a RST from a dead client's host.

use std::time::{Duration, Instant};

use super::activity::Activity;
use super::budget::{Account, Claim};
use super::kernel_buffers::READ_SIZE;
use super::messages::Event;
use super::own_frame::{Inject, OwnFrame};
use super::settings::Settings;
use super::situation::{Situation, WebSocketPings};
use crate::model::{Guard, Via};

/// A dead client behind an apiserver leaves 10 to 12 MB in flight.
pub const ROUND: usize = 32 << 20;
/// A client that filled one round was alive then. If it dies, its close is behind one more.
const ROUNDS: usize = 2;
/// More than the kubelet's send buffer, so that a client can write as much unread input as on a stock node.
const CUSHION: usize = 8 << 20;
/// kubectl gives up on a WebSocket that has been blocked for 60 s, so a second round then finds it gone.
const MIN_BETWEEN_ROUNDS: Duration = Duration::from_secs(65);
/// Bytes in flight keep coming. After this long without any, the room goes to another session.
const QUIET: Duration = Duration::from_millis(500);
/// Room for the pings and the close of a client that has nothing more to send.
const SLACK: usize = 64 << 10;
const RETRY: Duration = Duration::from_secs(1);
/// A busy command makes input wait for less than this.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// kubectl gives up on a WebSocket 61 s after the last Pong, and its Ping can be stuck behind its input.
/// After this long we read ahead to find that Ping, and from then on send Pongs unasked.
const PING_OVERDUE: Duration = Duration::from_secs(15);

/// kubectl also gives up on a WebSocket write that takes 60 s. So this often we read enough for every sender on the
/// path to be woken, which takes a third of a 4 MiB send buffer at each of them.
const TRICKLE_INTERVAL: Duration = Duration::from_secs(45);
const TRICKLE: usize = 4 << 20;

pub struct ReadAhead {
    via: Via,
    guard: Guard,
    /// `None` while there is no reason to read ahead.
    reach: Option<Reach>,
    next_probe: Instant,
    /// When the last [`TRICKLE`] of this wait began, and the bytes to hold after it.
    trickle: Option<(Instant, usize)>,
}

/// One attempt to hold `goal` bytes.
#[derive(Clone, Copy)]
struct Reach {
    goal: usize,
    claim: Claim,
    phase: ReachPhase,
}

#[derive(Clone, Copy)]
enum ReachPhase {
    /// The budget has promised room for `limit` bytes.
    Reading { limit: usize, held: usize, quiet_at: Instant },
    /// The client is alive and has sent all it had. Its FIN would be seen at once.
    Listening { limit: usize },
    /// The budget has no room.
    Waiting { retry_at: Instant },
    /// The client has reached the goal, so it was alive.
    Full { next_round: Option<Instant> },
}

impl ReadAhead {
    pub fn new(via: Via, guard: Guard, now: Instant) -> Self {
        Self { via, guard, reach: None, next_probe: now, trickle: None }
    }

    /// How many more bytes may be read ahead, when `held` have been.
    pub fn room(&self, held: usize) -> usize {
        match self.reach.map(|reach| reach.phase) {
            Some(ReachPhase::Reading { limit, .. } | ReachPhase::Listening { limit }) => {
                limit.saturating_sub(held)
            }
            Some(ReachPhase::Waiting { .. } | ReachPhase::Full { .. }) | None => 0,
        }
    }

    /// Returns when it next needs a turn.
    pub fn update(
        &mut self,
        settings: &Settings,
        situation: &Situation,
        activity: &Activity,
        account: &mut Account,
        peers: &mut impl Inject,
        events: &mut Vec<Event>,
    ) -> Option<Instant> {
        let (now, held, was_undecided) = (situation.now, situation.input.read_ahead, self.is_undecided());
        let (mut previous, trickle) = (self.reach.take(), self.trickle.take());
        let since = activity.input_waiting_since.filter(|_| situation.client_may_be_alive())?;
        let overdue = activity.quiet_for(Some(since), settings.blind_stall);
        let ping_overdue = |pings| (situation.websocket_pings == pings).then(|| since + PING_OVERDUE);
        let stuck =
            activity.quiet_for(Some(since), Some(STUCK_AFTER)).filter(|_| self.guard == Guard::Takeover);

        let next_trickle = |last: Option<(Instant, usize)>| {
            (situation.websocket_pings == WebSocketPings::Seen)
                .then(|| last.map_or(since, |(at, _)| at) + TRICKLE_INTERVAL)
        };
        self.trickle = trickle;
        if next_trickle(trickle).is_some_and(|at| at <= now) {
            (self.trickle, previous) = (Some((now, held + TRICKLE)), None);
        }
        let trickle_goal = self.trickle.map_or(0, |(_, goal)| goal);

        // Each need has the time when it arises, the bytes to hold, and its claim on the budget.
        let needs = [
            (overdue, ROUND, if self.via == Via::Translator { Claim::FirstLook } else { Claim::Spare }),
            (ping_overdue(WebSocketPings::NoneYet), ROUND, Claim::Comfort),
            (stuck, CUSHION, Claim::Spare),
            (self.trickle.map(|(at, _)| at), trickle_goal, Claim::Spare),
            // A client that writes all its input before it reads has lost the kubelet's buffers in both directions.
            (stuck.filter(|_| situation.output.flow.waits()), ROUNDS * ROUND, Claim::Comfort),
        ];
        let next_need = needs.iter().filter_map(|(at, ..)| *at).filter(|at| *at > now).min();
        let due = needs.iter().filter(|(at, ..)| at.is_some_and(|at| at <= now));
        let wanted = due.clone().map(|(_, goal, _)| *goal).max().zip(due.map(|(.., claim)| *claim).max());
        let pause = settings.blind_stall.unwrap_or_default().max(MIN_BETWEEN_ROUNDS);
        self.reach = wanted.map(|(goal, claim)| match previous {
            Some(reach) if reach.goal >= goal && reach.claim >= claim => {
                reach.step(held, pause, account, now)
            }
            // Input that is left from an earlier wait must not use up this wait's round.
            Some(_) | None if goal >= ROUND && goal != trickle_goal => Reach::start(
                goal.max((held / ROUND + 1).min(ROUNDS) * ROUND),
                claim,
                held,
                pause,
                account,
                now,
            ),
            Some(_) | None => Reach::start(goal, claim, held, pause, account, now),
        });
        if self.is_undecided() && !was_undecided {
            events.push(Event::Undecided);
        }

        // If the client has closed its socket, a probe draws a RST, which discards the upload that it has not yet
        // sent. So before its input is overdue, only a client that itself sends Pings gets a probe.
        let to_know = overdue.filter(|_| self.is_blind() && !settings.observe);
        let probe_due = [ping_overdue(WebSocketPings::Seen), to_know].into_iter().flatten().min();
        if probe_due.is_some_and(|due| due.max(self.next_probe) <= now) {
            let interval = settings.blind_stall.map_or(Duration::MAX, |timeout| timeout / 4);
            self.next_probe = now + interval.clamp(Duration::from_millis(1), MAX_PROBE_INTERVAL);
            peers.inject(OwnFrame::Probe);
        }
        let next_probe = probe_due.map(|due| due.max(self.next_probe));
        [next_need, next_probe, next_trickle(self.trickle), self.reach.and_then(Reach::deadline)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Whether we need to read ahead and cannot, so that the client's FIN would go unseen.
    fn is_blind(&self) -> bool {
        self.reach
            .is_some_and(|reach| matches!(reach.phase, ReachPhase::Waiting { .. } | ReachPhase::Full { .. }))
    }

    fn is_undecided(&self) -> bool {
        self.is_blind() && self.reach.is_some_and(|reach| reach.claim == Claim::FirstLook)
    }
}

impl Reach {
    /// `pause` is the time between two rounds.
    fn start(
        goal: usize,
        claim: Claim,
        held: usize,
        pause: Duration,
        account: &mut Account,
        now: Instant,
    ) -> Self {
        let further = claim == Claim::FirstLook && held > CUSHION + READ_SIZE;
        let phase = match account
            .reserve(goal.saturating_sub(held), if further { Claim::FurtherLook } else { claim })
        {
            0 if held < goal => ReachPhase::Waiting { retry_at: now + RETRY },
            0 => {
                let again = claim == Claim::FirstLook && goal < ROUNDS * ROUND;
                ReachPhase::Full { next_round: again.then(|| now + pause) }
            }
            room => ReachPhase::Reading { limit: held + room, held, quiet_at: now + QUIET },
        };
        Self { goal, claim, phase }
    }

    fn step(self, held: usize, pause: Duration, account: &mut Account, now: Instant) -> Self {
        use ReachPhase::{Full, Listening, Reading, Waiting};
        let mut restart = |goal| Self::start(goal, self.claim, held, pause, account, now);
        let phase = match self.phase {
            Reading { limit, .. } | Listening { limit } if held >= limit => return restart(self.goal),
            Waiting { retry_at } if now >= retry_at => return restart(self.goal),
            Full { next_round: Some(at) } if now >= at => return restart(self.goal + ROUND),
            Reading { limit, held: before, .. } if held != before => {
                Reading { limit, held, quiet_at: now + QUIET }
            }
            Reading { limit, quiet_at, .. } if now >= quiet_at => {
                Listening { limit: limit.min(held + SLACK) }
            }
            Reading { .. } | Listening { .. } | Waiting { .. } | Full { .. } => self.phase,
        };
        Self { phase, ..self }
    }

    fn deadline(self) -> Option<Instant> {
        match self.phase {
            ReachPhase::Full { next_round } => next_round,
            ReachPhase::Reading { quiet_at: at, .. } | ReachPhase::Waiting { retry_at: at } => Some(at),
            ReachPhase::Listening { .. } => None,
        }
    }
}
