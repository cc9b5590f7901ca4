//! Finds a container's processes in `/proc`.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use rustix::thread::{CapabilitySet, capabilities};

use super::identify::{ContainerSnapshot, Exec};
use super::stdio;
use crate::host::cri::{Runtime, RuntimeConfig, Sandbox};
use crate::host::process::{Process, ProcessId, Stat, uptime};
use crate::model::{Target, text};

/// containerd's shim runs these to start an exec, and adopts the process when they end. CRI-O runs
/// them itself, and they stay its parent.
const LAUNCHERS: [&str; 2] = ["runc", "crun"];

pub struct RunningContainer {
    pub first: ProcessId,
    /// The shim or conmon.
    pub supervisor: u32,
    mounts: PathBuf,
}

impl RunningContainer {
    /// `None` if the container is not running.
    pub fn find(runtime: &Runtime, sandboxes: &[Sandbox], target: &Target) -> anyhow::Result<Option<Self>> {
        let pod = format!("{}/{}", target.namespace, target.pod);
        let containers = sandboxes.iter().filter(|sandbox| sandbox.pod == pod).flat_map(|it| &it.containers);
        let running: Vec<_> = containers.filter(|it| it.name == target.container && !it.exited).collect();
        ensure!(running.len() < 2, "two pods named {pod} are running");
        let Some(container) = running.first() else { return Ok(None) };
        let process = Process(runtime.first_pid(&container.id)?);
        let Some(stat) = process.stat() else { return Ok(None) };
        let mounts = process.namespace("mnt").context("cannot read the container's namespace")?;
        ensure!(
            Process(stat.parent).namespace("mnt").is_ok_and(|theirs| theirs != mounts),
            "the container's processes are not on this node's kernel"
        );
        Ok(Some(Self { first: stat.id, supervisor: stat.parent, mounts }))
    }

    /// `processes` are all of the node's.
    pub fn scene(&self, processes: &[Stat], runtime: u32, with_windows: bool) -> ContainerSnapshot {
        let launchers = |parent| processes.iter().filter(move |it| it.parent == parent && is_launcher(it));
        let of_runtime: HashSet<u32> = launchers(runtime).map(|launcher| launcher.id.pid).collect();
        let inside = |stat: &Stat| Process(stat.id.pid).namespace("mnt").is_ok_and(|it| it == self.mounts);
        let leaders = processes.iter().filter(|stat| stat.session == stat.id.pid && !stat.has_ended);
        let pids: HashSet<u32> = leaders.clone().map(|stat| stat.id.pid).collect();
        let execs = leaders.filter(|stat| stat.id != self.first).filter_map(|stat| {
            let in_pod = stat.parent == self.supervisor;
            let inside = (in_pod || of_runtime.contains(&stat.parent)) && inside(stat);
            (in_pod || inside).then(|| Exec {
                id: stat.id,
                inside,
                argv: command_line(Process(stat.id.pid)),
                tty: stat.terminal != 0,
                window: with_windows.then(|| stdio::window(stat)).flatten(),
            })
        });
        let leaderless = processes
            .iter()
            .filter(|stat| stat.id > self.first && !stat.has_ended && !pids.contains(&stat.session));
        ContainerSnapshot {
            now: uptime(),
            execs: execs.collect(),
            starting: launchers(self.supervisor).next().is_some(),
            leaderless: leaderless.filter(|stat| inside(stat)).map(|stat| stat.id.started).collect(),
        }
    }
}

/// Whether we have the capabilities to look into any process and to signal it.
pub fn has_grants() -> bool {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    held.intersects(CapabilitySet::DAC_READ_SEARCH | CapabilitySet::DAC_OVERRIDE)
        && held.contains(CapabilitySet::SYS_PTRACE | CapabilitySet::KILL)
}

/// Returns the runtime, its pid and its pods. Fails unless we could both see and signal their processes.
pub fn connect(config: &RuntimeConfig) -> anyhow::Result<(Runtime, u32, Vec<Sandbox>)> {
    const NEEDS: &str = "it needs hostPID, SYS_PTRACE, KILL and DAC_READ_SEARCH (the chart's `hangUp: true`)";
    ensure!(has_grants(), NEEDS);
    let runtime = Runtime::connect(config)?;
    // The runtime's numbers for processes must be ours.
    let ours = Process::ours().namespace("pid")?;
    let pid = runtime.pid().filter(|pid| Process(*pid).namespace("pid").is_ok_and(|theirs| theirs == ours));
    let (pid, sandboxes) = (pid.context(NEEDS)?, runtime.sandboxes()?);
    Ok((runtime, pid, sandboxes))
}

/// crun runs a copy of itself from a descriptor, and the kernel then names the process after that descriptor's
/// number. Its command line stays as it was.
fn is_launcher(stat: &Stat) -> bool {
    let is_named = |program: &str| LAUNCHERS.iter().any(|launcher| program.ends_with(launcher));
    is_named(&stat.name) || Process(stat.id.pid).command_line().split(' ').next().is_some_and(is_named)
}

/// Cut and escaped as a session's command is.
fn command_line(process: Process) -> Vec<String> {
    process.arguments().iter().take(Target::MAX_ARGUMENTS).map(|word| text::printable(word)).collect()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_command_is_found_under_a_crun_that_is_named_after_a_descriptor() {
        let folder = tempfile::tempdir().unwrap();
        let copy = folder.path().join("3");
        std::os::unix::fs::symlink("/bin/sh", &copy).unwrap();
        let ours = Process::ours();
        let container = RunningContainer {
            first: ours.stat().unwrap().id,
            supervisor: 0,
            mounts: ours.namespace("mnt").unwrap(),
        };
        for (program, is_found) in [("/usr/bin/crun", true), ("/usr/bin/pinns", false)] {
            let mut launcher = Command::new(&copy)
                .arg0(program)
                .args(["-c", "setsid sh -c 'echo $$; read line'; true"])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            let said = BufReader::new(launcher.stdout.take().unwrap()).lines().next().unwrap().unwrap();
            assert_eq!(Process(launcher.id()).name(), "3");
            let scene = container.scene(&Stat::all(), ours.0, false);
            launcher.wait().unwrap();
            assert_eq!(
                scene.execs.iter().any(|exec| exec.inside && exec.id.pid.to_string() == said),
                is_found
            );
        }
    }
}
