//! What a session's task shares with the rest of the process. Its sockets are not among it.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::engine::Progress;
use crate::model::{Reason, Tag, Verdict, lock};
use crate::policy::Rule;

pub struct Mailbox(Mutex<Contents>);

struct Contents {
    progress: Progress,
    /// The rule that the session has taken up.
    rule: Option<Arc<Rule>>,
    /// `None` while nobody looks for its command's process.
    finding: Option<Finding>,
    verdict: Option<Verdict>,
    news: News,
    waker: Waker,
}

/// How the search for a command's process stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Pending,
    Found,
    Failed,
}

/// What others have to tell the session.
#[derive(Default)]
pub(super) struct News {
    /// An order to end, which stays.
    pub order: Option<Reason>,
    /// Its rule from now on, which may be none.
    pub rule: Option<Option<Arc<Rule>>>,
    /// An operator wants its command hung up.
    pub hang_up: bool,
    pub tag: Option<Tag>,
    pub shutdown_in: Option<Duration>,
}

impl Mailbox {
    pub fn new(opened: Instant, rule: Option<Arc<Rule>>) -> Self {
        let progress = Progress::opening(opened);
        let news = News { rule: Some(rule.clone()), ..News::default() };
        Self(Mutex::new(Contents {
            progress,
            rule,
            finding: None,
            verdict: None,
            news,
            waker: Waker::noop().clone(),
        }))
    }

    pub fn tag(&self, tag: Tag) {
        let mut contents = lock(&self.0);
        contents.news.tag = Some(tag);
        contents.waker.wake_by_ref();
    }

    pub fn set_finding(&self, finding: Finding) {
        let mut contents = lock(&self.0);
        if contents.finding.replace(finding) != Some(finding) {
            contents.waker.wake_by_ref();
        }
    }

    pub fn search_dropped(&self) {
        lock(&self.0).finding = None;
        self.tag(Tag::Remove);
    }

    pub(super) fn finding(&self) -> Option<Finding> {
        lock(&self.0).finding
    }

    pub(super) fn set_verdict(&self, verdict: Verdict) {
        lock(&self.0).verdict = Some(verdict);
    }

    pub(super) fn verdict(&self) -> Option<Verdict> {
        lock(&self.0).verdict.clone()
    }

    pub(super) fn ask_to_hang_up(&self) {
        let mut contents = lock(&self.0);
        contents.news.hang_up = true;
        contents.finding.get_or_insert(Finding::Pending);
        contents.waker.wake_by_ref();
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

    pub(super) fn rule_name(&self) -> Option<String> {
        lock(&self.0).rule.as_ref().map(|rule| rule.name.clone())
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
