//! Decides when a socket with no client has waited long enough. While the runtime reads, the input may be wanted.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::audit::sockets::table::RuntimeLeg;

pub struct Suspects {
    timeout: Duration,
    /// The sockets of the last sweep, by cookie. There cannot be more than the kubelet has descriptors.
    known: HashMap<u64, SuspectSocket>,
}

enum SuspectSocket {
    /// The runtime had read this much by then. That shows a slow reader long before TCP opens its window.
    Waiting { read: u64, since: Instant },
    /// A socket that stays, as under `--observe`, is counted only once.
    Judged,
}

impl Suspects {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, known: HashMap::new() }
    }

    /// A socket must be in every sweep for the whole timeout, so one list that misses its client does no harm.
    /// Returns the overdue sockets, and how many were waiting and are stranded no more.
    pub fn review<'a>(&mut self, stranded: &[RuntimeLeg<'a>], now: Instant) -> (Vec<RuntimeLeg<'a>>, usize) {
        let (mut before, mut overdue) = (std::mem::take(&mut self.known), Vec::new());
        for leg in stranded {
            let cookie = leg.near.handle.cookie();
            let idle = |read| read == leg.far.consumed();
            let suspect = match before.remove(&cookie) {
                Some(SuspectSocket::Judged) => SuspectSocket::Judged,
                Some(SuspectSocket::Waiting { read, since }) if idle(read) && now - since >= self.timeout => {
                    overdue.push(*leg);
                    SuspectSocket::Judged
                }
                Some(waiting @ SuspectSocket::Waiting { read, .. }) if idle(read) => waiting,
                Some(SuspectSocket::Waiting { .. }) | None => {
                    SuspectSocket::Waiting { read: leg.far.consumed(), since: now }
                }
            };
            self.known.insert(cookie, suspect);
        }
        (overdue, before.values().filter(|it| matches!(it, SuspectSocket::Waiting { .. })).count())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::sockets::scene::SocketScene;

    /// Sweeps once a minute with a timeout of five. `stranded` may change the scene before each sweep.
    /// Returns the minutes at which the socket was overdue, and how often it was cleared.
    fn sweeps(stranded: impl Fn(u64, &mut SocketScene) -> bool) -> (Vec<u64>, usize) {
        let (mut scene, mut suspects) = (SocketScene::departed(), Suspects::new(Duration::from_secs(300)));
        let (mut overdue, mut cleared) = (Vec::new(), 0);
        for minute in 10..40 {
            let (is_stranded, table) = (stranded(minute, &mut scene), scene.table());
            let legs = if is_stranded { table.legs() } else { Vec::new() };
            let (due, gone) = suspects.review(&legs, scene.start + Duration::from_secs(60 * minute));
            overdue.extend(due.iter().map(|_| minute));
            cleared += gone;
        }
        (overdue, cleared)
    }

    #[test]
    fn a_socket_is_overdue_once_and_a_whole_timeout_after_it_was_first_seen() {
        assert_eq!(sweeps(|minute, _| minute < 30), (vec![15], 0));
    }

    #[test]
    fn one_byte_that_the_runtime_reads_or_one_sweep_in_doubt_begins_the_wait_again() {
        let reads_until_22 = |minute, scene: &mut SocketScene| {
            scene.sessions[0].far.unread -= u64::from([14, 18, 22].contains(&minute));
            true
        };
        assert_eq!(sweeps(reads_until_22), (vec![27], 0));
        assert_eq!(sweeps(|minute, _| minute != 14), (vec![20], 1));
    }
}
