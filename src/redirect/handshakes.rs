//! Follows each steered handshake, to tell one that steering broke from one that would have failed anyway.
//!
//! A handshake proves something only once the caller has acknowledged the SYN-ACK's random number. A caller that
//! the firewall drops never learns that number, and neither does one that forges its address.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::sighting::{Ends, Sighting, Waypoint};

/// A caller repeats its SYN after one second, and again one or two seconds later.
const PATIENCE: Duration = Duration::from_millis(1500);
/// A copy that comes sooner is one packet seen twice, as under a VRF.
const SOONEST_REPEAT: Duration = Duration::from_millis(500);
pub const FOLLOWED_FOR: Duration = Duration::from_secs(10);
const MAX_FOLLOWED: usize = 4096;
/// A SYN of ours is steered, if at all, within the system call that sends it.
const MAX_DIALS: usize = 64;

/// What has become of a steered connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Testimony {
    /// It is one that we made ourselves.
    Looped,
    /// We never answered, and the kubelet did.
    Rescued { began: Instant },
    /// We answered, and what the caller then sent was dropped on this node.
    Stalled,
    /// A second packet has got through to our half-open socket.
    GotThrough,
    /// Its caller has shown the proxy a trusted certificate.
    Authenticated,
}

/// A handshake whose socket is to be looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overdue {
    Unanswered,
    /// `in_order` data can be received without waiting for a segment that the network may have lost.
    Spoken {
        in_order: bool,
    },
}

struct FollowedHandshake {
    ends: Ends,
    sequence: u32,
    began: Instant,
    /// When to look at its socket, and why.
    due: Option<(Instant, Overdue)>,
    repeated: bool,
    reached: bool,
    /// The sequence number of the SYN-ACK.
    answer: Option<u32>,
}

#[derive(Default)]
pub struct Handshakes {
    by_caller: HashMap<SocketAddr, FollowedHandshake>,
    /// The sequence numbers of our own latest SYNs, which no NAT changes.
    dials: VecDeque<u32>,
}

impl Handshakes {
    pub fn saw(&mut self, seen: Sighting, now: Instant) -> Option<(Ends, Testimony)> {
        let Sighting { at, ends, sequence, acknowledged } = seen;
        let followed = self.by_caller.get_mut(&ends.caller);
        let testimony = match (at, followed) {
            (Waypoint::Dialled, _) => {
                self.dials.truncate(MAX_DIALS - 1);
                self.dials.push_front(sequence);
                None
            }
            (Waypoint::Steered, followed) => {
                if followed.is_none_or(|it| it.sequence != sequence) && !self.is_full() {
                    self.by_caller.insert(ends.caller, FollowedHandshake::new(ends, sequence, now));
                }
                self.dials.contains(&sequence).then_some(Testimony::Looped)
            }
            (Waypoint::Repeated, Some(it)) if it.sequence == sequence => {
                it.repeated |= now >= it.began + SOONEST_REPEAT;
                None
            }
            (Waypoint::Reached, Some(it)) if it.sequence == sequence => {
                (std::mem::replace(&mut it.reached, true) && it.repeated).then_some(Testimony::GotThrough)
            }
            (Waypoint::Answered, Some(it)) if acknowledged == it.sequence.wrapping_add(1) => {
                (it.answer, it.due) = (Some(sequence), None);
                None
            }
            (Waypoint::Spoke, Some(it)) if it.answer == Some(acknowledged.wrapping_sub(1)) => {
                let in_order = sequence == it.sequence.wrapping_add(1);
                it.due = (!it.repeated).then_some((now + PATIENCE, Overdue::Spoken { in_order }));
                it.repeated.then_some(Testimony::Rescued { began: it.began })
            }
            (Waypoint::Repeated | Waypoint::Reached | Waypoint::Answered | Waypoint::Spoke, _) => None,
        };
        Some((ends, testimony?))
    }

    /// Names each handshake once for each reason.
    pub fn overdue(&mut self, now: Instant) -> Vec<(Ends, Overdue)> {
        let found = self.take_due(|at, _| at <= now);
        self.by_caller.retain(|_, it| it.due.is_some() || now < it.began + FOLLOWED_FOR);
        found
    }

    /// Those that have no answer yet, however young.
    pub fn unanswered(&mut self) -> Vec<(Ends, Overdue)> {
        self.take_due(|_, why| why == Overdue::Unanswered)
    }

    pub fn arrived(&mut self, caller: SocketAddr) {
        self.by_caller.remove(&caller);
    }

    pub fn is_full(&self) -> bool {
        self.by_caller.len() >= MAX_FOLLOWED
    }

    /// For when reports were lost, after which a missing one means nothing.
    pub fn forget_unspoken(&mut self) {
        self.by_caller.retain(|_, it| matches!(it.due, Some((_, Overdue::Spoken { .. }))));
    }

