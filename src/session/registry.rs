//! The sessions of this process: who may start one, which are open, and how to end one.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;

use super::custody::{Custody, Signaller};
use super::engine::{Budget, Control};
use super::handle::{Handle, Handshake};
use super::log_handle::LogHandle;
use crate::model::flag_values::{MAX_COUNT, count};
use crate::model::{About, Guard, Kind, Protocol, Reason, State, Target, Waiting, lock};
use crate::policy::{Rule, Rules};
use crate::telemetry::{Audit, catalog};

/// A session counts as stalled once bytes have waited and none has moved for this long.
pub const STALLED_AFTER: Duration = Duration::from_secs(10);
const USUAL_BUDGET: usize = 1 << 30;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Limits {
    /// Sessions in all; past it, 503
    #[arg(long = "max-sessions", env = "HANGUP_MAX_SESSIONS", value_name = "N", value_parser = count(1, MAX_COUNT))]
    #[arg(default_value_t = Limits::default().sessions)]
    pub sessions: usize,
    /// Sessions for one pod; past it, 429
    #[arg(long = "max-sessions-per-pod", env = "HANGUP_MAX_SESSIONS_PER_POD", value_name = "N", value_parser = count(1, MAX_COUNT))]
    #[arg(default_value_t = Limits::default().sessions_per_pod)]
    pub sessions_per_pod: usize,
    /// Bytes in all sessions' buffers, the kernel's included; once socket buffers fill half of it, sessions get small
    /// ones. By default half the container's memory limit, or 1 GiB with no limit, and at most a quarter of the machine's memory
    #[arg(long = "max-buffered-bytes", env = "HANGUP_MAX_BUFFERED_BYTES", value_name = "N", value_parser = count(1, 1 << 40))]
    pub buffered_bytes: Option<usize>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { sessions: 16_384, sessions_per_pod: 8192, buffered_bytes: None }
    }
}

impl Limits {
    /// Fills in the default budget. The other half of a container is for the sessions' allowances and all else.
    pub fn fitting(self, container: Option<usize>, machine: usize) -> Self {
        let default = container.map_or(USUAL_BUDGET, |limit| limit / 2).min(machine / 4);
        Self { buffered_bytes: self.buffered_bytes.or(Some(default)), ..self }
    }

    fn budget(&self) -> usize {
        self.buffered_bytes.unwrap_or(USUAL_BUDGET)
    }
}

/// The limit that stops a new session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    Sessions,
    Pod,
}

pub struct Registry {
    limits: Limits,
    table: Mutex<SessionTable>,
    pub(super) budget: Arc<Budget>,
    emptied: Notify,
    pub audit: Audit,
    signaller: OnceLock<Signaller>,
}

#[derive(Default)]
struct SessionTable {
    /// Open sessions, and requests that may become one.
    admitted: usize,
    by_pod: HashMap<String, usize>,
    open: BTreeMap<u64, Registered>,
    /// `--max-requests` bounds these.
    logs: BTreeMap<u64, Arc<LogHandle>>,
    last_id: u64,
    rules: Arc<Rules>,
}

#[derive(Clone)]
pub struct Registered {
    pub session: Arc<Handle>,
    /// Only an exec has one.
    pub custody: Option<Arc<Custody>>,
}

/// Room for one session, given back when dropped.
pub struct Admission {
    pub(super) registry: Arc<Registry>,
    pub(super) about: Arc<About>,
}

/// A followed log's place among the sessions, given up when dropped.
pub struct LogListing {
    registry: Arc<Registry>,
    pub log: Arc<LogHandle>,
}

impl Registry {
    pub fn new(limits: Limits, audit: Audit) -> Arc<Self> {
        // Counting on from the clock keeps ids apart across restarts, in audit logs and during an upgrade.
        let last_id = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
        let table = Mutex::new(SessionTable { last_id, ..SessionTable::default() });
        Arc::new(Self {
            limits,
            table,
            budget: Budget::new(limits.budget()),
            emptied: Notify::new(),
            audit,
            signaller: OnceLock::new(),
        })
    }

    /// Without one, every command is kept.
    pub fn set_signaller(&self, signaller: Signaller) {
        self.signaller.get_or_init(|| signaller);
    }

    /// Called before the kubelet is asked: after its 101 the command may already be running.
    pub fn admit(self: &Arc<Self>, about: Arc<About>) -> Result<Admission, Full> {
        let pod = pod_key(&about);
        let mut table = lock(&self.table);
        if table.admitted >= self.limits.sessions {
            return Err(Full::Sessions);
        }
        if table.by_pod.get(&pod).is_some_and(|count| *count >= self.limits.sessions_per_pod) {
            return Err(Full::Pod);
        }
        table.admitted += 1;
        *table.by_pod.entry(pod).or_default() += 1;
        Ok(Admission { registry: self.clone(), about })
    }

    /// Ends the sessions that `chosen` picks, telling their clients why. Returns their ids.
    pub fn end(&self, reason: Reason, chosen: impl Fn(u64, &About) -> bool) -> Vec<u64> {
        let sessions = self.entries().into_iter().map(|entry| entry.session);
        let sessions = sessions.filter(|session| chosen(session.id, &session.about));
        sessions.inspect(|session| session.send(Control::End(reason))).map(|session| session.id).collect()
    }

    pub fn rule_of(&self, target: &Target) -> Option<Arc<Rule>> {
        lock(&self.table).rules.of(target)
    }

