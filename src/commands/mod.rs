//! Hangs up the commands that sessions abandon, where a rule or an operator asks for that.
//!
//! Signalling the wrong process is far worse than missing one. [`container`] lists the processes that an
//! exec can have started, [`identify`] picks one or declines to, and [`hang_up`] signals it.
//!
//! With the same grants, [`unblock`] frees the session of a command that has exited with input unread.

mod container;
mod hang_up;
mod identify;
mod shim;
mod stdio;
mod unblock;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::host::cri::RuntimeConfig;
use crate::host::process::{ProcessId, Stat, TICK, uptime};
use crate::model::{Fate, Tag, Verdict, random, text};
use crate::session::{Abandonment, Control, Custody, Order, Search};
pub use container::has_grants;
use container::{RunningContainer, connect};
pub use hang_up::GRACE;
use hang_up::HangUp;
use identify::{Identification, Searches, Twins};
pub use unblock::Unblocker;

/// How often `/proc` is read while there is work, at most and at least. Most execs end before the first look.
const LOOK: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));
/// Commands of ended sessions. Those of live ones are bounded by `--max-sessions`.
const MAX_HANG_UPS: usize = 16_384;

#[derive(Default)]
pub struct Commands {
    config: RuntimeConfig,
    /// How long a command may leave a departed client's input unread.
    patience: Option<Duration>,
    by_session: HashMap<u64, Tracked>,
    /// By their first process.
    containers: HashMap<ProcessId, (RunningContainer, Searches)>,
    /// Each waits for the last of its sessions to end.
    twins: Vec<Twins>,
    /// The pid is missing where the process may be that of the session's twin.
    hang_ups: Vec<(Arc<Custody>, HangUp, Option<u32>)>,
    runtime_pid: u32,
    next_look: Option<Instant>,
    settling: bool,
}

struct Tracked {
    command: Arc<Custody>,
    place: ContainerLookup,
    abandoned: Option<Abandonment>,
}

enum ContainerLookup {
    ToLookUp,
    In(ProcessId),
    AmongTwins,
    Unknown(Verdict),
}

impl Commands {
    pub fn new(config: RuntimeConfig, patience: Option<Duration>) -> Self {
        Self { config, patience, ..Self::default() }
    }

