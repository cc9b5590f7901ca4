//! Every deadline of a session, in one table. The task sleeps until the earliest.

use std::time::Instant;

/// Of two that are due at once, the one listed first fires first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timer {
    /// `--half-close-timeout`: one side has closed, nothing is left to deliver, and the other has not.
    HalfClose,
    /// We have cut the session, and the client is not reading the reason.
    Collect,
    /// `--upgrade-timeout`: no stream is open.
    Upgrade,
    /// `--blind-stall-timeout`: the client has gone, and the runtime takes none of its input.
    BlindStall,
    /// `--stall-timeout`: bytes wait in either direction.
    Stall,
    /// `--idle-timeout`: no payload moves.
    Idle,
    /// A rule's `maxAge`.
    Age,
    WarnIdle,
    WarnAge,
    /// Write to the client, which shows whether it is still there.
    Probe,
    KeepAlive,
    /// The kubelet has had our goodbye for long enough.
    Parting,
    /// Ask the kernel about the bytes that it holds.
    Sample,
    /// These parts keep their own time, and only need a turn.
    Lookahead,
    Guard,
    Hold,
}

const ALL: [Timer; 16] = {
    use Timer::*;
    [
        HalfClose, Collect, Upgrade, BlindStall, Stall, Idle, Age, WarnIdle, WarnAge, Probe, KeepAlive,
        Parting, Sample, Lookahead, Guard, Hold,
    ]
};

#[derive(Default)]
pub struct Timers([Option<Instant>; ALL.len()]);

impl Timers {
    pub fn set(&mut self, timer: Timer, at: Option<Instant>) {
        self.0[timer as usize] = at;
    }

    pub fn earliest(&self) -> Option<(Timer, Instant)> {
        ALL.into_iter().filter_map(|timer| Some((timer, self.0[timer as usize]?))).min_by_key(|(_, at)| *at)
    }
}
