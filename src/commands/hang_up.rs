//! Stops one identified command: waits for its input, sends SIGHUP, and then SIGKILL to its first process.

use std::io;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::stdio::{self, Unread};
use crate::host::process::{Process, ProcessId, Stat};
use crate::model::Fate;
use crate::session::Abandonment;

/// How long a command that has read all its input has to finish with it.
const TIME_TO_FINISH: Duration = Duration::from_secs(5);
/// How long each signal has to take effect.
pub const GRACE: Duration = Duration::from_secs(3);

pub struct HangUp {
    leader: ProcessId,
    stage: HangUpStage,
    since: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HangUpStage {
    Reading(Intake),
    Finishing,
    Due,
    HungUp,
    Killed,
}

/// Changes whenever the command takes input. A full pipe that is refilled at once would hide that, so
/// the bytes that its processes have read count too.
type Intake = (Unread, u64);

impl HangUp {
    pub fn new(leader: ProcessId, abandonment: Abandonment, now: Instant) -> Self {
        let stage = match abandonment {
            Abandonment::AtOnce => HangUpStage::Due,
            Abandonment::AfterInput => HangUpStage::Reading((Unread::Unknown, 0)),
        };
        Self { leader, stage, since: now }
    }

    /// Whether this stage can last for minutes, and so is polled less often.
    pub fn awaits_input(&self) -> bool {
        matches!(self.stage, HangUpStage::Reading(_) | HangUpStage::Finishing)
    }

    /// `patience` is how long a command may leave its input unread. `None` while there is more to do.
    pub fn step(
        &mut self,
        processes: &[Stat],
        patience: Option<Duration>,
        now: Instant,
    ) -> io::Result<Option<Fate>> {
        let Some(leader) = self.leader.stat() else {
            return Ok(Some(match self.stage {
                HangUpStage::Reading(_) | HangUpStage::Finishing | HangUpStage::Due => Fate::Ended,
                HangUpStage::HungUp => Fate::HungUp,
                HangUpStage::Killed => Fate::Killed,
            }));
        };
        let intake =
            || (stdio::unread(&leader), self.members(processes).map(|it| Process(it.pid).bytes_read()).sum());
        let Some(next) = next(self.stage, now - self.since, patience, intake) else {
            return Ok(Some(Fate::Survived));
        };
        if next != self.stage {
            match next {
                HangUpStage::HungUp => self.send_sighup()?,
                HangUpStage::Killed => self.leader.signal(Signal::KILL)?,
                HangUpStage::Reading(_) | HangUpStage::Finishing | HangUpStage::Due => {}
            }
            (self.stage, self.since) = (next, now);
        }
        Ok(None)
    }

    fn members(&self, processes: &[Stat]) -> impl Iterator<Item = ProcessId> {
        processes.iter().filter(|stat| stat.session == self.leader.pid).map(|stat| stat.id)
    }

    fn send_sighup(&self) -> io::Result<()> {
        let members: Vec<_> = self.members(&Stat::all()).filter(|id| *id != self.leader).collect();
        // While the session leader lives, no other process session can have the same id.
        if self.leader.stat().is_none() {
            return Ok(());
        }
        // The leader is first, or a shell would go on to its next command. A stopped process acts on
        // SIGHUP only once it is continued.
        for id in [self.leader].into_iter().chain(members) {
            id.signal(Signal::HUP)?;
            id.signal(Signal::CONT)?;
        }
        Ok(())
    }
}

/// The stage after `stage` has lasted for `time`. `None` when there is nothing left to try.
fn next(
    stage: HangUpStage,
    time: Duration,
    patience: Option<Duration>,
    intake: impl Fn() -> Intake,
) -> Option<HangUpStage> {
    Some(match stage {
        HangUpStage::Reading(_) | HangUpStage::Finishing => match intake() {
            (Unread::Nothing, _) if stage == HangUpStage::Finishing && time >= TIME_TO_FINISH => {
                HangUpStage::HungUp
            }
            (Unread::Nothing, _) => HangUpStage::Finishing,
            now if stage == HangUpStage::Reading(now) && patience.is_some_and(|it| time >= it) => {
                HangUpStage::HungUp
            }
            now => HangUpStage::Reading(now),
        },
        HangUpStage::Due => HangUpStage::HungUp,
        HangUpStage::HungUp | HangUpStage::Killed if time < GRACE => stage,
        HangUpStage::HungUp => HangUpStage::Killed,
        HangUpStage::Killed => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_signal_is_sent_while_input_is_being_read_or_may_yet_be() {
        let (full, patience) = ((Unread::Bytes(65_536), 7), Some(Duration::from_secs(300)));
        for (stage, seconds, patience, intake, expected) in [
            (HangUpStage::Reading(full), 299, patience, full, HangUpStage::Reading(full)),
            (HangUpStage::Reading(full), 300, patience, (full.0, 8), HangUpStage::Reading((full.0, 8))),
            (HangUpStage::Reading(full), 9999, None, full, HangUpStage::Reading(full)),
            (HangUpStage::Reading(full), 300, patience, full, HangUpStage::HungUp),
            (HangUpStage::Reading(full), 300, patience, (Unread::Nothing, 9), HangUpStage::Finishing),
            (HangUpStage::Finishing, 4, patience, (Unread::Nothing, 10), HangUpStage::Finishing),
            (HangUpStage::Finishing, 5, patience, full, HangUpStage::Reading(full)),
            (HangUpStage::Finishing, 5, patience, (Unread::Nothing, 10), HangUpStage::HungUp),
        ] {
            assert_eq!(next(stage, Duration::from_secs(seconds), patience, || intake), Some(expected));
        }
    }
}
