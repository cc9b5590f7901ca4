//! What a session's task shares with the rest of the process. Its sockets are not among it.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::engine::Progress;
use crate::model::{Reason, Sighting, lock};
use crate::policy::Rule;

pub struct Mailbox(Mutex<Contents>);

struct Contents {
    progress: Progress,
    /// The rule that the session has taken up.
    rule: Option<Arc<Rule>>,
    news: News,
    waker: Waker,
}

/// What others have to tell the session.
#[derive(Default)]
pub(super) struct News {
    /// An order to end, which stays.
    pub order: Option<Reason>,
    /// Its rule from now on, which may be none.
    pub rule: Option<Option<Arc<Rule>>>,
    pub sighting: Option<Sighting>,
    pub runtime_read: Option<Instant>,
    pub shutdown_in: Option<Duration>,
}

impl Mailbox {
    pub fn new(opened: Instant, rule: Option<Arc<Rule>>) -> Self {
        let progress = Progress::opening(opened);
        let news = News { rule: Some(rule.clone()), ..News::default() };
        Self(Mutex::new(Contents { progress, rule, news, waker: Waker::noop().clone() }))
    }

    pub fn sighted(&self, sighting: Sighting) {
        let mut contents = lock(&self.0);
        contents.news.sighting = Some(sighting);
        contents.waker.wake_by_ref();
    }

    /// This only puts deadlines off, so it can wait for the session's next turn.
    pub fn runtime_read(&self, at: Instant) {
        lock(&self.0).news.runtime_read = Some(at);
    }

    pub(super) fn order(&self, reason: Reason) {
        let mut contents = lock(&self.0);
        contents.news.order.get_or_insert(reason);
        contents.waker.wake_by_ref();
    }

    pub(super) fn offer_rule(&self, rule: Option<Arc<Rule>>) {
        let mut contents = lock(&self.0);
        contents.news.rule = Some(rule);
        contents.waker.wake_by_ref();
    }

    pub(super) fn took_rule(&self, rule: Option<Arc<Rule>>) {
        lock(&self.0).rule = rule;
    }

    pub(super) fn rule(&self) -> Option<Arc<Rule>> {
        lock(&self.0).rule.clone()
    }

    pub(super) fn warn_of_shutdown(&self, left: Duration) {
        let mut contents = lock(&self.0);
        contents.news.shutdown_in = Some(left);
        contents.waker.wake_by_ref();
    }

    /// Later news wakes `waker`.
    pub(super) fn collect(&self, waker: &Waker) -> News {
        let mut contents = lock(&self.0);
        contents.waker.clone_from(waker);
        let order = contents.news.order;
        std::mem::replace(&mut contents.news, News { order, ..News::default() })
    }

    pub(super) fn progress(&self) -> Progress {
        lock(&self.0).progress
    }

    /// Returns the progress so far.
    pub(super) fn report(&self, progress: Progress) -> Progress {
        std::mem::replace(&mut lock(&self.0).progress, progress)
    }
}
