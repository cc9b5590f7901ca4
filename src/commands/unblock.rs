//! Gets containerd to send the status of a command that has exited with input unread.
//!
//! The shim keeps the reading end of the command's input open, so its write blocks where it should fail, and
//! containerd waits for that write before it reports. Emptying the pipe ends the wait. No session is cut here.
//!
//! A pipe is emptied only when no process has it open, so a command that has merely closed its output keeps its
//! input, and so does a child that outlives its command.

use std::collections::{HashMap, HashSet};
use std::sync::Weak;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::container::{RunningContainer, connect};
use super::shim::{self, InputPipe};
use super::stdio;
use crate::host::cri::RuntimeConfig;
use crate::host::process::{Process, ProcessId};
use crate::model::{Kind, Target};
use crate::session::Registry;

/// Less input than this fits between containerd and the command, and blocks nothing.
const ENOUGH_TO_BLOCK: u64 = 64 << 10;
const PAUSE: Duration = Duration::from_secs(1);
/// On a node with very many open files, looking takes no more than this part of a core.
const CORE_SHARE: u32 = 10;
/// How long until the runtime is asked again about a container that it did not show.
const RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Unblocker {
    config: RuntimeConfig,
    /// For each session that could be blocked, its pod's shim, or when to ask for that again.
    shims: HashMap<u64, Result<ProcessId, Instant>>,
    /// The pipes that no process had open at the last look.
    unheld: HashSet<InputPipe>,
}

impl Unblocker {
    pub fn new(config: RuntimeConfig) -> Self {
        Self { config, ..Self::default() }
    }

    /// Blocks for as long as there is a registry. It needs a thread of its own.
    pub fn run(mut self, registry: &Weak<Registry>) {
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        while let Some(sessions) = registry.upgrade().map(|registry| could_be_blocked(&registry)) {
            let before = cpu_time();
            self.find_shims(sessions);
            self.look();
            std::thread::sleep(PAUSE.max(cpu_time().saturating_sub(before) * CORE_SHARE));
        }
    }

    fn find_shims(&mut self, sessions: Vec<(u64, Target)>) {
        let (known, now) = (std::mem::take(&mut self.shims), Instant::now());
        let (mut runtime, mut found) = (None, HashMap::new());
        for (session, target) in sessions {
            let mut ask = || {
                let (runtime, _, sandboxes) =
                    runtime.get_or_insert_with(|| connect(&self.config)).as_ref().ok()?;
                let container = RunningContainer::find(runtime, sandboxes, &target).ok()??;
                Some(Process(container.supervisor).stat()?.id)
            };
            let shim = match known.get(&session) {
                Some(shim) if shim.err().is_none_or(|retry| now < retry) => *shim,
                _ => {
                    let name = [&target.namespace, &target.pod, &target.container].map(String::clone);
                    found.entry(name).or_insert_with(&mut ask).ok_or(now + RETRY)
                }
            };
            self.shims.insert(session, shim);
        }
    }

    fn look(&mut self) {
        let before = std::mem::take(&mut self.unheld);
        for shim in self.shims.values().flatten().copied().collect::<HashSet<_>>() {
            let shim::ShimInputs { exited, backed_up: mut pipes } = shim::inputs(shim);
            if let Err(error) = shim::keep_unheld(shim, &mut pipes) {
                tracing::debug!(%error, "cannot tell whether any process will read a command's input");
                continue;
            }
            for pipe in to_empty(&before, &pipes, exited) {
                tracing::debug!(shim = shim.pid, "dropping input that a command left unread when it exited");
                stdio::empty_pipe(Process(shim.pid), pipe.number, &pipe.name);
            }
            self.unheld.extend(pipes);
        }
    }
}

fn could_be_blocked(registry: &Registry) -> Vec<(u64, Target)> {
    let sessions = registry.entries().into_iter().map(|entry| entry.session).filter(|session| {
        let (target, progress) = (&session.about.target, session.progress());
        let fed = progress.bytes_in >= ENOUGH_TO_BLOCK && !progress.state.has_left_upstream();
        fed && target.kind == Kind::Exec && !target.tty
    });
    sessions.map(|session| (session.id, session.about.target.clone())).collect()
}

/// `before` and `now` are the pipes that no process had open at two looks running. One look can miss a descriptor
/// that its process is just moving, as a shell does. With more such pipes than commands that have exited, one is
/// a live command's, and nothing shows which.
fn to_empty<'a>(
    before: &HashSet<InputPipe>,
    now: &'a HashSet<InputPipe>,
    exited: usize,
) -> Vec<&'a InputPipe> {
    let pipes = Vec::from_iter(now.iter().filter(|pipe| before.contains(pipe)));
    if pipes.len() <= exited { pipes } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipe_is_emptied_only_when_twice_unheld_and_an_exit_accounts_for_it() {
        let pipes = |numbers: &[u32]| {
            let pipe = |&number| InputPipe { name: format!("pipe:[{number}]").into(), number };
            numbers.iter().map(pipe).collect::<HashSet<_>>()
        };
        for (before, now, exited, expected) in [
            (&[1][..], &[1][..], 1, &[1][..]),
            (&[], &[1], 1, &[]),
            (&[1], &[], 1, &[]),
            (&[1], &[1], 0, &[]),
            (&[1], &[1, 2], 1, &[1]),
            (&[1, 2], &[1, 2], 1, &[]),
            (&[1, 2], &[1, 2], 3, &[1, 2]),
        ] {
            let now = pipes(now);
            let emptied: HashSet<_> = to_empty(&pipes(before), &now, exited).into_iter().cloned().collect();
            assert_eq!(emptied, pipes(expected), "{before:?} {now:?} {exited}");
        }
    }
}
