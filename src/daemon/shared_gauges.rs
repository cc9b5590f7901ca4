//! Adds other processes' sessions to the gauges. A node has one metrics port, however many processes drain there.

use crate::admin::protocol::Session;
use crate::model::{Guard, Kind, Protocol, State, Waiting};
use crate::session::{Registry, STALLED_AFTER};
use crate::telemetry::catalog;

/// Call this once after each [`Registry::publish`]. `draining` is about this process.
pub fn add(others: &[Session], own: &Registry, draining: bool) {
    let known = |labels: &[&'static str], text: &str| labels.iter().copied().find(|label| *label == text);
    let stalls = [Waiting::ClientRead, Waiting::RuntimeRead].map(Waiting::label);
    let (own_logs, own) = (own.logs().len(), own.entries());
    let mut oldest = own.first().map_or(0.0, |entry| entry.session.opened.elapsed().as_secs_f64());
    let mut in_drain = if draining { own.len() + own_logs } else { 0 };
    for session in others {
        in_drain += usize::from(session.process_draining);
        // A followed log has a kind of its own, and is in none of the other gauges.
        let Some(kind) = known(Kind::LABELS, &session.kind) else { continue };
        let Some(protocol) = known(Protocol::LABELS, &session.protocol) else { continue };
        let Some(state) = known(State::LABELS, &session.state) else { continue };
        catalog::SESSIONS.gauge([kind, protocol, state]).increment(1);
        // 0.2.0 has other names for its guards, and each of its sessions goes through the kubelet.
        let guard = known(Guard::LABELS, &session.guard).unwrap_or(Guard::None.label());
        catalog::SESSION_GUARDS.gauge([guard]).increment(1);
        if let Some(waiting) = known(&stalls, &session.waiting)
            && session.idle_seconds >= STALLED_AFTER.as_secs_f64()
        {
            catalog::STALLED_SESSIONS.gauge([waiting]).increment(1);
        }
        oldest = oldest.max(session.age_seconds);
    }
    let logs = others.iter().filter(|session| session.kind == Session::LOG_KIND).count();
    catalog::FOLLOWED_LOGS.gauge([]).increment(logs as f64);
    catalog::OLDEST_SESSION.gauge([]).set(oldest);
    catalog::DRAINING_SESSIONS.gauge([]).set(in_drain as f64);
}
