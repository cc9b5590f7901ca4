//! A session's metrics, log lines and audit lines. Dropping it records the close, exactly once.

use std::sync::Arc;

use metrics::Counter;

use super::engine::{Event, Outcome, PacingSuspension, Progress};
use super::handle::Handle;
use super::registry::Admission;
use crate::model::{Reason, cause};
use crate::telemetry::{audit, catalog};

pub struct Record {
    pub session: Arc<Handle>,
    pub admission: Admission,
    /// `None` until the engine has closed the session.
    pub outcome: Option<Outcome>,
    bytes_in: Counter,
    bytes_out: Counter,
    resets_withheld: u64,
}

impl Record {
    pub fn open(admission: Admission, session: Arc<Handle>) -> Self {
        let protocol = session.handshake.dialect.protocol.label();
        catalog::SESSIONS_OPENED.counter([session.about.target.kind.label(), protocol]).increment(1);
        let setup = session.opened - session.handshake.requested_at;
        catalog::UPGRADE_DURATION.histogram([]).record(setup);
        let (id, rule) = (session.id, session.rule_name());
        let event = audit::AuditEvent::Open { id, rule, setup_seconds: setup.as_secs_f64() };
        admission.registry.audit.write(&session.about, protocol, event);
        let [bytes_in, bytes_out] =
            ["in", "out"].map(|direction| catalog::SESSION_BYTES.counter([direction]));
        Self { session, admission, outcome: None, bytes_in, bytes_out, resets_withheld: 0 }
    }

    pub fn update(&self, progress: Progress) {
        let before = self.session.set_progress(progress);
        self.bytes_in.increment(progress.bytes_in - before.bytes_in);
        self.bytes_out.increment(progress.bytes_out - before.bytes_out);
    }

    pub fn note(&mut self, event: Event) {
        let (session, pod) = (self.session.id, &self.session.about.target.pod);
        match event {
            Event::RuleTaken(rule) => self.session.set_rule(rule),
            Event::Observed(reason) => {
                catalog::OBSERVED_CUTS.counter([reason.label()]).increment(1);
                tracing::info!(
                    session,
                    pod,
                    reason = reason.label(),
                    rule = self.session.rule_name(),
                    "without --observe this session would end now"
                );
            }
            Event::PacingSuspended(cause) => {
                let cause = match cause {
                    PacingSuspension::OutputBlocked => "output_blocked",
                    PacingSuspension::NoEcho => "no_echo",
                };
                catalog::PACING_SUSPENSIONS.counter([cause]).increment(1);
                tracing::debug!(session, pod, cause, "pacing is suspended");
            }
            Event::Unparsed(error) => {
                catalog::UNPARSED_STREAMS.counter([]).increment(1);
                tracing::warn!(session, pod, %error, "relaying a stream unread");
            }
            Event::Refused(error) => tracing::warn!(session, pod, %error, "ending a session"),
            Event::ResetWithheld => {
                catalog::RESETS_WITHHELD.counter([]).increment(1);
                self.resets_withheld += 1;
            }
            Event::Undecided => {
                catalog::UNDECIDED_STALLS.counter([]).increment(1);
                tracing::info!(
                    session,
                    pod,
                    "input is overdue, and there is no room to learn whether its client is alive"
                );
            }
            Event::LeftUpstream { unguarded, .. } => {
                catalog::UNGUARDED_CLOSES.counter([]).increment(unguarded.into());
            }
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Handle { id, about, handshake, opened, .. } = &*self.session;
        let (progress, dialect) = (self.session.progress(), handshake.dialect);
        // With no outcome, the task panicked, the process is exiting, or the client left before our 101 reached it.
        let ordered = self.session.ended_for().unwrap_or(Reason::ClientLost);
        let abrupt = if std::thread::panicking() { Reason::Panic } else { ordered };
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
        let event = audit::AuditEvent::Close {
            id: *id,
            rule: self.session.rule_name(),
            reason,
            cause: cause::of(outcome.reason, outcome.exit_code, outcome.runtime_failure),
            kill: self.session.kill_note().filter(|_| outcome.reason == Reason::Killed),
            exit_code: outcome.exit_code,
            failure_reported: outcome.failure_reported,
            process_may_be_running: about.target.kind.runs_command() && !outcome.command_ended,
            goodbye_sent: outcome.goodbye_sent,
            unclean: outcome.unclean,
            translated: dialect.translated,
            guard: handshake.guard.label(),
            resets_withheld: self.resets_withheld,
            bytes_in: progress.bytes_in,
            bytes_out: progress.bytes_out,
            duration_seconds: duration.as_secs_f64(),
        };
        registry.audit.write(about, dialect.protocol.label(), event);
    }
}