    /// Blocks until it has been told to settle and has done so. It needs a thread of its own.
    pub fn run(mut self, orders: &Receiver<Order>) {
        let is_abandoned = |tracked: &Tracked| tracked.abandoned.is_some();
        while !self.settling || !self.hang_ups.is_empty() || self.by_session.values().any(is_abandoned) {
            let wait =
                self.next_look.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            if wait.is_zero() {
                orders.try_iter().for_each(|order| self.take(order));
                self.look();
                continue;
            }
            match orders.recv_timeout(wait) {
                Ok(order) => self.take(order),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn take(&mut self, order: Order) {
        match order {
            Order::Find(command) => {
                self.by_session.insert(
                    command.session.id,
                    Tracked { command, place: ContainerLookup::ToLookUp, abandoned: None },
                );
            }
            Order::Forget(session) => {
                // This command is to live on, and it could be any of its twins' processes.
                for twin in
                    self.twins.extract_if(.., |it| it.sessions.contains(&session)).flat_map(|it| it.sessions)
                {
                    let place = ContainerLookup::Unknown(Fate::Ambiguous.into());
                    self.by_session.entry(twin).and_modify(|tracked| tracked.place = place);
                }
                if let Some(tracked) = self.forget(session) {
                    tracked.command.session.send(Control::Tag(Tag::Remove));
                }
            }
            Order::Exited(session) => {
                self.gather_twins(session);
                self.forget(session);
            }
            Order::HangUp(session, abandonment) => {
                self.by_session.entry(session).and_modify(|tracked| tracked.abandoned = Some(abandonment));
                self.containers.values_mut().for_each(|(_, searches)| searches.session_ended(session));
            }
            Order::Settle => self.settling = true,
        }
        let soon = Instant::now() + LOOK.0;
        self.next_look = Some(self.next_look.map_or(soon, |at| at.min(soon)));
    }

    fn forget(&mut self, session: u64) -> Option<Tracked> {
        self.containers.retain(|_, (_, searches)| {
            searches.remove(session);
            !searches.is_empty()
        });
        self.by_session.remove(&session)
    }

    fn look(&mut self) {
        self.look_up_containers();
        let began = Instant::now();
        let processes = if self.pause().is_some() { Stat::all() } else { Vec::new() };
        for (container, searches) in
            self.containers.values_mut().filter(|(_, it)| it.youngest_in_need().is_some())
        {
            let scene = container.scene(&processes, self.runtime_pid, searches.has_tag_out());
            for (session, tag) in searches.look(&scene, random) {
                self.by_session[&session].command.session.send(Control::Tag(tag));
            }
        }
        self.hang_up_twins();
        self.act_on_answers();
        self.hang_ups.retain_mut(|(command, hang_up, pid)| {
            let verdict = match hang_up.step(&processes, self.patience, Instant::now()) {
                Ok(None) => return true,
                Ok(Some(fate)) => fate.into(),
                Err(error) => unable(&error.into()),
            };
            command.conclude(verdict, *pid);
            false
        });
        // On a node with very many processes, looking takes no more than a part of the time.
        self.next_look = self.pause().map(|pause| Instant::now() + pause.max(began.elapsed().min(LOOK.1)));
    }

    /// How long until the next look, if one is needed.
    fn pause(&self) -> Option<Duration> {
        let now = uptime();
        let searches = self.containers.values().filter_map(|(_, searches)| {
            let age = now.saturating_sub(searches.youngest_in_need()?);
            Some(if searches.has_tag_out() { LOOK.0 } else { (age / 8).clamp(LOOK.0, LOOK.1) })
        });
        let hang_ups = self.hang_ups.iter().map(|(_, it, _)| if it.awaits_input() { LOOK.1 } else { LOOK.0 });
        searches.chain(hang_ups).min()
    }

    fn look_up_containers(&mut self) {
        let mut runtime = None;
        let mut found: HashMap<_, Result<Option<ProcessId>, Verdict>> = HashMap::new();
        for (session, tracked) in
            self.by_session.iter_mut().filter(|(_, it)| matches!(it.place, ContainerLookup::ToLookUp))
        {
            let target = &tracked.command.session.about.target;
            let name = [&target.namespace, &target.pod, &target.container].map(String::clone);
            let first = found.entry(name).or_insert_with(|| {
                let (runtime, pid, sandboxes) =
                    runtime.get_or_insert_with(|| connect(&self.config)).as_ref().map_err(unable)?;
                self.runtime_pid = *pid;
                let container =
                    RunningContainer::find(runtime, sandboxes, target).map_err(|error| unable(&error))?;
                Ok(container
                    .map(|it| self.containers.entry(it.first).or_insert((it, Searches::default())).0.first))
            });
            // Both clocks count in ticks.
            let requested =
                uptime().saturating_sub(tracked.command.session.handshake.requested_at.elapsed() + TICK * 2);
            tracked.place = match first {
                // A container that is younger than the session has replaced the one that ran its command.
                Ok(Some(first)) if first.started <= requested + TICK * 4 => {
                    self.containers.entry(*first).and_modify(|(_, searches)| {
                        searches.add(*session, target.command.clone(), target.tty, requested);
                    });
                    ContainerLookup::In(*first)
                }
                Ok(_) => ContainerLookup::Unknown(Fate::NotFound.into()),
                Err(verdict) => ContainerLookup::Unknown(verdict.clone()),
            };
        }
    }

    /// Tells live sessions how their search stands, and begins to hang up for those that have ended.
    fn act_on_answers(&mut self) {
        let mut decided = Vec::new();
        for (session, tracked) in &self.by_session {
            let (search, answer) = match &tracked.place {
                ContainerLookup::ToLookUp => continue,
                ContainerLookup::AmongTwins => {
                    tracked.command.report(Search::Failed);
                    let detail = Some("all will be hung up when the last of their sessions has ended".into());
                    tracked
                        .command
                        .foretell(tracked.abandoned.map(|_| Verdict { fate: Fate::Ambiguous, detail }));
                    continue;
                }
                ContainerLookup::Unknown(verdict) => (Search::Failed, Some(Err(verdict.clone()))),
                ContainerLookup::In(first) => match self.containers[first].1.answer(*session) {
                    Identification::Pending => (Search::Pending, None),
                    Identification::Likely => (Search::Found, None),
                    Identification::Found(leader) => (Search::Found, Some(Ok(leader))),
                    Identification::Failed(fate) => (Search::Failed, Some(Err(fate.into()))),
                },
            };
            tracked.command.report(search);
            decided.extend(tracked.abandoned.zip(answer).map(|decision| (*session, decision)));
        }
        for (session, (abandonment, answer)) in decided {
            let Some(Tracked { command, .. }) = self.forget(session) else { continue };
            match answer {
                Ok(leader) => self.hang_up(command, leader, abandonment, Some(leader.pid)),
                Err(verdict) => command.conclude(verdict, None),
            }
        }
    }

    /// Ends the searches of `session` and its twins, if their processes are known as a whole.
    fn gather_twins(&mut self, session: u64) {
        let Some(Tracked { place: ContainerLookup::In(first), .. }) = self.by_session.get(&session) else {
            return;
        };
        let Some(twins) = self.containers.get_mut(first).and_then(|(_, it)| it.take_twins(session)) else {
            return;
        };
        for twin in &twins.sessions {
            self.by_session.entry(*twin).and_modify(|tracked| tracked.place = ContainerLookup::AmongTwins);
        }
        self.twins.push(twins);
    }

    fn hang_up_twins(&mut self) {
        let abandoned = self.by_session.iter().filter(|(_, tracked)| tracked.abandoned.is_some());
        for session in Vec::from_iter(abandoned.map(|(session, _)| *session)) {
            self.gather_twins(session);
        }
        let is_open = |session: &u64| self.by_session.get(session).is_some_and(|it| it.abandoned.is_none());
        let over = Vec::from_iter(self.twins.extract_if(.., |twins| !twins.sessions.iter().any(is_open)));
        for Twins { sessions, mut processes } in over {
            let abandoned = Vec::from_iter(sessions.into_iter().filter_map(|session| self.forget(session)));
            // Any of the processes may be the one whose input is still on its way.
            let waits = abandoned.iter().any(|tracked| tracked.abandoned == Some(Abandonment::AfterInput));
            let abandonment = if waits { Abandonment::AfterInput } else { Abandonment::AtOnce };
            // Those that have exited go last, since some belong to sessions that ended with their commands.
            processes.sort_by_cached_key(|id| id.stat().is_none());
            if processes.get(abandoned.len()).is_some_and(|spare| spare.stat().is_some()) {
                abandoned.iter().for_each(|tracked| tracked.command.conclude(Fate::Ambiguous.into(), None));
                continue;
            }
            for (tracked, leader) in abandoned.into_iter().zip(processes) {
                self.hang_up(tracked.command, leader, abandonment, None);
            }
        }
    }

    fn hang_up(&mut self, command: Arc<Custody>, leader: ProcessId, when: Abandonment, pid: Option<u32>) {
        if self.hang_ups.len() < MAX_HANG_UPS {
            command.foretell(None);
            self.hang_ups.push((command, HangUp::new(leader, when, Instant::now()), pid));
        } else {
            command.conclude(unable(&anyhow::anyhow!("too many are waiting")), pid);
        }
    }
}

fn unable(error: &anyhow::Error) -> Verdict {
    Verdict { fate: Fate::Unable, detail: Some(text::printable(&format!("{error:#}"))) }
}
