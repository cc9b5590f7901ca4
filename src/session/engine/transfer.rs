//! One turn's reading and writing: what is read from whom, and what is held back.

use std::task::Context;
use std::time::Instant;

use super::endpoint::Want;
use super::half::{Flow, Holding, Source};
use super::leg::Leg;
use super::report::Notice;
use super::{Engine, Input};
use crate::wire::codec::Side;

/// Output read ahead to free a runtime that a marker has wedged, and the most that is read behind a held status.
const MAX_OUTPUT_AHEAD: usize = 16 << 20;
/// Output dropped for a client that has gone, since the runtime last took input. A process that only
/// writes must not keep us busy until the deadline.
const MAX_DISCARDED: u64 = 64 << 20;

impl<L: Leg> Engine<L> {
    pub(super) fn transfer(&mut self, cx: &mut Context<'_>, now: Instant) {
        self.parting = self.parting.take().and_then(|parting| parting.poll(cx, now)).map(Box::new);
        let tight = self.account.is_tight();
        self.client.fit_room(&mut self.upstream, tight);
        self.upstream.fit_room(&mut self.client, tight);
        self.client.flush(cx, now);
        self.upstream.flush(cx, now);
        self.update_pacer_and_hold(now);

        // Output first, since its echoes let input through.
        self.read(Side::Upstream, self.wanted_output(tight, now), cx, now);
        self.forward_output(now);
        self.client.flush(cx, now);
        self.update_pacer_and_hold(now);

        self.read(Side::Client, self.wanted_input(), cx, now);
        self.forward_input(now);
        self.send_tag();
        self.upstream.flush(cx, now);
        self.client.flush(cx, now);
        self.update_pacer_and_hold(now);
    }

    fn read(&mut self, side: Side, want: Want, cx: &mut Context<'_>, now: Instant) {
        if let Err(error) = self.endpoint(side).read(cx, want) {
            if side == Side::Client {
                // What came ahead of the bad frame is good.
                self.forward_input(now);
            } else {
                self.forward_output(now);
            }
            self.refuse(side, error, now);
        }
    }

    fn wanted_output(&self, tight: bool, now: Instant) -> Want {
        let wedged = || self.upstream.outlet.flow().waits() && self.pacer.may_have_wedged(now);
        let has_room = match self.hold.holding() {
            Holding::StatusAndFin => self.upstream.inbox.bytes().len() < MAX_OUTPUT_AHEAD,
            _ if self.counts.discarded > MAX_DISCARDED => self.upstream.source() != Source::Open,
            _ if !self.client.outlet.is_full() => true,
            _ => !tight && wedged() && self.client.backlog() < MAX_OUTPUT_AHEAD,
        };
        if has_room { Want::Frames } else { Want::Nothing }
    }

    fn wanted_input(&self) -> Want {
        match self.lookahead.room(self.client.read_ahead()) {
            _ if self.input == Input::Passing && !self.upstream.outlet.is_full() => Want::Frames,
            0 => Want::Nothing,
            room => Want::Ahead(room),
        }
    }

    fn update_pacer_and_hold(&mut self, now: Instant) {
        let output_blocked = self.client.outlet.is_full();
        let input_held = self.input == Input::Held && self.upstream.outlet.flow() != Flow::Gone;
        if let Some(suspension) = self.pacer.update(output_blocked, input_held, now) {
            self.notices.push(Notice::Suspended(suspension));
        }
        self.hold.update(output_blocked, now);
        // A client that has left echoes nothing, and sends nothing that could draw a reset.
        if self.client.source() != Source::Open || self.client.said_goodbye {
            self.hold.release();
        }
    }
}
