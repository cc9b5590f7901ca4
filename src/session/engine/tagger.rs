//! Gives a terminal a window size of ours, the tag, by which its process can be found and later hung up.

use super::messages::Search;
use super::own_frame::{Inject, OwnFrame};
use super::situation::{CommandEnd, Situation};
use crate::model::Tag;

pub struct Tagger {
    pub search: Search,
    tty: bool,
    state: TagState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TagState {
    Untagged,
    ToSend(Tag),
    Tagged,
}

impl Tagger {
    pub fn new(tty: bool) -> Self {
        Self { search: Search::NotWanted, tty, state: TagState::Untagged }
    }

    /// Takes effect as soon as a size of ours fits between the client's frames.
    pub fn tag(&mut self, tag: Tag) {
        if (self.state, tag) != (TagState::Untagged, Tag::Remove) {
            self.state = TagState::ToSend(tag);
        }
    }

    /// Whether the runtime must not learn yet that the client has left, since it takes no tag after that.
    pub fn awaits_tag(&self, command_end: CommandEnd) -> bool {
        self.search == Search::Pending && self.tty && command_end == CommandEnd::Awaited
    }

    pub fn update(&mut self, situation: &Situation, peers: &mut impl Inject) {
        if let TagState::ToSend(tag) = self.state
            && situation.awaits_status()
            && peers.inject(OwnFrame::Resize(tag))
        {
            self.state = if tag == Tag::Remove { TagState::Untagged } else { TagState::Tagged };
        }
    }
}