    fn take_due(&mut self, wanted: impl Fn(Instant, Overdue) -> bool) -> Vec<(Ends, Overdue)> {
        let take =
            |it: &mut FollowedHandshake| Some((it.ends, it.due.take_if(|(at, why)| wanted(*at, *why))?.1));
        self.by_caller.values_mut().filter_map(take).collect()
    }
}

impl FollowedHandshake {
    fn new(ends: Ends, sequence: u32, began: Instant) -> Self {
        let due = Some((began + PATIENCE, Overdue::Unanswered));
        Self { ends, sequence, began, due, repeated: false, reached: false, answer: None }
    }
}

#[cfg(test)]
mod tests {
    use super::Waypoint::{Answered, Dialled, Reached, Repeated, Spoke, Steered};
    use super::*;

    /// Milliseconds, the place, and the packet's two numbers.
    type Packet = (u64, Waypoint, u32, u32);
    const SYN: Packet = (0, Steered, 100, 0);

    fn sighting((_, at, sequence, acknowledged): Packet, port: u16) -> Sighting {
        let ends = Ends { caller: ([10, 0, 0, 1], port).into(), node: ([10, 0, 0, 2], 10250).into() };
        Sighting { at, ends, sequence, acknowledged }
    }

    fn play(start: Instant, packets: &[Packet]) -> (Vec<Testimony>, Vec<Overdue>) {
        let mut handshakes = Handshakes::default();
        let see =
            |packet: &Packet| handshakes.saw(sighting(*packet, 1), start + Duration::from_millis(packet.0));
        let testimony = packets.iter().filter_map(see).map(|it| it.1).collect();
        assert_eq!(handshakes.overdue(start + PATIENCE / 2), []);
        let overdue = handshakes.overdue(start + FOLLOWED_FOR).into_iter().map(|it| it.1).collect();
        assert!(handshakes.by_caller.is_empty());
        (testimony, overdue)
    }

    #[test]
    fn only_a_caller_that_got_the_answer_proves_anything() {
        let now = Instant::now();
        let (repeat, answer) = ((1000, Repeated, 100, 0), (1000, Answered, 500, 101));
        let (data, guess) = ((1000, Spoke, 101, 501), (1000, Spoke, 101, 77));
        assert_eq!(
            play(now, &[SYN, repeat, answer, data]),
            (vec![Testimony::Rescued { began: now }], vec![])
        );
        assert_eq!(play(now, &[SYN, answer, data]), (vec![], vec![Overdue::Spoken { in_order: true }]));
        assert_eq!(play(now, &[SYN, repeat, guess]), (vec![], vec![Overdue::Unanswered]));
        assert_eq!(play(now, &[SYN, answer, guess]), (vec![], vec![]));
        assert_eq!(play(now, &[SYN, repeat, answer, guess]), (vec![], vec![]));
    }

    #[test]
    fn a_forged_or_doubled_syn_is_no_repeat() {
        let now = Instant::now();
        let real = [(1000, Repeated, 200, 0), (1000, Answered, 500, 201), (1000, Spoke, 201, 501)];
        assert_eq!(play(now, &[&[SYN], &real[..]].concat()).0, []);
        let doubled = [SYN, (0, Repeated, 100, 0), (0, Answered, 500, 101), (0, Spoke, 101, 501)];
        assert_eq!(play(now, &doubled).0, []);
    }

    #[test]
    fn a_trial_needs_the_repeat_to_get_through_too() {
        let (now, first) = (Instant::now(), [SYN, (0, Reached, 100, 0), (1000, Repeated, 100, 0)]);
        assert_eq!(play(now, &first).0, []);
        assert_eq!(play(now, &[&first[..], &[(1000, Reached, 100, 0)]].concat()).0, [Testimony::GotThrough]);
    }

    #[test]
    fn knows_our_own_syn() {
        assert_eq!(play(Instant::now(), &[(0, Dialled, 100, 0), SYN]).0, [Testimony::Looped]);
        assert_eq!(play(Instant::now(), &[(0, Dialled, 99, 0), SYN]).0, []);
    }

    #[test]
    fn a_flood_is_bounded_and_displaces_no_evidence() {
        let (now, mut handshakes) = (Instant::now(), Handshakes::default());
        for packet in [SYN, (0, Answered, 500, 101), (0, Spoke, 1549, 501)] {
            handshakes.saw(sighting(packet, 1), now);
        }
        for port in 2..10_000 {
            handshakes.saw(sighting(SYN, port), now);
        }
        assert_eq!(handshakes.by_caller.len(), MAX_FOLLOWED);
        handshakes.forget_unspoken();
        let evidence = (sighting(SYN, 1).ends, Overdue::Spoken { in_order: false });
        assert_eq!(handshakes.overdue(now + PATIENCE), [evidence]);
    }
}
