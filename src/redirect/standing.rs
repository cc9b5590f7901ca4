//! Decides when the redirect stands down, and when it tries to come back.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::handshakes::Testimony;
use super::sighting::Ends;
use crate::model::StandDownCause;

/// How the reason for not being ready begins.
pub const STOOD_DOWN: &str = "the redirect has stood down";

const FIRST_WAIT: Duration = Duration::from_secs(10);
/// After a try that only delayed somebody.
const LONGEST_WAIT: Duration = Duration::from_secs(5 * 60);
/// After a return that broke a connection although its trial had passed.
const LONGEST_WAIT_AFTER_HARM: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_KNOWN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Steering {
    Full,
    /// SYNs are steered but not answered, so that the kubelet can still take the connection. The node's own
    /// connections pass other rules than those from outside, and take part only if one of them was the victim.
    Trial {
        within_host: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StandDown {
    pub cause: StandDownCause,
    victim: Ends,
    until: Instant,
}

impl StandDown {
    pub fn why(&self) -> String {
        let caller = self.victim.caller.ip();
        match self.cause {
            StandDownCause::Unanswered => {
                format!(
                    "{STOOD_DOWN}: {caller} reaches the kubelet, but gets no answer when steered to hangup"
                )
            }
            StandDownCause::Stalled => {
                format!("{STOOD_DOWN}: this node dropped the packets of a connection steered from {caller}")
            }
            StandDownCause::Loop => format!("{STOOD_DOWN}: hangup's own connections were steered back to it"),
        }
    }
}

#[derive(Default)]
pub struct Standing {
    pub down: Option<StandDown>,
    /// The addresses outside the node that have authenticated, the latest first.
    known: VecDeque<IpAddr>,
    /// The last victim and how long we waited, until that victim has authenticated.
    last_wait: Option<(IpAddr, Duration)>,
    /// A rescue that may have been chance, as when a firewall was being reloaded.
    rescue: Option<(IpAddr, Instant)>,
    /// Callers to be left to the kubelet, whose failure is no reason to stand down for everybody.
    pub to_spare: Vec<IpAddr>,
}

impl Standing {
    pub fn steering(&self, now: Instant) -> Option<Steering> {
        match self.down {
            None => Some(Steering::Full),
            Some(down) if now < down.until => None,
            Some(StandDown { cause, victim, .. }) => {
                Some(Steering::Trial { within_host: cause == StandDownCause::Loop || victim.within_host() })
            }
        }
    }

    pub fn hear(&mut self, ends: Ends, testimony: Testimony, now: Instant) {
        let caller = ends.caller.ip();
        // A caller can break its own connection on purpose. Until we know any, each must be believed.
        let believed = ends.within_host() || self.known.is_empty() || self.known.contains(&caller);
        match (self.steering(now), testimony) {
            (None, _) => {}
            (Some(Steering::Trial { .. }), Testimony::GotThrough | Testimony::Authenticated) => {
                self.down = None
            }
            (Some(Steering::Full), Testimony::GotThrough) => {}
            (Some(Steering::Full), Testimony::Authenticated) => self.note_arrival(ends),
            (Some(_), Testimony::Stalled) if !believed => self.to_spare.push(caller),
            (Some(_), Testimony::Rescued { .. }) if !believed => {}
            (Some(Steering::Trial { .. }), Testimony::Looped | Testimony::Rescued { .. }) => {
                self.end_trial(now)
            }
            (Some(Steering::Full), Testimony::Looped) => self.stand_down(StandDownCause::Loop, ends, now),
            (Some(_), Testimony::Stalled) => self.stand_down(StandDownCause::Stalled, ends, now),
            (Some(Steering::Full), Testimony::Rescued { began }) => match self.rescue {
                Some((_, at)) if at <= began => self.stand_down(StandDownCause::Unanswered, ends, now),
                Some(_) => {}
                None => self.rescue = Some((caller, now)),
            },
        }
    }

    /// Gives up the trial that is under way, if one is.
    pub fn end_trial(&mut self, now: Instant) {
        if let Some(down) = self.down.filter(|down| down.until <= now) {
            self.wait(down.cause, down.victim, (2, LONGEST_WAIT), now);
        }
    }

    fn stand_down(&mut self, cause: StandDownCause, victim: Ends, now: Instant) {
        let harmless = cause == StandDownCause::Unanswered;
        self.wait(
            cause,
            victim,
            if harmless { (2, LONGEST_WAIT) } else { (8, LONGEST_WAIT_AFTER_HARM) },
            now,
        );
    }

    fn wait(
        &mut self,
        cause: StandDownCause,
        victim: Ends,
        (factor, longest): (u32, Duration),
        now: Instant,
    ) {
        let wait = self.last_wait.map_or(FIRST_WAIT, |(_, last)| (last * factor).min(longest).max(last));
        (self.last_wait, self.rescue) = (Some((victim.caller.ip(), wait)), None);
        self.down = Some(StandDown { cause, victim, until: now + wait });
    }

    fn note_arrival(&mut self, ends: Ends) {
        let caller = ends.caller.ip();
        self.last_wait.take_if(|(victim, _)| *victim == caller);
        self.rescue.take_if(|(victim, _)| *victim == caller);
        if !ends.within_host() {
            self.known.retain(|known| *known != caller);
            self.known.truncate(MAX_KNOWN - 1);
            self.known.push_front(caller);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Testimony::{Authenticated, GotThrough, Looped, Rescued, Stalled};
    use super::*;

    const APISERVER: u8 = 1;
    const NODE: u8 = 2;
    const TENANT: u8 = 3;

    fn from(host: u8) -> Ends {
        Ends { caller: ([10, 0, 0, host], 40_000).into(), node: ([10, 0, 0, NODE], 10250).into() }
    }

    fn cause_after(heard: &[(u8, Testimony)], now: Instant) -> Option<StandDownCause> {
        let mut standing = Standing::default();
        heard.iter().for_each(|(host, testimony)| standing.hear(from(*host), *testimony, now));
        standing.down.map(|down| down.cause)
    }

    /// The seconds of each wait, when every trial goes like this.
    fn waits(trial: impl Fn(Instant) -> Vec<Testimony>) -> Vec<u64> {
        let (mut standing, mut now) = (Standing::default(), Instant::now());
        standing.hear(from(APISERVER), Stalled, now);
        let round = |_| {
            let wait = standing.down.unwrap().until - now;
            assert_eq!(standing.steering(now + wait / 2), None);
            now += wait;
            assert_eq!(standing.steering(now), Some(Steering::Trial { within_host: false }));
            trial(now).into_iter().for_each(|testimony| standing.hear(from(APISERVER), testimony, now));
            wait.as_secs()
        };
        (0..7).map(round).collect()
    }

    #[test]
    fn a_stranger_is_believed_only_until_somebody_has_authenticated() {
        let (now, stalled) = (Instant::now(), Some(StandDownCause::Stalled));
        assert_eq!(cause_after(&[(NODE, Authenticated), (TENANT, Stalled)], now), stalled);
        assert_eq!(cause_after(&[(APISERVER, Authenticated), (APISERVER, Stalled)], now), stalled);
        assert_eq!(
            cause_after(&[(APISERVER, Authenticated), (NODE, Looped)], now),
            Some(StandDownCause::Loop)
        );
        let mut standing = Standing::default();
        standing.hear(from(APISERVER), Authenticated, now);
        for testimony in [Rescued { began: now }, Rescued { began: now }, Stalled] {
            standing.hear(from(TENANT), testimony, now);
        }
        assert_eq!((standing.down, standing.to_spare), (None, vec![from(TENANT).caller.ip()]));
    }

    #[test]
    fn the_end_of_an_outage_is_no_fault_of_the_redirect() {
        let earlier = Instant::now();
        let now = earlier + FIRST_WAIT;
        let (old, new) = ((APISERVER, Rescued { began: earlier }), (APISERVER, Rescued { began: now }));
        assert_eq!(cause_after(&[old, old, old], now), None);
        assert_eq!(cause_after(&[old, (APISERVER, Authenticated), new], now), None);
        assert_eq!(cause_after(&[old, new], now), Some(StandDownCause::Unanswered));
    }

    #[test]
    fn waits_far_longer_after_a_return_that_did_harm() {
        assert_eq!(waits(|began| vec![Rescued { began }]), [10, 20, 40, 80, 160, 300, 300]);
        assert_eq!(waits(|_| vec![GotThrough, Stalled]), [10, 80, 640, 5120, 40_960, 86_400, 86_400]);
        assert_eq!(waits(|_| vec![GotThrough, Authenticated, Stalled]), [10; 7]);
    }
}
