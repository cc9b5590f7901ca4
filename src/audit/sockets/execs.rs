//! Exec processes that have outlived their stream.
//!
//! containerd writes a PID file for each exec, but nothing ties one to a stream. A running `hangup serve`
//! knows what each of its sessions asked for, and when. Without that, streams can only be counted.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::audit::{Finding, FindingKind, Remedy};
use crate::host::cri::Runtime;
use crate::host::process::{Process, uptime};
use crate::host::{argv, files, some_of};
use crate::model::duration;

const TASKS: &str = "io.containerd.runtime.v2.task/k8s.io";
/// How long before and how long after an exec's process its session may appear to have started.
const START_DELAY: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(2));

/// The runtime relays output at once, so a stream whose last byte is this close to a process's last write
/// carries that process.
const TOGETHER: Duration = Duration::from_millis(250);

/// A session of `hangup serve` that has a stream to the runtime.
pub struct OpenSession {
    /// `namespace/pod` and container. `None` unless the session is an exec.
    pub place: Option<(String, String)>,
    /// The command's arguments, as far as they can be told apart.
    pub command: Vec<String>,
    pub age: Duration,
}

struct ExecProcess {
    process: String,
    /// `namespace/pod` and container.
    place: (String, String),
    argv: Vec<String>,
    age: Duration,
    /// The process still writes to a terminal that the runtime has stopped reading.
    unplugged: bool,
    /// The time since the process last wrote to stdout.
    silence: Option<Duration>,
}

/// Returns the findings, and what it could not judge. `streams` are those that may have a client, each with
/// the time since the runtime last wrote to it.
pub fn survey(
    runtime: &Runtime,
    server: Process,
    streams: &[Duration],
    sessions: &[OpenSession],
    min_age: Duration,
) -> anyhow::Result<(Vec<Finding>, Option<String>)> {
    let (sandboxes, tasks) = (runtime.sandboxes()?, runtime.state_dir().join(TASKS));
    let containers =
        sandboxes.iter().flat_map(|sandbox| sandbox.containers.iter().map(|it| (&sandbox.pod, it)));
    let running: Vec<_> = containers.filter(|(_, container)| !container.exited).collect();
    if !running.is_empty() && !running.iter().any(|(_, container)| tasks.join(&container.id).exists()) {
        let why = format!("exec processes, which only containerd lists, in {}", tasks.display());
        return Ok((Vec::new(), Some(why)));
    }
    let (mut execs, held) = (Vec::new(), server.open_paths());
    for (pod, container) in running {
        for file in files::list(&tasks.join(&container.id))? {
            let name = files::name(&file);
            let Some(id) = name.strip_suffix(".pid").filter(|id| *id != "init") else { continue };
            let Some((process, started)) = exec_process(&file.path()) else { continue };
            let on_terminal =
                std::fs::read_link(process.path("fd/1")).is_ok_and(|it| it.starts_with("/dev/pts"));
            execs.push(ExecProcess {
                process: process.to_string(),
                place: (pod.clone(), container.name.clone()),
                argv: process.arguments().iter().flat_map(|word| word.split(' ')).map(Into::into).collect(),
                age: uptime().saturating_sub(started),
                unplugged: on_terminal
                    && output(&held, &container.id).is_some()
                    && output(&held, id).is_none(),
                silence: output(&held, id)
                    .and_then(|pipe| files::modified(&server.sees(pipe)).ok()?.elapsed().ok()),
            });
        }
    }
    Ok(judge(execs, streams, sessions, min_age))
}

/// The process that a PID file names, and when it started.
fn exec_process(file: &Path) -> Option<(Process, Duration)> {
    let process = Process(str::from_utf8(&files::read(file).ok()?).ok()?.trim().parse().ok()?);
    let stat = process.stat().filter(|stat| !stat.has_ended)?;
    // The shim is the parent of every exec, which tells it from a later process with its PID.
    Process(stat.parent).name().starts_with("containerd-shim").then_some((process, stat.id.started))
}

/// The pipe from which containerd reads a container's or an exec's output.
fn output<'a>(held: &'a [PathBuf], id: &str) -> Option<&'a PathBuf> {
    held.iter().find(|path| path.ends_with(format!("{id}-stdout")))
}

fn judge(
    execs: Vec<ExecProcess>,
    streams: &[Duration],
    sessions: &[OpenSession],
    min_age: Duration,
) -> (Vec<Finding>, Option<String>) {
    let (unplugged, mut execs): (Vec<_>, Vec<_>) = execs.into_iter().partition(|exec| exec.unplugged);
    let mut findings: Vec<_> =
        unplugged.iter().map(|exec| orphan(exec, "the runtime no longer reads its terminal")).collect();
    let strangers = streams.len().saturating_sub(sessions.len());
    if strangers > 0 {
        let mut unpaired = streams.to_vec();
        execs.retain(|exec| {
            let in_step =
                |stream: &Duration| exec.silence.is_some_and(|own| own.abs_diff(*stream) <= TOGETHER);
            let paired = unpaired.iter().position(in_step).map(|index| unpaired.swap_remove(index));
            paired.is_none() && exec.age >= min_age
        });
        findings.extend(surplus(&Vec::from_iter(&execs), unpaired.len(), "exec processes".into()));
        let doubt = format!(
            "{strangers} streams are no session of a `hangup serve`, so these may have none: {}",
            listed(&execs)
        );
        return (findings, (!execs.is_empty()).then_some(doubt));
    }
    let mut by_place: BTreeMap<_, Vec<&ExecProcess>> = BTreeMap::new();
    execs.iter().for_each(|exec| by_place.entry(&exec.place).or_default().push(exec));
    for (place, execs) in by_place {
        let sessions: Vec<_> =
            sessions.iter().filter(|session| session.place.as_ref() == Some(place)).collect();
        let owned: HashSet<_> =
            sessions.iter().flat_map(|session| possible_processes(session, &execs)).collect();
        let (mut shared, why) = (Vec::new(), "no open session can have started it");
        for (index, exec) in execs.into_iter().enumerate() {
            if owned.contains(&index) { shared.push(exec) } else { findings.push(orphan(exec, why)) }
        }
        shared.retain(|exec| exec.age >= min_age);
        let owners = sessions.iter().filter(|session| session.age + START_DELAY.1 >= min_age).count();
        let more = surplus(&shared, owners, format!("exec processes in {}/{}", place.0, place.1));
        findings.extend(more.map(|finding| Finding { pod: Some(place.0.clone()), ..finding }));
    }
    (findings, None)
}

