//! Decides how much each pump reads, and whether each frame passes, waits or is dropped.
//!
//! The gate owns the features that can make a frame wait. A frame that is held is asked about again in every turn.

use std::time::Instant;

use super::delivery::DeliveryWait;
use super::endpoint::Want;
use super::leg::Leg;
use super::messages::Event;
use super::own_frame::{Inject, OwnFrame};
use super::pacer::{KEEPALIVE_TOKEN, Pacer};
use super::peers::Peers;
use super::read_ahead::ReadAhead;
use super::settings::Settings;
use super::situation::{CommandEnd, Flow, Situation, Source, Withheld};
use super::tagger::Tagger;
use crate::model::{Guard, Protocol, Target, Via};
use crate::wire::codec::{Meaning, Side, Unit};
use crate::wire::dialect::Dialect;

/// The most output that is read behind a held status, or to free a runtime that cannot write the echo of a PING.
const MAX_OUTPUT_AHEAD: usize = 16 << 20;
/// The most output that is dropped for a client that has gone, unless the runtime takes input meanwhile. A
/// process that only writes must not keep us busy until the deadline.
const MAX_DISCARDED: u64 = 64 << 20;

/// A frame with SPDY headers can inflate to 64 KiB. So that other sessions get their turn, a pump passes only this
/// many of the client's control frames at a time.
const CONTROL_FRAMES_PER_RUN: u8 = 32;

pub enum Ruling {
    Pass,
    Hold(HoldReason),
    Drop,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HoldReason {
    /// The runtime has not confirmed enough of the earlier input.
    Pacing,
    /// This input would stop the runtime from taking a tag for the terminal.
    Tagging,
    /// The status waits until a slow reader has its output.
    Delivery,
    /// The pump has passed [`CONTROL_FRAMES_PER_RUN`], and goes on in its next run.
    Fairness,
}

pub struct Gate {
    pub pacer: Pacer,
    pub tagger: Tagger,
    pub delivery: DeliveryWait,
    /// Why the next frame from each [`Side`] waits.
    held: [Option<HoldReason>; 2],
    control_frames: u8,
    withhold_resets: bool,
    /// [`OwnFrame::StatusOpening`] is still to be sent.
    status_to_open: bool,
}

impl Gate {
    pub fn new(settings: &Settings, target: &Target, dialect: Dialect, via: Via, guard: Guard) -> Self {
        // Only client-go speaks SPDY to an apiserver. A program that dials the kubelet may be anything.
        let client_go =
            target.kind.runs_command() && dialect.protocol == Protocol::Spdy && via != Via::Direct;
        Self {
            pacer: Pacer::new(guard == Guard::Pacer),
            tagger: Tagger::new(target.tty),
            delivery: DeliveryWait::new(via, dialect, settings.half_close),
            held: [None; 2],
            control_frames: 0,
            withhold_resets: settings.withhold_resets,
            status_to_open: settings.require_status && client_go && !target.resumable_copy,
        }
    }

    pub fn want_input<L: Leg>(&self, peers: &Peers<L>, read_ahead: &ReadAhead) -> Want {
        if !self.holds(Side::Client) && !peers.upstream.outbox.is_full() {
            return Want::Frames;
        }
        match read_ahead.room(peers.client.read_ahead()) {
            0 => Want::Nothing,
            room => Want::Ahead(room),
        }
    }

    pub fn want_output<L: Leg>(&self, peers: &Peers<L>, tight: bool, now: Instant) -> Want {
        let Peers { client, upstream, .. } = peers;
        let has_room = if self.delivery.withheld() == Withheld::StatusAndFin {
            upstream.inbox.unread().len() < MAX_OUTPUT_AHEAD
        } else if peers.activity.discarded > MAX_DISCARDED {
            upstream.source() != Source::Open
        } else if let Some(since) = client.outbox.full_since() {
            let wedged =
                upstream.outbox.flow().waits() && self.pacer.wedged_at(since).is_some_and(|at| at <= now);
            wedged && !tight && client.backlog() < MAX_OUTPUT_AHEAD
        } else {
            true
        };
        if has_room { Want::Frames } else { Want::Nothing }
    }

    /// Rules on the frame that is next in the inbox of `from`.
    pub fn admit<L: Leg>(
        &mut self,
        from: Side,
        unit: Unit,
        peers: &mut Peers<L>,
        events: &mut Vec<Event>,
        now: Instant,
    ) -> Ruling {
        match from {
            Side::Client => self.admit_input(unit, peers, now),
            Side::Upstream => self.admit_output(unit, peers, events, now),
        }
    }

    fn admit_input<L: Leg>(&mut self, unit: Unit, peers: &mut Peers<L>, now: Instant) -> Ruling {
        self.delivery.client_pings |= unit.meaning == Meaning::Ping;
        let ends_resizing = match unit.meaning {
            // We answer it, since a PING that meets a closing runtime draws a RST, which discards unsent output.
            Meaning::Ping if peers.inject(OwnFrame::Pong) => return Ruling::Drop,
            Meaning::Echo(_) => {
                self.delivery.echoed(now);
                return Ruling::Drop;
            }
            Meaning::Goodbye => true,
            Meaning::Other if self.control_frames == CONTROL_FRAMES_PER_RUN => {
                return Ruling::Hold(HoldReason::Fairness);
            }
            Meaning::Other => peers.codec.ends_resizing(peers.client.inbox.unread()),
            Meaning::Payload(_) | Meaning::Status | Meaning::Ping | Meaning::ConnectionReset(_) => false,
        };
        let output_full = peers.client.outbox.is_full();
        if !peers.upstream.outbox.is_open() {
            // With upstream gone, input is still read for its PINGs and echoes. The rest goes nowhere.
            Ruling::Pass
        } else if unit.meaning == Meaning::Goodbye && !self.pacer.settled() {
            Ruling::Hold(HoldReason::Pacing)
        } else if ends_resizing && self.tagger.awaits_tag(peers.command_end) {
            Ruling::Hold(HoldReason::Tagging)
        } else if !self.pacer.admit(unit.len, output_full, peers) {
            Ruling::Hold(HoldReason::Pacing)
        } else {
            Ruling::Pass
        }
    }

