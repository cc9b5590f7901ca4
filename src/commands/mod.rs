//! Hangs up the commands that sessions abandon, where a rule or an operator asks for that.
//!
//! Signalling the wrong process is far worse than missing one. [`container`] lists the processes that an
//! exec can have started, [`identify`] picks one or declines to, and [`hang_up`] signals it.

mod container;
mod hang_up;
mod identify;
mod stdio;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::thread::{CapabilitySet, capabilities};

use crate::host::cri::{Runtime, RuntimeConfig, Sandbox};
use crate::host::process::{Process, ProcessId, Stat, TICK, uptime};
use crate::model::{Fate, Tag, Verdict, random, text};
use crate::session::{Abandonment, Control, Custody, Order, Search};
use container::RunningContainer;
pub use hang_up::GRACE;
use hang_up::HangUp;
use identify::{Identification, Searches};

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
    hang_ups: Vec<(Arc<Custody>, HangUp)>,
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
                if let Some(command) = self.forget(session) {
                    command.session.send(Control::Tag(Tag::Remove));
                }
                return;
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

    fn forget(&mut self, session: u64) -> Option<Arc<Custody>> {
        self.containers.retain(|_, (_, searches)| {
            searches.remove(session);
            !searches.is_empty()
        });
        self.by_session.remove(&session).map(|tracked| tracked.command)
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
        self.act_on_answers();
        self.hang_ups.retain_mut(|(command, hang_up)| {
            let verdict = match hang_up.step(&processes, self.patience, Instant::now()) {
                Ok(None) => return true,
                Ok(Some(fate)) => fate.into(),
                Err(error) => unable(&error.into()),
            };
            command.conclude(verdict, Some(hang_up.leader.pid));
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
        let hang_ups = self.hang_ups.iter().map(|(_, it)| if it.awaits_input() { LOOK.1 } else { LOOK.0 });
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
            let Some(command) = self.forget(session) else { continue };
            match answer {
                Ok(leader) if self.hang_ups.len() < MAX_HANG_UPS => {
                    self.hang_ups.push((command, HangUp::new(leader, abandonment, Instant::now())));
                }
                Ok(leader) => {
                    command.conclude(unable(&anyhow::anyhow!("too many are waiting")), Some(leader.pid))
                }
                Err(verdict) => command.conclude(verdict, None),
            }
        }
    }
}

/// Returns the runtime, its pid and its pods. Fails unless we could both see and signal their processes.
fn connect(config: &RuntimeConfig) -> anyhow::Result<(Runtime, u32, Vec<Sandbox>)> {
    const NEEDS: &str = "it needs hostPID, SYS_PTRACE, KILL and DAC_READ_SEARCH (the chart's `hangUp: true`)";
    let held = capabilities(None)?.effective;
    let reads = held.intersects(CapabilitySet::DAC_READ_SEARCH | CapabilitySet::DAC_OVERRIDE);
    ensure!(reads && held.contains(CapabilitySet::SYS_PTRACE | CapabilitySet::KILL), NEEDS);
    let runtime = Runtime::connect(config)?;
    // The runtime's numbers for processes must be ours.
    let ours = Process::ours().namespace("pid")?;
    let pid = runtime.pid().filter(|pid| Process(*pid).namespace("pid").is_ok_and(|theirs| theirs == ours));
    let (pid, sandboxes) = (pid.context(NEEDS)?, runtime.sandboxes()?);
    Ok((runtime, pid, sandboxes))
}

fn unable(error: &anyhow::Error) -> Verdict {
    Verdict { fate: Fate::Unable, detail: Some(text::printable(&format!("{error:#}"))) }
}
