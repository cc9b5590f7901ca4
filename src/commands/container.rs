//! Finds a container's processes in `/proc`.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, ensure};

use super::identify::{ContainerSnapshot, Exec};
use super::stdio;
use crate::host::cri::{Runtime, Sandbox};
use crate::host::process::{Process, ProcessId, Stat, uptime};
use crate::model::{Target, text};

/// containerd's shim runs these to start an exec, and adopts the process when they end. CRI-O runs
/// them itself, and they stay its parent.
const LAUNCHERS: [&str; 2] = ["runc", "crun"];

pub struct RunningContainer {
    pub first: ProcessId,
    /// The shim or conmon.
    supervisor: u32,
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
        let is_launcher = |stat: &&Stat| LAUNCHERS.contains(&&*stat.name);
        let launchers = |parent| processes.iter().filter(is_launcher).filter(move |it| it.parent == parent);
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

/// Cut and escaped as a session's command is.
fn command_line(process: Process) -> Vec<String> {
    process.arguments().iter().take(Target::MAX_ARGUMENTS).map(|word| text::printable(word)).collect()
}
