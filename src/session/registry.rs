//! The sessions of this process: who may start one, which are open, and how to end one.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::{Notify, mpsc};

use super::engine::Progress;
use crate::model::{About, Kind, Protocol, Reason, State, Unguarded, Waiting, lock};
use crate::telemetry::{Audit, catalog};

/// A session counts as stalled once bytes have waited and none has moved for this long.
const STALLED_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub sessions: usize,
    pub sessions_per_pod: usize,
    /// Past this many bytes in all sessions' buffers, new sessions are refused and old ones read less at a time.
    pub buffered_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { sessions: 16_384, sessions_per_pod: 8192, buffered_bytes: 256 << 20 }
    }
}

/// The limit that stops a new session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    Sessions,
    Pod,
    Buffers,
}

/// One session at one moment.
#[derive(Clone, Debug)]
pub struct Listing {
    pub id: u64,
    pub about: Arc<About>,
    pub protocol: Protocol,
    pub state: State,
    pub waiting: Waiting,
    pub age: Duration,
    /// Since payload last moved.
    pub idle: Duration,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

pub struct Registry {
    limits: Limits,
    table: Mutex<Table>,
    buffered: AtomicUsize,
    emptied: Notify,
    pub audit: Audit,
    pub(super) unguarded: Option<mpsc::Sender<Unguarded>>,
}

#[derive(Default)]
struct Table {
    /// Open sessions, and requests that may become one.
    admitted: usize,
    by_pod: HashMap<String, usize>,
    open: BTreeMap<u64, Arc<Entry>>,
    last_id: u64,
}

/// What a session's task shares with the rest of the process. Its sockets are not among it.
pub(super) struct Entry {
    pub id: u64,
    pub about: Arc<About>,
    pub protocol: Protocol,
    pub opened: Instant,
    pub mailbox: Mutex<Mailbox>,
}

pub(super) struct Mailbox {
    pub progress: Progress,
    pub order: Option<Reason>,
    pub waker: Waker,
}

/// Room for one session, given back when dropped.
pub struct Admission {
    pub(super) registry: Arc<Registry>,
    pub(super) about: Arc<About>,
}

impl Registry {
    /// `unguarded` hears of sessions that may have left the kubelet blocked.
    pub fn new(limits: Limits, audit: Audit, unguarded: Option<mpsc::Sender<Unguarded>>) -> Arc<Self> {
        // Counting on from the clock keeps ids apart across restarts, in audit logs and during an upgrade.
        let last_id = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
        let table = Mutex::new(Table { last_id, ..Table::default() });
        Arc::new(Self {
            limits,
            table,
            buffered: AtomicUsize::new(0),
            emptied: Notify::new(),
            audit,
            unguarded,
        })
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
        if self.memory_is_tight() {
            return Err(Full::Buffers);
        }
        table.admitted += 1;
        *table.by_pod.entry(pod).or_default() += 1;
        Ok(Admission { registry: self.clone(), about })
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<Listing> {
        let now = Instant::now();
        let listing = |entry: &Arc<Entry>| {
            let progress = lock(&entry.mailbox).progress;
            Listing {
                id: entry.id,
                about: entry.about.clone(),
                protocol: entry.protocol,
                state: progress.state,
                waiting: progress.waiting,
                age: now - entry.opened,
                idle: now - progress.last_payload,
                bytes_in: progress.bytes_in,
                bytes_out: progress.bytes_out,
            }
        };
        self.entries().iter().map(listing).collect()
    }

    /// Ends the sessions that `chosen` picks, telling their clients why. Returns their ids.
    pub fn end(&self, reason: Reason, chosen: impl Fn(u64, &About) -> bool) -> Vec<u64> {
        let order = |entry: &Arc<Entry>| {
            let mut mailbox = lock(&entry.mailbox);
            mailbox.order.get_or_insert(reason);
            mailbox.waker.wake_by_ref();
            entry.id
        };
        self.entries().iter().filter(|entry| chosen(entry.id, &entry.about)).map(order).collect()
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
        let sessions = self.list();
        for kind in Kind::ALL {
            for protocol in Protocol::ALL {
                let matching =
                    |session: &&Listing| session.about.target.kind == *kind && session.protocol == *protocol;
                let states: Vec<State> =
                    sessions.iter().filter(matching).map(|session| session.state).collect();
                for state in State::ALL {
                    let count = states.iter().filter(|other| *other == state).count();
                    catalog::SESSIONS
                        .gauge([kind.label(), protocol.label(), state.label()])
                        .set(count as f64);
                }
            }
        }
        for waiting in [Waiting::ClientRead, Waiting::RuntimeRead] {
            let stalled =
                sessions.iter().filter(|session| session.waiting == waiting && session.idle >= STALLED_AFTER);
            catalog::STALLED_SESSIONS.gauge([waiting.label()]).set(stalled.count() as f64);
        }
        catalog::ACTIVE_SESSIONS.gauge([]).set(sessions.len() as f64);
        catalog::MAX_SESSIONS.gauge([]).set(self.limits.sessions as f64);
        catalog::OLDEST_SESSION.gauge([]).set(sessions.first().map_or(Duration::ZERO, |session| session.age));
        catalog::BUFFERED_BYTES.gauge([]).set(self.buffered.load(Ordering::Relaxed) as f64);
    }

    pub(super) fn memory_is_tight(&self) -> bool {
        self.buffered.load(Ordering::Relaxed) > self.limits.buffered_bytes
    }

    pub(super) fn rebuffer(&self, before: usize, after: usize) {
        if before != after {
            self.buffered.fetch_add(after.wrapping_sub(before), Ordering::Relaxed);
        }
    }

    pub(super) fn insert(&self, about: Arc<About>, protocol: Protocol) -> Arc<Entry> {
        let opened = Instant::now();
        let mailbox =
            Mailbox { progress: Progress::opening(opened), order: None, waker: Waker::noop().clone() };
        let mut table = lock(&self.table);
        table.last_id += 1;
        let entry =
            Arc::new(Entry { id: table.last_id, about, protocol, opened, mailbox: Mutex::new(mailbox) });
        table.open.insert(entry.id, entry.clone());
        entry
    }

    pub(super) fn remove(&self, id: u64) {
        lock(&self.table).open.remove(&id);
    }

    fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.table).open.values().cloned().collect()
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
