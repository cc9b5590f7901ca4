//! Sends a frame each way in a quiet session, so that nothing on the path times it out and a dead peer shows.

use std::time::Instant;

use super::activity::Activity;
use super::own_frame::{Inject, OwnFrame};
use super::pacer::{FIRST_MARK, KEEPALIVE_TOKEN};
use super::settings::Settings;
use super::situation::Situation;
use crate::wire::codec::Side;
use crate::wire::dialect::Dialect;

pub struct Keepalive {
    spdy: bool,
    /// The last keepalive, or the end of the last wait of input. `None` while input waits: when that wait ends,
    /// more may be about to come from a client that wrote and left, and a frame of ours would draw a RST.
    since: Option<Instant>,
    /// How many echoes had come when our last PING was sent.
    echoes_at_ping: Option<u64>,
}

impl Keepalive {
    pub fn new(dialect: Dialect) -> Self {
        Self { spdy: dialect.carries_spdy(), since: None, echoes_at_ping: None }
    }

    /// Returns when the next keepalive is due.
    pub fn update(
        &mut self,
        settings: &Settings,
        situation: &Situation,
        activity: &Activity,
        peers: &mut impl Inject,
    ) -> Option<Instant> {
        let Situation { input, output, now, .. } = *situation;
        self.since = (!input.flow.waits()).then(|| self.since.unwrap_or(now));
        let interval = settings.keepalive.filter(|_| situation.is_open() && !output.flow.waits())?;
        let due = activity.quiet_for(self.since, Some(interval))?;
        if due > now {
            return Some(due);
        }
        if now - output.last_write >= interval / 2 {
            peers.inject(OwnFrame::Probe);
        }
        // Behind unread input, the echo of a WebSocket Ping could meet a kubelet that has closed, and reset the
        // rest of that input. It would not restart the runtime's idle timer either.
        let harmless = self.spdy || activity.bytes_in <= FIRST_MARK;
        // One at a time, as client-go does: more would fill the queue of a stream that nobody reads.
        let answered = self.echoes_at_ping != Some(activity.keepalive_echoes);
        let ping = OwnFrame::Ping(Side::Upstream, KEEPALIVE_TOKEN);
        if harmless && answered && situation.awaits_status() && peers.inject(ping) {
            self.echoes_at_ping = Some(activity.keepalive_echoes);
        }
        self.since = Some(now);
        Some(now + interval)
    }
}
