//! A session's metrics, log lines and audit lines. Dropping it records the close, exactly once.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use metrics::Counter;

use super::engine::{Notice, Outcome, Progress, Suspension};
use super::registry::{Admission, Entry};
use crate::model::{About, Reason, Unguarded, lock};
use crate::telemetry::{audit, catalog};
use crate::wire::dialect::Dialect;

/// How the upgrade with the kubelet went.
#[derive(Clone, Copy, Debug)]
pub struct Handshake {
    pub dialect: Dialect,
    pub local: SocketAddr,
    pub kubelet: SocketAddr,
    pub requested_at: Instant,
}

pub struct Record {
    entry: Arc<Entry>,
    handshake: Handshake,
    bytes_in: Counter,
    bytes_out: Counter,
    outcome: Option<Outcome>,
    admission: Admission,
}

impl Record {
    pub fn open(admission: Admission, handshake: Handshake) -> Self {
        let protocol = handshake.dialect.protocol;
        let entry = admission.registry.insert(admission.about.clone(), protocol);
        catalog::SESSIONS_OPENED.counter([entry.about.target.kind.label(), protocol.label()]).increment(1);
        catalog::UPGRADE_DURATION.histogram([]).record(entry.opened - handshake.requested_at);
        admission.registry.audit.write(&entry.about, protocol.label(), audit::Event::Open { id: entry.id });
        let [bytes_in, bytes_out] =
            ["in", "out"].map(|direction| catalog::SESSION_BYTES.counter([direction]));
        Self { entry, handshake, bytes_in, bytes_out, outcome: None, admission }
    }

    pub(super) fn about(&self) -> &About {
        &self.entry.about
    }

    pub(super) fn handshake(&self) -> &Handshake {
        &self.handshake
    }

    pub(super) fn memory_is_tight(&self) -> bool {
        self.admission.registry.memory_is_tight()
    }

    /// An order to end, if one has come. A later one wakes `waker`.
    pub(super) fn order(&self, waker: &Waker) -> Option<Reason> {
        let mut mailbox = lock(&self.entry.mailbox);
        mailbox.waker.clone_from(waker);
        mailbox.order
    }

    pub(super) fn update(&self, progress: Progress) {
        let before = std::mem::replace(&mut lock(&self.entry.mailbox).progress, progress);
        self.bytes_in.increment(progress.bytes_in - before.bytes_in);
        self.bytes_out.increment(progress.bytes_out - before.bytes_out);
        self.admission.registry.rebuffer(before.buffered, progress.buffered);
    }

    pub(super) fn notice(&self, notice: Notice) {
        let (session, pod) = (self.entry.id, &self.entry.about.target.pod);
        match notice {
            Notice::Observed(reason) => {
                catalog::OBSERVED_CUTS.counter([reason.label()]).increment(1);
                tracing::info!(
                    session,
                    pod,
                    reason = reason.label(),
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
            Notice::Unguarded { sent, received } => {
                catalog::UNGUARDED_CLOSES.counter([]).increment(1);
                let Handshake { local, kubelet, requested_at, .. } = self.handshake;
                if let Some(backstop) = &self.admission.registry.unguarded {
                    // When its queue is full, the socket is left for `hangup node reclaim`.
                    let _ = backstop.try_send(Unguarded {
                        session,
                        local,
                        kubelet,
                        requested_at,
                        sent,
                        received,
                    });
                }
            }
        }
    }

    pub(super) fn close(mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Entry { id, about, protocol, opened, mailbox } = &*self.entry;
        let (progress, order) = {
            let mailbox = lock(mailbox);
            (mailbox.progress, mailbox.order)
        };
        // With no outcome, the task panicked, the process is exiting, or the client left before our 101 reached it.
        let abrupt =
            if std::thread::panicking() { Reason::Panic } else { order.unwrap_or(Reason::ClientLost) };
        let outcome = self.outcome.unwrap_or(Outcome::unfinished(abrupt));
        let (kind, reason, duration) = (about.target.kind.label(), outcome.reason.label(), opened.elapsed());
        let registry = &self.admission.registry;
        registry.remove(*id);
        registry.rebuffer(progress.buffered, 0);
        catalog::SESSIONS_CLOSED.counter([kind, reason]).increment(1);
        catalog::SESSION_DURATION.histogram([kind]).record(duration);
        if outcome.failure_reported {
            catalog::FAILURES_REPORTED.counter([reason]).increment(1);
        }
        let event = audit::Event::Close {
            id: *id,
            reason,
            exit_code: outcome.exit_code,
            failure_reported: outcome.failure_reported,
            process_may_be_running: about.target.kind.runs_command() && !outcome.finished,
            unclean: outcome.unclean,
            bytes_in: progress.bytes_in,
            bytes_out: progress.bytes_out,
            duration_seconds: duration.as_secs_f64(),
        };
        registry.audit.write(about, protocol.label(), event);
    }
}
