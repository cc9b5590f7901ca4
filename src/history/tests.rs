use std::fs;
use std::io::Write;
use std::path::Path;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::apiserver_log::ApiserverLog;
use super::reader::{self, HistoryFilter};
use super::writer::HistoryWriter;
use super::{PastSession, files, users};
use crate::model::lock;
use crate::telemetry::audit::OpenLines;

const MIB: u64 = 1 << 20;

fn time(seconds: f64) -> Timestamp {
    Timestamp::from_millisecond(1_600_000_000_000 + (seconds * 1000.0) as i64).unwrap()
}

fn line(event: &str, id: u64, seconds: f64) -> Vec<u8> {
    let cause = (event == "close").then_some("completed");
    let line = json!({
        "version": 1, "time": time(seconds), "event": event, "id": id, "kind": "exec", "cause": cause,
        "namespace": "dev", "pod": format!("pod-{id}"), "later": "x".repeat(400),
    });
    format!("{line}\n").into()
}

/// Each session's id and cause, and the count of damaged lines.
fn read(folder: &Path, filter: &HistoryFilter) -> (Vec<String>, u64) {
    let mut found = Vec::new();
    let damaged = reader::read(folder, filter, |session| found.push(session)).unwrap();
    found.sort_by_key(|session| session.id);
    (found.iter().map(|session| format!("{} {}", session.id, session.cause)).collect(), damaged)
}

#[test]
fn two_writers_stay_within_the_size_and_a_long_session_outlasts_its_file() {
    let (folder, open) = (tempfile::tempdir().unwrap(), OpenLines::default());
    fs::write(folder.path().join("notes.jsonl"), "not ours").unwrap();
    let mut writers =
        [open.clone(), OpenLines::default()].map(|it| HistoryWriter::new(folder.path(), MIB, it));
    lock(&open).insert(1, line("open", 1, 0.0).into());
    writers[0].append(&line("open", 1, 0.0)).unwrap();
    for id in 2..3000 {
        writers[id as usize % 2].append(&[line("open", id, 1.0), line("close", id, 2.0)].concat()).unwrap();
        let size: u64 = files::list(folder.path()).unwrap().iter().map(|(_, found)| found.len()).sum();
        assert!(size <= MIB + 2048, "{size}");
    }
    let (found, damaged) = read(folder.path(), &HistoryFilter::default());
    assert!((800..1000).contains(&found.len()) && damaged == 0, "{} {damaged}", found.len());
    assert_eq!([&found[0], &found[found.len() - 1]], ["1 open", "2999 completed"]);
    assert!(folder.path().join("notes.jsonl").exists());
}

#[test]
fn a_missing_close_is_a_crash_only_if_its_writer_died_unfinished() {
    let folder = tempfile::tempdir().unwrap();
    let [_living, stopped, crashed] = [1, 2, 3].map(|id| {
        let (mut file, _) = files::create(folder.path(), id).unwrap();
        file.write_all(&line("open", id as u64, 0.0)).unwrap();
        file
    });
    files::finish(&stopped).unwrap();
    // Closing would leave the lock with a child that another test is just starting.
    [stopped, crashed].iter().for_each(|file| file.unlock().unwrap());
    assert_eq!(read(folder.path(), &HistoryFilter::default()).0, ["1 open", "2 unknown", "3 crashed"]);
}

#[test]
fn a_torn_line_costs_no_other_and_a_close_alone_tells_the_session() {
    let folder = tempfile::tempdir().unwrap();
    let torn = &line("open", 2, 0.0)[..100];
    let lines = [&line("close", 1, 1.0)[..], torn, b"\n\xff\0\n", &line("close", 2, 1.0), torn].concat();
    files::create(folder.path(), 1).unwrap().0.write_all(&lines).unwrap();
    // The process that records a crash may have begun its file before the one that crashed.
    files::create(folder.path(), 2).unwrap().0.write_all(&line("open", 1, 0.0)).unwrap();
    let (found, damaged) = read(folder.path(), &HistoryFilter::default());
    assert_eq!((found.join(", "), damaged), ("1 completed, 2 completed".into(), 2));
}

#[test]
fn sessions_that_opened_while_nothing_could_be_written_are_written_later() {
    let (top, open) = (tempfile::tempdir().unwrap(), OpenLines::default());
    let folder = top.path().join("history");
    fs::write(&folder, "in the way").unwrap();
    let mut writer = HistoryWriter::new(&folder, MIB, open.clone());
    lock(&open).insert(1, line("open", 1, 0.0).into());
    assert!(writer.append(&line("open", 1, 0.0)).is_err());
    fs::remove_file(&folder).unwrap();
    for _ in 0..2 {
        writer.beat();
        assert_eq!(read(&folder, &HistoryFilter::default()), (vec!["1 open".into()], 0));
        fs::remove_dir_all(&folder).unwrap();
    }
}

