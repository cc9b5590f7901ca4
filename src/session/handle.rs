//! What a session's task shares with the rest of the process. The sockets are not among it.

use std::collections::VecDeque;
use std::mem::discriminant;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Instant;

use super::engine::{Control, Progress};
use crate::model::{About, Guard, KillNote, Reason, lock};
use crate::policy::Rule;
use crate::wire::dialect::Dialect;

/// How the upgrade went.
#[derive(Clone, Copy, Debug)]
pub struct Handshake {
    pub dialect: Dialect,
    pub guard: Guard,
    /// The command's process cannot have started before this.
    pub requested_at: Instant,
}

/// A handle stays valid after its session has closed.
pub struct Handle {
    pub id: u64,
    pub about: Arc<About>,
    pub handshake: Handshake,
    pub opened: Instant,
    mailbox: Mutex<Mailbox>,
}

struct Mailbox {
    progress: Progress,
    /// The rule that the session has taken up.
    rule: Option<Arc<Rule>>,
    /// One of each kind at most.
    controls: VecDeque<Control>,
    /// The reason of the first [`Control::End`].
    ended_for: Option<Reason>,
    kill_note: Option<Arc<KillNote>>,
    waker: Waker,
}

impl Handle {
    pub(super) fn new(id: u64, about: Arc<About>, handshake: Handshake, rule: Option<Arc<Rule>>) -> Self {
        let (opened, waker) = (Instant::now(), Waker::noop().clone());
        let progress = Progress::opening(opened);
        let mailbox = Mutex::new(Mailbox {
            progress,
            rule,
            controls: VecDeque::new(),
            ended_for: None,
            kill_note: None,
            waker,
        });
        Self { id, about, handshake, opened, mailbox }
    }

    /// Replaces a control of the same kind that the session has not taken yet. The first reason to end stands.
    pub fn send(&self, mut control: Control) {
        let mut mailbox = lock(&self.mailbox);
        if let Control::End(reason) = &mut control {
            *reason = *mailbox.ended_for.get_or_insert(*reason);
        }
        match mailbox.controls.iter_mut().find(|waiting| discriminant(*waiting) == discriminant(&control)) {
            Some(waiting) => *waiting = control,
            None => mailbox.controls.push_back(control),
        }
        mailbox.waker.wake_by_ref();
    }

    /// The first kill's note stands.
    pub fn kill(&self, note: &Arc<KillNote>) {
        let reason = lock(&self.mailbox).kill_note.get_or_insert_with(|| note.clone()).kill_reason.clone();
        if let Some(reason) = reason {
            self.send(Control::KillReason(reason.into()));
        }
        self.send(Control::End(Reason::Killed));
    }

    pub fn kill_note(&self) -> Option<KillNote> {
        lock(&self.mailbox).kill_note.as_deref().cloned()
    }

    /// A later control wakes `waker`.
    pub(super) fn next_control(&self, waker: &Waker) -> Option<Control> {
        let mut mailbox = lock(&self.mailbox);
        mailbox.waker.clone_from(waker);
        mailbox.controls.pop_front()
    }

    pub(super) fn ended_for(&self) -> Option<Reason> {
        lock(&self.mailbox).ended_for
    }

    pub(super) fn rule(&self) -> Option<Arc<Rule>> {
        lock(&self.mailbox).rule.clone()
    }

    pub fn rule_name(&self) -> Option<String> {
        self.rule().map(|rule| rule.name.clone())
    }

    pub(super) fn set_rule(&self, rule: Option<Arc<Rule>>) {
        lock(&self.mailbox).rule = rule;
    }

    pub fn progress(&self) -> Progress {
        lock(&self.mailbox).progress
    }

    /// Returns the previous progress.
    pub(super) fn set_progress(&self, progress: Progress) -> Progress {
        std::mem::replace(&mut lock(&self.mailbox).progress, progress)
    }
}
