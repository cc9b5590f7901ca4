//! Exec processes that have outlived their stream.
//!
//! containerd writes a PID file for each exec, but nothing ties one to a stream. So we know which
//! are orphans only when no stream is open, and otherwise only that there are too many.

use std::time::{Duration, SystemTime};

use crate::node::host::process::Process;
use crate::node::host::{age, files, some_of};
use crate::node::runtime::Runtime;
use crate::node::{Finding, Kind, Remedy};

const TASKS: &str = "io.containerd.runtime.v2.task/k8s.io";

struct Exec {
    process: String,
    pod: String,
    age: Duration,
}

pub fn survey(runtime: &Runtime, streams: usize, min_age: Duration) -> anyhow::Result<Vec<Finding>> {
    let mut execs = Vec::new();
    let sandboxes = runtime.sandboxes()?;
    for task in files::subdirs(&runtime.state_dir().join(TASKS))? {
        let id = files::name(&task);
        let owner =
            sandboxes.iter().find(|sandbox| sandbox.containers.iter().any(|container| container.id == id));
        let Some(sandbox) = owner else { continue };
        for file in files::list(&task.path())? {
            let path = file.path();
            if path.extension().is_none_or(|extension| extension != "pid") || file.file_name() == "init.pid" {
                continue;
            }
            let pid = files::read(&path).ok().and_then(|pid| str::from_utf8(&pid).ok()?.trim().parse().ok());
            // The shim is the parent of every exec, which tells it from a later process with its PID.
            let is_exec = |process: &Process| {
                process.parent().is_some_and(|shim| shim.name().starts_with("containerd-shim"))
            };
            if let (Some(process), Ok(started)) = (pid.map(Process).filter(is_exec), files::modified(&path)) {
                let age = age(SystemTime::now(), started);
                execs.push(Exec { process: process.to_string(), pod: sandbox.pod.clone(), age });
            }
        }
    }
    execs.retain(|exec| exec.age >= min_age);
    Ok(judge(execs, streams))
}

fn judge(execs: Vec<Exec>, streams: usize) -> Vec<Finding> {
    let finding = |subject, age| {
        let why = "it may be doing work, or be a lifecycle hook; end it yourself, or delete the pod";
        Finding::new(Kind::OrphanedExec, subject, age, Remedy::Leave(why.into()))
    };
    if streams == 0 {
        let each = execs.into_iter().map(|exec| Finding {
            pod: Some(exec.pod),
            evidence: vec!["it was started by an exec, and the runtime has no stream open".into()],
            ..finding(exec.process, exec.age)
        });
        return each.collect();
    }
    let Some(youngest) = execs.iter().map(|exec| exec.age).min().filter(|_| execs.len() > streams) else {
        return Vec::new();
    };
    let count = execs.len() - streams;
    vec![Finding {
        count,
        evidence: vec![
            format!(
                "{} exec processes share {streams} open streams, so at least {count} have none",
                execs.len()
            ),
            some_of(execs.iter().map(|exec| format!("{} in {}", exec.process, exec.pod))),
        ],
        ..finding("exec processes".into(), youngest)
    }]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_orphans_only_when_no_stream_could_be_theirs() {
        let counts = |streams| {
            let execs =
                (0..3).map(|pid| Exec { process: pid.to_string(), pod: "a/b".into(), age: Duration::ZERO });
            judge(execs.collect(), streams).iter().map(|finding| finding.count).collect::<Vec<_>>()
        };
        assert_eq!([counts(0), counts(1), counts(3), counts(4)], [vec![1, 1, 1], vec![2], vec![], vec![]]);
    }
}
