//! One session, for whoever ends it and wants to know what became of its command.

use std::sync::Arc;

use super::mailbox::Finding;
use super::registry::Entry;
use super::registry::Registry;
use crate::model::{Kind, Reason, Verdict};

/// It stays valid after the session has closed.
pub struct Handle(Arc<Entry>);

impl Registry {
    pub fn handles(&self, chosen: impl Fn(u64) -> bool) -> Vec<Handle> {
        self.entries().into_iter().filter(|entry| chosen(entry.id)).map(Handle).collect()
    }
}

impl Handle {
    pub fn id(&self) -> u64 {
        self.0.id
    }

    pub fn kind(&self) -> Kind {
        self.0.about.target.kind
    }

    /// Has its command hung up when it ends, whatever its rule says.
    pub fn ask_to_hang_up(&self) {
        self.0.mailbox.ask_to_hang_up();
    }

    /// Whether the search for its process is under way.
    pub fn is_searching(&self) -> bool {
        self.0.mailbox.finding() == Some(Finding::Pending) && self.verdict().is_none()
    }

    pub fn end(&self, reason: Reason) {
        self.0.mailbox.order(reason);
    }

    /// What became of an exec's command, once that is known.
    pub fn verdict(&self) -> Option<Verdict> {
        self.0.mailbox.verdict()
    }
}
