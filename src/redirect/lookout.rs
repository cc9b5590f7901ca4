//! Gathers what the kernel and the proxy know of steered connections, and frees the callers that are stuck.

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Instant;

use super::handshakes::{Handshakes, Overdue, Testimony};
use super::sighting::{Ends, Sighting};
use super::standing::{Standing, Steering};
use crate::host::sock_diag::{self, TcpState};
use crate::nftables::LogGroup;

/// Next to the takeover's.
const LOG_GROUPS: Range<u16> = 18_688..18_944;
/// The kernel doubles this, and counts about 4 KiB for each report.
const LOG_QUEUE: usize = 2 << 20;

pub struct Lookout {
    pub log: LogGroup,
    handshakes: Handshakes,
}

impl Lookout {
    pub fn new() -> io::Result<Self> {
        let log = LogGroup::bind_first_free(LOG_GROUPS)?;
        log.set_queue_size(LOG_QUEUE)?;
        Ok(Self { log, handshakes: Handshakes::default() })
    }

    pub fn review(&mut self, standing: &mut Standing, now: Instant) {
        let complete = self.log.drain(|prefix, packet| {
            if let Some((ends, testimony)) =
                Sighting::read(prefix, packet).and_then(|seen| self.handshakes.saw(seen, now))
            {
                standing.hear(ends, testimony, now);
            }
        });
        if !complete || self.handshakes.is_full() {
            match standing.steering(now) {
                // Nobody would free a caller that we have lost sight of.
                Some(Steering::Trial { .. }) => standing.end_trial(now),
                Some(Steering::Full) | None => self.handshakes.forget_unspoken(),
            }
        }
        for (ends, why) in self.handshakes.overdue(now) {
            if free_if_stuck(ends, why) && why != Overdue::Unanswered {
                standing.hear(ends, Testimony::Stalled, now);
            }
        }
    }

    pub fn arrived(&mut self, caller: SocketAddr) {
        self.handshakes.arrived(caller);
    }

    /// The SYN-ACKs that a trial has held back would otherwise be sent again, and commit their callers to us.
    pub fn free_unanswered(&mut self) {
        for (ends, why) in self.handshakes.unanswered() {
            free_if_stuck(ends, why);
        }
    }

    /// A new table has empty sets, and so reports no more of the handshakes that are under way.
    pub fn start_over(&mut self) {
        self.handshakes.forget_unspoken();
    }
}

/// Destroys a socket that has received nothing. A caller that has no answer yet then reaches the kubelet with its
/// next SYN, and any other is reset instead of waiting for its own deadline.
fn free_if_stuck(ends: Ends, why: Overdue) -> bool {
    let Ok(Some(socket)) = sock_diag::find(ends.node, ends.caller) else { return false };
    let stuck = match socket.state {
        TcpState::HalfOpen => true,
        TcpState::Established => socket.received == 0 && why == Overdue::Spoken { in_order: true },
        TcpState::Listening | TcpState::Closing => false,
    };
    if stuck {
        // If this fails, the socket times out.
        let _ = sock_diag::destroy(&socket.handle);
    }
    stuck
}
