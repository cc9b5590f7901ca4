//! The history tells of sessions after their process has gone, and its failures cost no session anything.

use rustix::process::Signal;

use crate::support::*;

async fn keeping(folder: &std::path::Path) -> Rig {
    Rig::start(&["--node-name=node1", &format!("--history-dir={}", folder.display())]).await
}

async fn history(folder: &std::path::Path, flags: &[&str]) -> String {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_hangup"));
    command.env_clear().arg("history").args(flags).arg("--history-dir").arg(folder);
    text(&patiently("the history", command.output()).await.unwrap().stdout)
}

/// Waits until the pod's one session has this cause.
async fn ended(folder: &std::path::Path, pod: &str, cause: &str) -> Value {
    eventually(&format!("{pod} to be {cause}"), async || {
        let listing: Value =
            serde_json::from_str(&history(folder, &["--pod", pod, "-o", "json"]).await).ok()?;
        let [session] = &listing["sessions"].as_array()?[..] else { return None };
        (session["cause"] == cause).then(|| session.clone())
    })
    .await
}

#[tokio::test]
async fn a_kill_tells_the_client_why_and_the_history_also_who() {
    let folder = tempfile::tempdir().unwrap();
    let rig = keeping(folder.path()).await;
    for wire in [Wire::SPDY, Wire::V5] {
        let session = rig.exec(wire).await;
        session.assert_alive().await;
        rig.operate(&["kill", "--pod", &session.pod, "--by=ann", "--reason=node \x1b[2Jpatch"]).await;
        session.client.assert_cut("operator: node \\u{1b}[2Jpatch").await;
        let expected = json!({"node": "node1", "killed_by": "ann", "kill_reason": "node \\u{1b}[2Jpatch"});
        assert_fields(&ended(folder.path(), &session.pod, "killed").await, expected);
    }
    assert_eq!(history(folder.path(), &["-o", "wide"]).await.matches("patch (by ann)").count(), 2);
    assert_eq!(rig.hangup.metric("hangup_abnormal_ends_total default killed").await, 2.0);
}

#[tokio::test]
async fn a_crash_ends_only_its_own_sessions_and_another_process_closes_them() {
    let folder = tempfile::tempdir().unwrap();
    let (old, new) = join!(keeping(folder.path()), keeping(folder.path()));
    let spared = old.open(Ask::exec(Wire::SPDY).pod("spared")).await;
    let _lost = new.open(Ask::exec(Wire::SPDY).pod("lost")).await;
    new.open(Ask::exec(Wire::SPDY).pod("done")).await.finish(3).await;
    assert_eq!(ended(folder.path(), "done", "completed").await["explanation"], "the command exited with 3");
    let open = ended(folder.path(), "lost", "open").await;

    new.hangup.signal(Signal::KILL);
    let close = old.closed("lost").await;
    assert_fields(&close, json!({"id": open["id"], "reason": "crashed", "node": "node1", "version": 1}));
    let expected = json!({"start": open["start"], "end": close["time"]});
    assert_fields(&ended(folder.path(), "lost", "crashed").await, expected);
    assert_eq!(old.hangup.metric("hangup_abnormal_ends_total default").await, 1.0);
    ended(folder.path(), "spared", "open").await;

    old.hangup.terminate();
    spared.finish(137).await;
    old.hangup.exit().await;
    ended(folder.path(), "spared", "sigkill").await;
    let mut files = std::fs::read_dir(folder.path()).unwrap();
    assert!(files.all(|file| file.unwrap().metadata().unwrap().permissions().readonly()));
}

#[tokio::test]
async fn no_folder_and_no_apiserver_cost_a_session_nothing() {
    let rig = Rig::start(&["--history-dir=/dev/null/history", "--events=on"]).await;
    for code in [137, 0] {
        let session = rig.exec(Wire::SPDY).await;
        session.assert_alive().await;
        session.finish(code).await;
    }
    rig.hangup.logged("cannot write the history").await;
    rig.hangup.metric_reaches("hangup_log_lines_dropped_total history", 4).await;
    rig.hangup.metric_reaches("hangup_events_total failed", 1).await;
}
