//! Delays the end of a session until a slow reader behind an apiserver has its output.
//!
//! An apiserver that learns of the end closes its client's socket with output still queued. The
//! client's next PING then draws a RST, which discards that queue. So we ping the client first:
//!
//! - Through a relaying apiserver the echo comes from the user's program, and proves delivery.
//!   Only our FIN waits for it, so nobody is delayed. A client that sends PINGs of its own is waited for until the
//!   session is idle. A WebSocket client that sends none gets none: if it read ours after the FIN, its Pong would draw
//!   the very RST that a stock cluster spares it. Its Close proves delivery instead.
//! - A translating apiserver echoes by itself, with up to a socket buffer still to send. The status
//!   waits for the echo and, if the reader has been slow, for as long as that buffer takes to drain.

use std::time::{Duration, Instant};

use super::own_frame::{Inject, OwnFrame};
use super::situation::{Situation, Source, WebSocketPings, Withheld};
use crate::model::{Protocol, Via};
use crate::wire::codec::Side;
use crate::wire::dialect::Dialect;

const MIB: f64 = (1 << 20) as f64;
/// Below a first receive window, no output stays queued, and no input is left unread to draw a reset.
const RELAY_MIN_BYTES: u64 = 64 << 10;
/// A translator takes this much in without showing any sign of its reader's pace.
const TRANSLATOR_MIN_OUTPUT: u64 = 1 << 20;
/// The translator deals pings out to five queues in turn, so one of five follows stdout.
const TRANSLATOR_PINGS: u32 = 5;

/// The pace is judged on about this much of the latest output.
const RECENT_OUTPUT: u64 = 24 << 20;
/// Output that buffers swallow before a reader's pace shows.
const SWALLOWED: f64 = 6.0 * MIB;
/// The translator's send buffer, 4 MiB by default, with a margin for our estimate of the pace.
const LEFT_AFTER_ECHO: f64 = 7.0 * MIB;
/// A blocked writer is woken when a third of its send buffer is free, so that buffer drains in three
/// such steps. The rest is margin.
const STEPS_AFTER_ECHO: u32 = 5;
/// Every buffer from us to the reader, at Linux's largest defaults.
const LEFT_BEFORE_ECHO: f64 = 48.0 * MIB;
const FAST_BYTES_PER_SECOND: f64 = 48.0 * MIB;
/// A reader that has not kept us waiting may still have it all to read, and is given this pace.
const SLOW_BYTES_PER_SECOND: f64 = 0.25 * MIB;
/// Behind a relay only the FIN waits, which delays nobody, so a far slower reader is allowed for.
const RELAY_BYTES_PER_SECOND: f64 = MIB / 32.0;
const NOISE: Duration = Duration::from_millis(100);
/// Shorter waits than this come from a busy machine as well as from a slow reader.
const SLOW_STEP: Duration = Duration::from_millis(750);
/// Enough for a reader of 0.7 MB/s.
const USUAL_REST: Duration = Duration::from_secs(6);
const MIN_ASK: Duration = Duration::from_secs(1);
const MAX_ASK: Duration = Duration::from_secs(600);
/// The rest is a guess, and unlike the wait for an echo it delays a reader that already has everything.
/// This keeps the delay under 15 s.
const MAX_REST: Duration = Duration::from_secs(14);

#[derive(Clone, Copy, PartialEq, Eq)]
enum DeliveryPhase {
    Unused,
    Asking { echoes_left: usize, since: Instant, first_echo: Option<Instant>, until: Instant },
    Resting { until: Instant },
    Released,
}

pub struct DeliveryWait {
    via: Via,
    websocket: bool,
    pub client_pings: bool,
    cut: bool,
    /// The client gets at least this long to answer.
    patience: Duration,
    phase: DeliveryPhase,
    /// The latest output, and how long it has waited for the client.
    recent: u64,
    waited: Duration,
    /// The longest of those waits. Unlike the average pace, it is not flattered by what buffers swallowed.
    step: Duration,
    /// When the current wait began, and how far it has been added up.
    blocked: Option<(Instant, Instant)>,
    /// When bulk output last passed or waited, and how much has passed since.
    last_bulk: Option<Instant>,
    since_bulk: u64,
}

impl DeliveryWait {
    pub fn new(via: Via, dialect: Dialect, patience: Option<Duration>) -> Self {
        Self {
            via,
            websocket: dialect.protocol == Protocol::WebSocket,
            client_pings: false,
            cut: false,
            patience: patience.unwrap_or(Duration::MAX),
            phase: DeliveryPhase::Unused,
            recent: 0,
            waited: Duration::ZERO,
            step: Duration::ZERO,
            blocked: None,
            last_bulk: None,
            since_bulk: 0,
        }
    }

    pub fn output(&mut self, bytes: u64) {
        self.since_bulk += bytes;
        self.recent += bytes;
        if self.recent > RECENT_OUTPUT {
            self.recent /= 2;
            self.waited /= 2;
            self.step /= 2;
        }
    }

    pub fn update(&mut self, situation: &Situation) {
        let Situation { input, output, parsed, now, .. } = *situation;
        self.client_pings |= situation.websocket_pings == WebSocketPings::Seen;
        self.since_bulk += if output.flow.waits() { RELAY_MIN_BYTES } else { 0 };
        self.count_wait(output.full_since, now);
        // A client that has left echoes nothing, and sends nothing that could draw a RST.
        let left = input.source != Source::Open || input.said_goodbye;
        if left || !parsed || self.deadline().is_some_and(|until| now >= until) {
            self.phase = DeliveryPhase::Released;
        }
    }