    fn admit_output<L: Leg>(
        &mut self,
        unit: Unit,
        peers: &mut Peers<L>,
        events: &mut Vec<Event>,
        now: Instant,
    ) -> Ruling {
        match unit.meaning {
            Meaning::Echo(token) => {
                peers.activity.keepalive_echoes += u64::from(token == KEEPALIVE_TOKEN);
                if self.pacer.echoed(token) {
                    peers.activity.input_moved(now);
                }
                Ruling::Drop
            }
            Meaning::ConnectionReset(stream) if self.withhold_resets => {
                // kubectl keeps the local connection open until its error stream has ended.
                peers.inject(OwnFrame::EndOfStream(stream));
                events.push(Event::ResetWithheld);
                Ruling::Drop
            }
            // A version 5 client would take this for success. It gets our failure when upstream closes.
            Meaning::Goodbye if peers.codec.dialect.translates_channels() && peers.awaits_status() => {
                Ruling::Drop
            }
            Meaning::Status | Meaning::Goodbye => {
                // Before version 4, a command that succeeds has no status.
                let proves_nothing = unit.meaning == Meaning::Goodbye
                    && (peers.goodbye_sent || peers.codec.dialect.has_json_status());
                peers.command_end = match peers.command_end {
                    CommandEnd::Awaited | CommandEnd::OnlyGoodbye if proves_nothing => {
                        CommandEnd::OnlyGoodbye
                    }
                    CommandEnd::Awaited | CommandEnd::OnlyGoodbye | CommandEnd::Reported => {
                        CommandEnd::Reported
                    }
                };
                self.delivery.begin(peers.activity.bytes_in, now, peers);
                match self.delivery.withheld() {
                    Withheld::StatusAndFin => Ruling::Hold(HoldReason::Delivery),
                    Withheld::Fin | Withheld::Nothing => Ruling::Pass,
                }
            }
            Meaning::Payload(_) | Meaning::Ping | Meaning::ConnectionReset(_) | Meaning::Other => {
                Ruling::Pass
            }
        }
    }

    /// Rules on the end of what `from` has sent, and on the start of a frame that may be left before that end.
    pub fn admit_end<L: Leg>(&self, from: Side, peers: &Peers<L>) -> Ruling {
        match from {
            Side::Client if peers.upstream.outbox.is_open() && !self.pacer.settled() => {
                Ruling::Hold(HoldReason::Pacing)
            }
            // A runtime acts on the counts in a SPDY frame before it has the whole frame, which it never delivers.
            Side::Client if peers.codec.dialect.carries_spdy() => Ruling::Drop,
            Side::Client => Ruling::Pass,
            // Our failure status needs a frame boundary.
            Side::Upstream => Ruling::Drop,
        }
    }

    /// Whether the rest of a direction is relayed unread after a malformed frame, since its peers may know the
    /// protocol better than we do. A client's malformed SPDY can make a runtime allocate gigabytes, and what we cannot
    /// read we cannot translate.
    pub fn relays_unread<L: Leg>(&self, from: Side, peers: &Peers<L>) -> bool {
        match from {
            Side::Client => !peers.codec.dialect.carries_spdy(),
            Side::Upstream => !peers.codec.dialect.translates_channels(),
        }
    }

    /// `unit` is a frame that has passed, or a piece of a long one.
    pub fn passed<L: Leg>(&mut self, from: Side, unit: Unit, peers: &mut Peers<L>) {
        if from == Side::Client {
            self.pacer.passed(unit);
            self.control_frames += u8::from(unit.meaning == Meaning::Other);
        } else if let Meaning::Payload(len) = unit.meaning {
            self.delivery.output(len as u64);
        } else if self.status_to_open && unit.meaning == Meaning::Other && peers.awaits_status() {
            // This succeeds right behind the SYN_REPLY that opens the last stream.
            self.status_to_open = !peers.inject(OwnFrame::StatusOpening);
        }
    }

    /// Records where a pump has stopped. Returns whether that has changed.
    pub fn set_held(&mut self, from: Side, held: Option<HoldReason>) -> bool {
        self.control_frames = 0;
        std::mem::replace(&mut self.held[from as usize], held) != held
    }

    pub fn holds(&self, from: Side) -> bool {
        self.held[from as usize].is_some()
    }

    /// A status that has just been released still counts, until the pump has passed it on.
    pub fn withheld(&self) -> Withheld {
        if self.holds(Side::Upstream) { Withheld::StatusAndFin } else { self.delivery.withheld() }
    }

    pub fn update(&mut self, situation: &Situation, peers: &mut impl Inject, events: &mut Vec<Event>) {
        self.tagger.update(situation, peers);
        self.delivery.update(situation);
        events.extend(
            self.pacer.update(situation, self.is_pacing(situation), peers).map(Event::PacingSuspended),
        );
    }

    pub fn deadline(&self, situation: &Situation) -> Option<Instant> {
        let pacer = self.pacer.deadline(situation, self.is_pacing(situation));
        [pacer, self.delivery.deadline()].into_iter().flatten().min()
    }

    fn is_pacing(&self, situation: &Situation) -> bool {
        self.held[Side::Client as usize] == Some(HoldReason::Pacing) && situation.input.flow != Flow::Gone
    }
}