#[test]
fn a_time_picks_the_sessions_that_were_open_then() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = HistoryWriter::new(folder.path(), MIB, OpenLines::default());
    let lines =
        [("open", 1, 0.5), ("close", 1, 10.2), ("open", 2, 10.7), ("close", 2, 20.0), ("open", 3, 15.0)];
    lines.into_iter().for_each(|(event, id, at)| writer.append(&line(event, id, at)).unwrap());
    let picked = |since: Option<f64>, at: Option<f64>| {
        let filter = HistoryFilter { since: since.map(time), at: at.map(time), ..HistoryFilter::default() };
        read(folder.path(), &filter).0.join(", ")
    };
    assert_eq!(picked(None, Some(0.0)), "1 completed");
    assert_eq!(picked(None, Some(10.0)), "1 completed, 2 completed");
    assert_eq!(picked(None, Some(99.0)), "3 open");
    assert_eq!(picked(Some(11.0), None), "2 completed, 3 open");
}

fn session(at: f64, tty: bool) -> PastSession {
    PastSession {
        namespace: "dev".into(),
        pod: "web".into(),
        container: "main".into(),
        kind: "exec".into(),
        tty,
        start: time(at),
        caller: Some("apiserver".into()),
        via: "translator".into(),
        ..PastSession::default()
    }
}

fn request(user: &str, at: f64, query: &str) -> Value {
    json!({
        "auditID": user, "stage": "ResponseStarted", "verb": "get", "user": {"username": user},
        "requestURI": format!("/api/v1/namespaces/dev/pods/web/exec?{query}"), "sourceIPs": ["192.0.2.1"],
        "objectRef": {"resource": "pods", "namespace": "dev", "name": "web", "subresource": "exec"},
        "requestReceivedTimestamp": time(at),
    })
}

fn with(mut event: Value, more: Value) -> Value {
    event.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    event
}

fn named(sessions: &mut [PastSession], events: &[Value]) -> Vec<String> {
    let mut log = ApiserverLog::about(sessions);
    log.read(String::from_iter(events.iter().map(|event| format!("{event}\r\n"))).as_bytes()).unwrap();
    users::name(sessions, log.into_requests(), "apiserver");
    let names = |session: &PastSession| match &session.users[..] {
        [] => session.matched.clone().unwrap(),
        users => Vec::from_iter(users.iter().map(ToString::to_string)).join(" or "),
    };
    sessions.iter().map(names).collect()
}

#[test]
fn a_terminal_tells_a_shell_from_a_job_and_two_shells_at_once_are_not_guessed() {
    let events = [request("ann", 0.0, "tty=true"), request("job", 0.0, "tty=False")];
    assert_eq!(named(&mut [session(0.1, true), session(0.1, false)], &events), ["ann", "job"]);
    let events = [request("ann", 0.0, "tty=1"), request("bob", 0.2, "tty=1")];
    assert_eq!(named(&mut [session(0.1, true), session(0.3, true)], &events), ["ann or bob"; 2]);
    let events = [request("ann", 0.0, "tty=1"), request("bob", 3.0, "tty=1")];
    assert_eq!(named(&mut [session(3.1, true), session(0.1, true)], &events), ["bob", "ann"]);
}

#[test]
fn no_session_is_laid_to_a_request_that_cannot_have_opened_it() {
    let events = [
        request("refused", 20.0, ""),
        with(request("refused", 20.0, ""), json!({"responseStatus": {"code": 403}})),
        with(request("over", 15.0, ""), json!({"stage": "ResponseComplete", "stageTimestamp": time(16.0)})),
        request("early", 5.0, ""),
        request("late", 22.0, ""),
        request("elsewhere", 20.0, "container=other"),
    ];
    assert_eq!(named(&mut [session(20.1, false)], &events), ["none"]);

    let ann = [request("ann", 0.0, "")];
    let direct = PastSession { caller: Some("mallory".into()), ..session(0.1, false) };
    let claimed_address = Some("192.0.2.9".into());
    let relayed = PastSession { via: "relay".into(), claimed_address, ..session(0.2, false) };
    let slow = PastSession { setup_seconds: 60.0, ..session(60.3, false) };
    assert_eq!(named(&mut [direct, relayed, slow], &ann), ["direct", "none", "ann"]);
}

#[test]
fn only_a_deletion_during_the_session_explains_its_sigkill() {
    let object = json!({"resource": "pods", "namespace": "dev", "name": "web"});
    let deletion = with(request("ops", 50.0, ""), json!({"verb": "delete", "objectRef": object}));
    let mut sessions = [(0.0, 40.0), (10.0, 80.0), (90.0, 99.0)].map(|(start, end)| PastSession {
        end: Some(time(end)),
        cause: "sigkill".into(),
        ..session(start, false)
    });
    named(&mut sessions, &[deletion]);
    assert_eq!(sessions.each_ref().map(|it| it.cause.as_str()), ["sigkill", "pod_deleted", "sigkill"]);
    assert_eq!(sessions[1].killed_by.as_deref(), Some("ops"));
}

#[test]
fn a_file_of_another_kind_is_not_taken_for_a_log_with_no_requests() {
    assert!(ApiserverLog::about(&[]).read(&line("open", 1, 0.0)[..]).is_err());
}
