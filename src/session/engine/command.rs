//! The engine's part in hanging up a command: tagging its terminal, and how it leaves the runtime.

use super::ending::Finale;
use super::endpoint::Framing;
use super::leg::Leg;
use super::report::Abandonment;
use super::{Engine, Purpose};
use crate::model::{Reason, Tag};

/// What is to happen to the command if the session ends first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Keep,
    /// Its terminal has yet to be found. Until then the runtime is not told that the client has left,
    /// since it takes no tag after that.
    Tag,
    /// Its process is known, and will be signalled. The runtime must leave it alone, since containerd 2
    /// would kill it before it has read its input, and leave its children running.
    Signal,
    /// It should stop, but its process is not known. containerd 2 kills it if the connection just closes.
    LeaveToRuntime,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tagging {
    Untagged,
    ToSend(Tag),
    Tagged,
}

impl<L: Leg> Engine<L> {
    pub fn set_plan(&mut self, plan: Plan) {
        self.plan = plan;
    }

    /// Takes effect as soon as a size of ours fits between the client's frames.
    pub fn tag(&mut self, tag: Tag) {
        if (self.tagging, tag) != (Tagging::Untagged, Tag::Remove) {
            self.tagging = Tagging::ToSend(tag);
        }
    }

    pub(super) fn awaits_tag(&self) -> bool {
        self.plan == Plan::Tag && self.ending.awaits_finale()
    }

    pub(super) fn send_tag(&mut self) {
        let Tagging::ToSend(tag) = self.tagging else { return };
        let parsed = self.client.at_boundary() && self.upstream.framing != Framing::Opaque;
        let open = self.ending.awaits_finale() && !self.goodbye_sent && !self.upstream.outlet.is_full();
        if let Some(frame) = self.codec.resize(tag).filter(|_| parsed && open) {
            self.upstream.send(&frame);
            self.tagging = if tag == Tag::Remove { Tagging::Untagged } else { Tagging::Tagged };
        }
    }

    /// Whether the runtime is sent a goodbye for a client that left without one.
    pub(super) fn says_goodbye_for_client(&self) -> bool {
        // Kubernetes' own translators leave with a GOAWAY.
        let translated = self.dialect.translates_channels();
        match self.plan {
            Plan::Keep => translated,
            Plan::Tag | Plan::Signal => translated || (self.ending.awaits_finale() && self.goodbye_fits()),
            Plan::LeaveToRuntime => translated && self.counts.bytes_in > 0,
        }
    }

    /// Whether a goodbye would keep containerd 2 from killing the command for our cut, and should.
    pub(super) fn spares_the_command(&self) -> bool {
        let running = self.purpose != Purpose::Other && self.ending.awaits_finale() && self.codec.opened();
        running && self.plan != Plan::LeaveToRuntime && self.goodbye_fits()
    }

    fn goodbye_fits(&self) -> bool {
        self.client.at_boundary() && !self.goodbye_sent && !self.dialect.kubelet_may_translate()
    }

    /// `None` if the command has ended, or was never started.
    pub(super) fn abandonment(&self) -> Option<Abandonment> {
        if self.ending.finale() == Finale::Over || !self.codec.opened() {
            return None;
        }
        // A cut is meant to stop the work, unless it only ends the wait for a client that has gone.
        let cut = self.ending.cut().map(|cut| cut.reason);
        let waits = matches!(cut, None | Some(Reason::HalfCloseTimeout));
        Some(if waits && self.counts.bytes_in > 0 { Abandonment::AfterInput } else { Abandonment::AtOnce })
    }
}
