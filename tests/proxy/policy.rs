//! Rules from `--policy` reach open sessions, and cut only what they name.

use std::process::{Command, Output};

use tempfile::NamedTempFile;

use crate::support::*;

fn file(rules: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    write(&file, rules);
    file
}

fn write(file: &NamedTempFile, rules: &str) {
    std::fs::write(file, format!("version: 1\nrules:\n{rules}\n")).unwrap();
}

async fn start(file: &NamedTempFile, flags: &[&str]) -> Rig {
    Rig::start(&[&["--policy", file.path().to_str().unwrap()], flags].concat()).await
}

fn check(file: &NamedTempFile, flags: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_hangup"))
        .args(["policy", "check"])
        .arg(file.path())
        .args(flags)
        .output()
        .unwrap()
}

#[tokio::test]
async fn a_file_that_is_changed_broken_and_mended_cuts_only_what_it_names() {
    let file = file("- {name: calm, pods: [db-*]}");
    let rig = start(&file, &[]).await;
    let [web, db, job] =
        join_all(["web-1", "db-1", "job-1"].map(|pod| rig.open(Ask::exec(Wire::SPDY).pod(pod))))
            .await
            .try_into()
            .ok()
            .unwrap();
    assert!(rig.operate(&["sessions", "--pod=db-1"]).await.trim_end().ends_with(" calm"));

    write(&file, "- {name: webs, pods: [web-*], idleTimeout: 100ms}");
    join!(web.client.assert_cut("idle for too long (policy rule webs)"), web.kubelet.read_to_end());

    write(&file, "- maxAge: 1ms\n  pod: [db-*]");
    let complaint = rig.hangup.logged("the last good policy stays in force").await;
    assert!(complaint["error"].as_str().unwrap().contains("line 4: "), "{complaint}");
    rig.hangup.metric_reaches("hangup_policy_reload_failing", 1).await;
    let late = rig.open(Ask::exec(Wire::V5).pod("web-2")).await;
    late.client.assert_cut("policy rule webs").await;
    db.assert_alive().await;

    write(&file, "- maxAge: 1ms\n  pods: [db-*]");
    join!(db.client.assert_cut("maximum age (policy rule 1)"), db.kubelet.read_to_end());
    job.finish(0).await;
    assert_fields(&rig.closed("web-1").await, json!({"reason": "idle_timeout", "rule": "webs"}));
    assert_fields(&rig.closed("db-1").await, json!({"reason": "max_age", "rule": "1"}));
    assert_eq!(rig.closed("job-1").await.get("rule"), None);
    assert_eq!(rig.hangup.metric("hangup_policy_reload_failing").await, 0.0);
    rig.hangup.metric_reaches("hangup_policy_cuts_total", 3).await;
}

#[tokio::test]
async fn observe_covers_a_rule() {
    let file = file("- {maxAge: 1ms, idleTimeout: 1h}");
    let rig = start(&file, &["--observe"]).await;
    let session = rig.exec(Wire::SPDY).await;
    rig.hangup.metric_reaches("hangup_observed_cuts_total", 1).await;
    session.assert_alive().await;
    session.finish(0).await;
}

#[tokio::test]
async fn a_bad_file_stops_the_start() {
    let (file, pki) = (file("- idleTimeout: 15"), Pki::new());
    let hangup =
        Hangup::spawn(Hangup::command(&pki, ([127, 0, 0, 1], 1).into()).arg("--policy").arg(file.path()));
    assert_eq!(hangup.exit().await.code(), Some(1));
    eventually("the complaint", async || hangup.stderr().contains("line 3: idleTimeout").then_some(())).await;
}

#[tokio::test]
async fn a_hidden_rule_fails_the_check_and_not_the_start() {
    let file = file("- {name: all, namespaces: ['*'], maxAge: 1h}\n- {name: calm, pods: [db-*], maxAge: 0}");
    let output = check(&file, &[]);
    let complaint = "line 4: rule calm can never match: rule all takes all its sessions first";
    assert!(output.status.code() == Some(1) && text(&output.stderr).contains(complaint), "{output:?}");
    let rig = start(&file, &[]).await;
    rig.open(Ask::exec(Wire::SPDY).pod("db-1")).await.finish(0).await;
    assert_fields(&rig.closed("db-1").await, json!({"rule": "all"}));
}

#[test]
fn check_reads_the_charts_values_from_stdin() {
    let values = NamedTempFile::new().unwrap();
    std::fs::write(&values, "trust: auto\npolicy:\n  rules: [{kinds: [attach], stallTimeout: 30s}]").unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_hangup"))
        .args(["policy", "check", "-", "-n", "ci", "--kind", "attach"])
        .stdin(values.reopen().unwrap())
        .output()
        .unwrap();
    assert!(output.status.success() && text(&output.stdout).contains("  stallTimeout: 30s\n"), "{output:?}");
}

#[test]
fn check_says_which_rule_a_session_would_get() {
    let file = file(
        "- {name: shells, namespaces: [prod-*], tty: true, idleTimeout: 15m}\n- {namespaces: [ci], pods: [a]}",
    );
    for (flags, code, start) in [
        (&[][..], 0, "valid: 2 rules"),
        (&["-n", "prod-eu", "--tty"], 0, "rule shells\n  idleTimeout: 15m\n"),
        (&["-n", "prod-eu"], 0, "no rule matches"),
        (&["-n", "ci", "--pod", "a", "--kind", "port-forward"], 0, "rule 2\n"),
        (&["-n", "ci"], 2, "hangup: --pod is needed"),
    ] {
        let output = check(&file, flags);
        let said = text(&[output.stdout, output.stderr].concat());
        assert!(output.status.code() == Some(code) && said.starts_with(start), "{flags:?}: {said}");
    }
    write(&file, "- tty: true\n  maxage: 1h");
    let output = check(&file, &[]);
    assert!(output.status.code() == Some(1) && text(&output.stderr).contains("line 4: "), "{output:?}");
}