    /// Applies to open sessions too.
    pub fn set_rules(&self, rules: Rules) {
        let rules = Arc::new(rules);
        lock(&self.table).rules = rules.clone();
        for Registered { session, .. } in self.entries() {
            session.send(Control::Rule(rules.of(&session.about.target)));
        }
    }

    /// Tells each terminal how long it has.
    pub fn warn_of_shutdown(&self, left: Duration) {
        for entry in self.entries().iter().filter(|entry| entry.session.about.target.tty) {
            entry.session.send(Control::ShutdownIn(left));
        }
    }

    /// Waits until no session is open or about to be.
    pub async fn idle(&self) {
        loop {
            let emptied = self.emptied.notified();
            if lock(&self.table).admitted == 0 {
                return;
            }
            emptied.await;
        }
    }

    /// Sets the session gauges. Counting afresh at each scrape leaves nothing that could drift.
    pub fn publish(&self) {
        let sessions =
            Vec::from_iter(self.entries().into_iter().map(|entry| (entry.session.progress(), entry.session)));
        for kind in Kind::ALL {
            for protocol in Protocol::ALL {
                let matching = sessions.iter().filter(|(_, session)| {
                    session.about.target.kind == *kind && session.handshake.dialect.protocol == *protocol
                });
                let states = Vec::from_iter(matching.map(|(progress, _)| progress.state));
                for state in State::ALL {
                    let count = states.iter().filter(|other| *other == state).count();
                    catalog::SESSIONS
                        .gauge([kind.label(), protocol.label(), state.label()])
                        .set(count as f64);
                }
            }
        }
        for waiting in [Waiting::ClientRead, Waiting::RuntimeRead] {
            let stalled = sessions.iter().filter(|(progress, _)| {
                progress.waiting == waiting && progress.last_payload.elapsed() >= STALLED_AFTER
            });
            catalog::STALLED_SESSIONS.gauge([waiting.label()]).set(stalled.count() as f64);
        }
        for guard in Guard::ALL {
            let count = sessions.iter().filter(|(_, session)| session.handshake.guard == *guard).count();
            catalog::SESSION_GUARDS.gauge([guard.label()]).set(count as f64);
        }
        catalog::ACTIVE_SESSIONS.gauge([]).set(sessions.len() as f64);
        catalog::FOLLOWED_LOGS.gauge([]).set(lock(&self.table).logs.len() as f64);
        catalog::MAX_SESSIONS.gauge([]).set(self.limits.sessions as f64);
        catalog::OLDEST_SESSION
            .gauge([])
            .set(sessions.first().map_or(Duration::ZERO, |(_, oldest)| oldest.opened.elapsed()));
        catalog::BUFFERED_BYTES
            .gauge([])
            .set(sessions.iter().map(|(progress, _)| progress.buffered).sum::<usize>() as f64);
        catalog::MAX_BUFFERED_BYTES.gauge([]).set(self.limits.budget() as f64);
        catalog::MEMORY_TIGHT.gauge([]).set(u8::from(self.budget.is_tight()));
    }

    pub(super) fn insert(&self, about: Arc<About>, handshake: Handshake) -> Registered {
        let mut table = lock(&self.table);
        table.last_id += 1;
        let (id, rule) = (table.last_id, table.rules.of(&about.target));
        let signaller = self.signaller.get().filter(|_| about.target.kind == Kind::Exec);
        let session = Arc::new(Handle::new(id, about, handshake, rule));
        let custody =
            signaller.map(|signaller| Custody::new(session.clone(), signaller.clone(), self.audit.clone()));
        let entry = Registered { session, custody };
        table.open.insert(id, entry.clone());
        entry
    }

    pub(super) fn remove(&self, id: u64) {
        lock(&self.table).open.remove(&id);
    }

    /// Oldest first.
    pub fn entries(&self) -> Vec<Registered> {
        lock(&self.table).open.values().cloned().collect()
    }

    pub fn list_log(self: &Arc<Self>, about: Arc<About>) -> LogListing {
        let mut table = lock(&self.table);
        table.last_id += 1;
        let log = Arc::new(LogHandle::new(table.last_id, about));
        table.logs.insert(log.id, log.clone());
        LogListing { registry: self.clone(), log }
    }

    pub fn logs(&self) -> Vec<Arc<LogHandle>> {
        lock(&self.table).logs.values().cloned().collect()
    }
}

impl Drop for LogListing {
    fn drop(&mut self) {
        lock(&self.registry.table).logs.remove(&self.log.id);
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let pod = pod_key(&self.about);
        let mut table = lock(&self.registry.table);
        table.admitted -= 1;
        match table.by_pod.get_mut(&pod) {
            Some(count) if *count > 1 => *count -= 1,
            Some(_) | None => drop(table.by_pod.remove(&pod)),
        }
        if table.admitted == 0 {
            self.registry.emptied.notify_waiters();
        }
    }
}

fn pod_key(about: &About) -> String {
    format!("{}/{}", about.target.namespace, about.target.pod)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_budget_fits_the_container_and_the_machine() {
        let mib = |given, container: Option<usize>, machine: usize| {
            let limits = Limits { buffered_bytes: given, ..Limits::default() };
            limits.fitting(container.map(|mib| mib << 20), machine << 20).budget() >> 20
        };
        assert_eq!([Some(128), Some(4096), None].map(|limit| mib(None, limit, 65_536)), [64, 2048, 1024]);
        assert_eq!([Some(2048), None].map(|limit| mib(None, limit, 2048)), [512, 512]);
        assert_eq!(mib(Some(900 << 20), Some(128), 2048), 900);
    }
}
