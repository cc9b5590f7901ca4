//! How much has moved in a session, when it last did, and since when things have been waiting.

use std::time::{Duration, Instant};

use super::situation::{Situation, Withheld};

#[derive(Clone, Copy)]
pub struct Activity {
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// Output dropped for a client that has gone, since the runtime last took input.
    pub discarded: u64,
    pub keepalive_echoes: u64,
    pub last_payload: Instant,
    pub last_input: Instant,
    pub input_waiting_since: Option<Instant>,
    pub output_waiting_since: Option<Instant>,
    /// One side has closed, and nothing is left to deliver.
    pub half_closed_since: Option<Instant>,
}

impl Activity {
    pub fn new(now: Instant) -> Self {
        Self {
            bytes_in: 0,
            bytes_out: 0,
            discarded: 0,
            keepalive_echoes: 0,
            last_payload: now,
            last_input: now,
            input_waiting_since: None,
            output_waiting_since: None,
            half_closed_since: None,
        }
    }

    pub fn input_moved(&mut self, now: Instant) {
        (self.last_input, self.last_payload, self.discarded) = (now, now, 0);
    }

    /// Notes when each wait began.
    pub fn track(&mut self, situation: &Situation) {
        let Situation { input, output, withheld, now, .. } = *situation;
        let one_side_closed = !situation.is_open() || input.said_goodbye || output.said_goodbye;
        let undelivered = input.flow.waits() || output.flow.waits() || withheld != Withheld::Nothing;
        for (since, holds) in [
            (&mut self.input_waiting_since, input.flow.waits()),
            (&mut self.output_waiting_since, output.flow.waits()),
            (&mut self.half_closed_since, one_side_closed && !undelivered),
        ] {
            *since = holds.then(|| since.unwrap_or(now));
        }
    }

    /// Each state has the whole of `--half-close-timeout`.
    pub fn state_changed(&mut self) {
        self.half_closed_since = None;
    }

    /// The client's time to collect the reason for a cut starts with the cut.
    pub fn session_cut(&mut self, now: Instant) {
        self.output_waiting_since = self.output_waiting_since.map(|_| now);
    }

    /// When a wait that began at `since` will have lasted for `timeout` with no payload moving.
    pub fn quiet_for(&self, since: Option<Instant>, timeout: Option<Duration>) -> Option<Instant> {
        Some(since?.max(self.last_payload) + timeout?)
    }
}