    fn count_wait(&mut self, output_full_since: Option<Instant>, now: Instant) {
        if self.phase == DeliveryPhase::Unused {
            if self.since_bulk >= RELAY_MIN_BYTES || self.blocked.is_some() {
                (self.last_bulk, self.since_bulk) = (Some(now), 0);
            }
            let (began, counted) = self.blocked.unwrap_or((now, now));
            self.waited += now - counted;
            self.step = self.step.max(now - began);
            self.blocked = output_full_since.map(|since| (since, now));
        }
    }

    /// The session's end has come, so the client is pinged ahead of it. The client has sent `input` bytes.
    pub fn begin(&mut self, input: u64, now: Instant, peers: &mut impl Inject) {
        if self.phase != DeliveryPhase::Unused {
            return;
        }
        self.count_wait(None, now);
        let pings = match self.via {
            Via::Relay if self.recent.max(input) >= RELAY_MIN_BYTES => 1,
            Via::Translator if self.recent >= TRANSLATOR_MIN_OUTPUT => TRANSLATOR_PINGS,
            Via::Direct | Via::Relay | Via::Translator => 0,
        };
        let (patience, pace) = match self.via {
            Via::Translator => (self.patience.min(MAX_REST), SLOW_BYTES_PER_SECOND),
            Via::Direct | Via::Relay => (self.patience, RELAY_BYTES_PER_SECOND),
        };
        let unseen = Duration::from_secs_f64(self.recent as f64 / pace);
        let limit = self.time_to_read(LEFT_BEFORE_ECHO).max(unseen).max(patience).clamp(MIN_ASK, MAX_ASK);
        let silently = self.websocket && !self.client_pings;
        let sent =
            (0..pings).filter(|token| silently || peers.inject(OwnFrame::Ping(Side::Client, *token))).count();
        self.phase = match sent {
            0 => DeliveryPhase::Released,
            1.. => {
                DeliveryPhase::Asking { echoes_left: sent, since: now, first_echo: None, until: now + limit }
            }
        };
    }

    pub fn echoed(&mut self, now: Instant) {
        let DeliveryPhase::Asking { echoes_left, since, first_echo, .. } = &mut self.phase else { return };
        *echoes_left -= 1;
        // The last echo trails the first by the time that stdout's queue took to empty, about one step.
        self.step = self.step.max(now - *first_echo.get_or_insert(now));
        if *echoes_left > 0 {
            return;
        }
        let (asked, quiet) = (now - *since, *since - self.last_bulk.unwrap_or(*since));
        self.waited += asked;
        // Since the last bulk, the translator has had time to drain its receive buffer and then its send buffer.
        let rest = self.rest(asked);
        let rest = if asked < NOISE { rest.min((rest * 2).saturating_sub(quiet)) } else { rest };
        self.phase = match self.via {
            Via::Translator if !rest.is_zero() => DeliveryPhase::Resting { until: now + rest },
            Via::Direct | Via::Relay | Via::Translator => DeliveryPhase::Released,
        };
    }

    /// The session has been cut. Its user must not wait for the status, but the FIN delays nobody.
    pub fn hurry(&mut self, now: Instant) {
        self.cut = true;
        if self.via == Via::Translator || self.deadline().is_some_and(|until| now >= until) {
            self.phase = DeliveryPhase::Released;
        }
    }

    pub fn withheld(&self) -> Withheld {
        match self.via {
            _ if matches!(self.phase, DeliveryPhase::Unused | DeliveryPhase::Released) => Withheld::Nothing,
            Via::Translator => Withheld::StatusAndFin,
            Via::Direct | Via::Relay => Withheld::Fin,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            DeliveryPhase::Asking { .. } if self.via == Via::Relay && self.client_pings && !self.cut => None,
            DeliveryPhase::Asking { until, .. } | DeliveryPhase::Resting { until } => Some(until),
            DeliveryPhase::Unused | DeliveryPhase::Released => None,
        }
    }

    /// How long the translator's send buffer may need to drain. Each estimate is blind in some
    /// cases, and resting too long costs only time, so the longest wins.
    fn rest(&self, asked: Duration) -> Duration {
        if asked < NOISE && self.step < SLOW_STEP {
            return Duration::ZERO;
        }
        // The wait for the echoes lasted at least one step, but perhaps many.
        let by_echo = (asked * 3).min(USUAL_REST);
        let longest = (self.step * STEPS_AFTER_ECHO).max(by_echo).max(self.time_to_read(LEFT_AFTER_ECHO));
        // Prompt echoes show that an earlier wait was a pause, not the reader's pace.
        longest.min(USUAL_REST + asked * 4).min(MAX_REST)
    }

    /// Zero for a reader that has been fast.
    fn time_to_read(&self, bytes: f64) -> Duration {
        let recent = self.recent as f64;
        if self.waited < NOISE || recent / self.waited.as_secs_f64() > FAST_BYTES_PER_SECOND {
            return Duration::ZERO;
        }
        self.waited.min(MAX_ASK).mul_f64(bytes / (recent - SWALLOWED).max(2.0 * MIB))
    }
}
