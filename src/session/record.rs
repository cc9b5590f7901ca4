//! A session's metrics, log lines and audit lines. Dropping it records the close, exactly once.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use metrics::Counter;

use super::command::Command;
use super::custody::Custody;
use super::engine::{Abandonment, Departure, Notice, Outcome, Plan, Policy, Progress, Start, Suspension};
use super::mailbox::News;
use super::registry::{Admission, Entry};
use crate::model::{Guard, Kind, Reason};
use crate::policy::Rule;
use crate::telemetry::{audit, catalog};
use crate::wire::dialect::Dialect;

/// How the upgrade went.
#[derive(Clone, Copy, Debug)]
pub struct Handshake {
    pub dialect: Dialect,
    pub guard: Guard,
    pub requested_at: Instant,
}

pub struct Record {
    entry: Arc<Entry>,
    handshake: Handshake,
    bytes_in: Counter,
    bytes_out: Counter,
    resets_withheld: u64,
    /// Only an exec has one.
    custody: Option<Box<Custody>>,
    outcome: Option<Outcome>,
    admission: Admission,
}

impl Record {
    pub fn open(admission: Admission, handshake: Handshake) -> Self {
        let protocol = handshake.dialect.protocol;
        let entry = admission.registry.insert(admission.about.clone(), handshake.dialect, handshake.guard);
        catalog::SESSIONS_OPENED.counter([entry.about.target.kind.label(), protocol.label()]).increment(1);
        catalog::UPGRADE_DURATION.histogram([]).record(entry.opened - handshake.requested_at);
        let event = audit::Event::Open { id: entry.id, rule: entry.mailbox.rule_name() };
        admission.registry.audit.write(&entry.about, protocol.label(), event);
        let [bytes_in, bytes_out] =
            ["in", "out"].map(|direction| catalog::SESSION_BYTES.counter([direction]));
        let signaller = admission.registry.signaller.get().filter(|_| entry.about.target.kind == Kind::Exec);
        let custody = signaller.map(|signaller| {
            let command = Command {
                session: entry.id,
                about: entry.about.clone(),
                requested_at: handshake.requested_at,
                mailbox: entry.mailbox.clone(),
                protocol: protocol.label(),
                audit: admission.registry.audit.clone(),
            };
            let mut custody = Box::new(Custody::new(command, signaller.clone()));
            // Its command may be running already, even if the client never takes our 101.
            custody.follow_rule(admission.registry.rule_of(&entry.about.target).as_deref());
            custody
        });
        Self { custody, entry, handshake, bytes_in, bytes_out, resets_withheld: 0, outcome: None, admission }
    }

    pub(super) fn start(&self, policy: Arc<Policy>) -> Start<'_> {
        let (about, registry) = (&self.entry.about, &self.admission.registry);
        Start {
            policy,
            target: &about.target,
            dialect: self.handshake.dialect,
            via: about.via,
            guard: self.handshake.guard,
            account: registry.budget.account(),
        }
    }

    /// Later news wakes `waker`.
    pub(super) fn news(&self, waker: &Waker) -> News {
        self.entry.mailbox.collect(waker)
    }

    pub(super) fn took_rule(&mut self, rule: Option<Arc<Rule>>) {
        if let Some(custody) = &mut self.custody {
            custody.follow_rule(rule.as_deref());
        }
        self.entry.mailbox.took_rule(rule);
    }

    pub(super) fn asked_to_hang_up(&mut self) {
        if let Some(custody) = &mut self.custody {
            custody.follow_operator();
        }
    }

    pub(super) fn plan(&self) -> Plan {
        self.custody.as_ref().map_or(Plan::Keep, |custody| custody.plan())
    }

    pub(super) fn update(&self, progress: Progress) {
        let before = self.entry.mailbox.report(progress);
        self.bytes_in.increment(progress.bytes_in - before.bytes_in);
        self.bytes_out.increment(progress.bytes_out - before.bytes_out);
    }

    pub(super) fn notice(&mut self, notice: Notice) {
        let (session, pod) = (self.entry.id, &self.entry.about.target.pod);
        match notice {
            Notice::Observed(reason) => {
                catalog::OBSERVED_CUTS.counter([reason.label()]).increment(1);
                tracing::info!(
                    session,
                    pod,
                    reason = reason.label(),
                    rule = self.entry.mailbox.rule_name(),
                    "without --observe this session would end now"
                );
            }
            Notice::Suspended(cause) => {
                let cause = match cause {
                    Suspension::OutputBlocked => "output_blocked",
                    Suspension::NoEcho => "no_echo",
                };
                catalog::PACING_SUSPENSIONS.counter([cause]).increment(1);
                tracing::debug!(session, pod, cause, "pacing is suspended");
            }
            Notice::Unparsed(error) => {
                catalog::UNPARSED_STREAMS.counter([]).increment(1);
                tracing::warn!(session, pod, %error, "relaying a stream unread");
            }
            Notice::Refused(error) => tracing::warn!(session, pod, %error, "ending a session"),
            Notice::ResetWithheld => {
                catalog::RESETS_WITHHELD.counter([]).increment(1);
                self.resets_withheld += 1;
            }
            Notice::Undecided => {
                catalog::UNDECIDED_STALLS.counter([]).increment(1);
                tracing::info!(
                    session,
                    pod,
                    "input is overdue, and there is no room to learn whether its client is alive"
                );
            }
            Notice::LeftUpstream(Departure { unguarded, abandonment }) => {
                if unguarded {
                    catalog::UNGUARDED_CLOSES.counter([]).increment(1);
                }
                self.left_upstream(abandonment);
            }
        }
    }

    fn left_upstream(&mut self, abandonment: Option<Abandonment>) {
        if let Some(custody) = self.custody.take() {
            custody.end(abandonment);
        }
    }

    pub(super) fn close(mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.left_upstream(Some(Abandonment::AtOnce));
        let Entry { id, about, dialect, guard, opened, mailbox } = &*self.entry;
        let (progress, order) = (mailbox.progress(), mailbox.collect(Waker::noop()).order);
        // With no outcome, the task panicked, the process is exiting, or the client left before our 101 reached it.
        let abrupt =
            if std::thread::panicking() { Reason::Panic } else { order.unwrap_or(Reason::ClientLost) };
        let outcome = self.outcome.unwrap_or(Outcome::unfinished(abrupt));
        let (kind, reason, duration) = (about.target.kind.label(), outcome.reason.label(), opened.elapsed());
        let registry = &self.admission.registry;
        registry.remove(*id);
        catalog::SESSIONS_CLOSED.counter([kind, reason]).increment(1);
        catalog::SESSION_DURATION.histogram([kind]).record(duration);
        if outcome.by_rule {
            catalog::POLICY_CUTS.counter([reason]).increment(1);
        }
        if outcome.failure_reported {
            catalog::FAILURES_REPORTED.counter([reason]).increment(1);
        }
        let event = audit::Event::Close {
            id: *id,
            rule: self.entry.mailbox.rule_name(),
            reason,
            exit_code: outcome.exit_code,
            failure_reported: outcome.failure_reported,
            process_may_be_running: about.target.kind.runs_command() && !outcome.command_ended,
            goodbye_sent: outcome.goodbye_sent,
            unclean: outcome.unclean,
            translated: dialect.translated,
            guard: guard.label(),
            resets_withheld: self.resets_withheld,
            bytes_in: progress.bytes_in,
            bytes_out: progress.bytes_out,
            duration_seconds: duration.as_secs_f64(),
        };
        registry.audit.write(about, dialect.protocol.label(), event);
    }
}