/// The indexes of the processes that started with `session` and run its command. If none runs it, all that
/// started then.
fn possible_processes(session: &OpenSession, execs: &[&ExecProcess]) -> Vec<usize> {
    let timely = |index: &usize| {
        let age = execs[*index].age;
        session.age <= age + START_DELAY.0 && age <= session.age + START_DELAY.1
    };
    let timely: Vec<_> = (0..execs.len()).filter(timely).collect();
    let same: Vec<_> =
        timely.iter().copied().filter(|index| argv::fits(&session.command, &execs[*index].argv)).collect();
    if same.is_empty() { timely } else { same }
}

fn orphan(exec: &ExecProcess, why: &str) -> Finding {
    let evidence = vec![format!("it was started by an exec in the container {}, and {why}", exec.place.1)];
    Finding { pod: Some(exec.place.0.clone()), evidence, ..finding(exec.process.clone(), exec.age) }
}

/// One finding for as many of `execs` as outnumber the streams that they share.
fn surplus(execs: &[&ExecProcess], streams: usize, subject: String) -> Option<Finding> {
    let count = execs.len().checked_sub(streams).filter(|count| *count > 0)?;
    let sum =
        format!("{} exec processes share {streams} open streams, so at least {count} have none", execs.len());
    let youngest = execs.iter().map(|exec| exec.age).min()?;
    Some(Finding { count, evidence: vec![sum, listed(execs.iter().copied())], ..finding(subject, youngest) })
}

fn finding(subject: String, age: Duration) -> Finding {
    let why = "it may be doing work, or be a lifecycle hook; end it yourself, or delete the pod";
    Finding::new(FindingKind::OrphanedExec, subject, age, Remedy::Leave(why.into()))
}

fn listed<'a>(execs: impl IntoIterator<Item = &'a ExecProcess>) -> String {
    some_of(
        execs
            .into_iter()
            .map(|exec| format!("{} in {} for {}", exec.process, exec.place.0, duration::format(exec.age))),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exec(pod: &str, command: &str, age: u64) -> ExecProcess {
        let (place, argv) = ((pod.into(), "main".into()), vec![command.into()]);
        ExecProcess {
            process: format!("{pod} {command} {age}"),
            place,
            argv,
            age: Duration::from_secs(age),
            unplugged: false,
            silence: None,
        }
    }

    fn session(pod: &str, command: &str, age: u64) -> OpenSession {
        let ExecProcess { place, argv, age, .. } = exec(pod, command, age);
        OpenSession { place: Some(place), command: argv, age }
    }

    fn verdict(
        execs: Vec<ExecProcess>,
        streams: usize,
        sessions: &[OpenSession],
    ) -> (Vec<(String, usize)>, bool) {
        let (findings, doubt) =
            judge(execs, &vec![Duration::from_secs(3); streams], sessions, Duration::from_secs(60));
        (findings.into_iter().map(|finding| (finding.subject, finding.count)).collect(), doubt.is_some())
    }

    #[test]
    fn streams_of_unknown_kind_clear_no_process() {
        let three = || Vec::from_iter([100, 200, 300].map(|age| exec("a", "sh", age)));
        assert_eq!(verdict(three(), 0, &[]).0.len(), 3);
        assert_eq!(verdict(three(), 1, &[]), (vec![("exec processes".into(), 2)], true));
        assert_eq!(verdict(three(), 9, &[]), (vec![], true));
        assert_eq!(verdict(vec![exec("a", "sh", 5)], 9, &[]), (vec![], false));
    }

    #[test]
    fn a_stream_clears_one_process_whose_output_it_has_just_carried() {
        let wrote = |ago| ExecProcess { silence: Some(Duration::from_secs(ago)), ..exec("a", "sh", 100) };
        assert_eq!(verdict(vec![wrote(3)], 1, &[]), (vec![], false));
        assert_eq!(verdict(vec![wrote(4)], 1, &[]), (vec![], true));
        assert!(verdict(vec![wrote(3), wrote(3)], 1, &[]).1);
    }

    #[test]
    fn a_session_clears_only_what_it_can_have_started() {
        let forward = OpenSession { place: None, ..session("a", "", 100) };
        let sessions = [session("a", "sh", 101), session("b", "wrapper", 100), forward];
        let live = || vec![exec("a", "sh", 100), exec("b", "worker", 100)];
        assert_eq!(verdict(live(), 3, &sessions), (vec![], false));
        for (extra, subject) in [
            (exec("a", "sh", 500), "a sh 500"),
            (exec("a", "job", 100), "a job 100"),
            (exec("c", "sh", 100), "c sh 100"),
            (exec("a", "sh", 99), "exec processes in a/main"),
        ] {
            let execs = live().into_iter().chain([extra]).collect();
            assert_eq!(verdict(execs, 3, &sessions), (vec![(subject.into(), 1)], false));
        }
    }
}
