//! Asks the kernel now and then about the bytes that it holds, which shows a slow reader's progress and a dead host.

use std::time::{Duration, Instant};

use super::leg::Leg;
use super::peers::Peers;
use super::settings::Settings;
use super::timeouts::Timeouts;
use crate::wire::codec::Side;

#[derive(Default)]
pub struct Sampler {
    next: Option<Instant>,
}

impl Sampler {
    /// A new rule may have a shorter timeout than the last sample is old.
    pub fn hurry(&mut self, now: Instant) {
        self.next = self.next.map(|_| now);
    }

    /// Returns when the next sample is due.
    pub fn update<L: Leg>(
        &mut self,
        peers: &mut Peers<L>,
        input_held: bool,
        settings: &Settings,
        timeouts: &Timeouts,
        now: Instant,
    ) -> Option<Instant> {
        if self.next.take_if(|due| *due <= now).is_some() {
            if peers.client.sample(settings.dead_peer) {
                peers.activity.last_payload = now;
            }
            if peers.upstream.sample(settings.dead_peer) {
                peers.activity.input_moved(now);
            }
            for (from, held) in [(Side::Client, input_held), (Side::Upstream, false)] {
                let waits = peers.direction(from, held).flow.waits();
                peers.endpoint(from).rest_kernel_buffers(waits);
            }
        }
        if self.next.is_none() && (peers.client.needs_sample() || peers.upstream.needs_sample()) {
            let timeouts = [
                settings.dead_peer,
                settings.half_close,
                settings.blind_stall,
                timeouts.stall(),
                timeouts.idle(),
            ];
            let shortest = timeouts.into_iter().flatten().min().unwrap_or(Duration::MAX);
            self.next = Some(now + (shortest / 4).clamp(Duration::from_millis(10), Duration::from_secs(5)));
        }
        self.next
    }
}
