//! An exec's command, as the session and the thread that signals processes share it.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use super::engine::Abandonment;
use super::mailbox::Mailbox;
use crate::model::{About, Fate, Verdict};
use crate::telemetry::{Audit, audit, catalog};

/// The queue needs no limit of its own: a session adds to it once for each change of its rule, and at its end.
#[derive(Clone)]
pub struct Signaller {
    pub orders: Sender<Order>,
    /// `--observe`: rules send no tag and no signal.
    pub observes: bool,
}

pub enum Order {
    /// Identify this command's process.
    Find(Command),
    Forget(u64),
    /// Follows a [`Order::Find`] for the same session.
    HangUp(u64, Abandonment),
    /// No session is left. End when their commands have been seen to.
    Settle,
}

#[derive(Clone)]
pub struct Command {
    pub session: u64,
    pub about: Arc<About>,
    /// Its process cannot have started before this.
    pub requested_at: Instant,
    pub mailbox: Arc<Mailbox>,
    pub(super) protocol: &'static str,
    pub(super) audit: Audit,
}

impl Command {
    /// Records what became of an abandoned command. `pid` is its process, if that was identified.
    pub fn conclude(&self, verdict: Verdict, pid: Option<u32>) {
        let (outcome, why) = (verdict.fate.label(), verdict.why_it_may_run_on());
        catalog::ABANDONED_COMMANDS.counter([outcome]).increment(1);
        // For a command that is kept, the close line has said all that there is to say.
        if verdict.fate != Fate::Kept {
            let (session, pod) = (self.session, &self.about.target.pod);
            tracing::info!(session, pod, outcome, pid, why, "a session has abandoned its command");
            let rule = self.mailbox.rule_name();
            let event = audit::Event::Abandoned { id: session, rule, outcome, pid, why };
            self.audit.write(&self.about, self.protocol, event);
        }
        self.mailbox.set_verdict(verdict);
    }
}
