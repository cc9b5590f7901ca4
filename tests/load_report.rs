//! `hangup load report`, on runs that release 5b6a7f9 saved from a real cluster.

use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const WITHOUT: &str = include_str!("fixtures/load-v1-without-hangup.json");
const WITH: &str = include_str!("fixtures/load-v1-with-hangup.json");
const FAULTS: &str = include_str!("fixtures/load-v1-faults.json");

fn report(runs: &[&str], flags: &[&str]) -> (Output, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_hangup"));
    command.args(["load", "report"]).args(flags).current_dir(&folder);
    for (index, run) in runs.iter().enumerate() {
        let name = format!("{index}.json");
        std::fs::write(folder.path().join(&name), run).unwrap();
        command.arg(name);
    }
    (command.output().unwrap(), folder)
}

fn printed(runs: &[&str], flags: &[&str]) -> String {
    let (output, _) = report(runs, flags);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn sets_two_runs_side_by_side_on_a_page_that_loads_nothing() {
    let page = printed(&[WITHOUT, WITH], &["--html", "-"]);
    let row = page.lines().find(|line| line.starts_with("<tr><th scope=\"row\">blocked-stdin")).unwrap();
    let cells: Vec<_> = row.split("<td ").skip(1).collect();
    assert!(matches!(cells[..], [left, right] if left.contains(">LEAK<") && right.contains(">ok<")), "{row}");
    assert!(page.contains("open file descriptors") && page.contains("echo: latency"));
    for forbidden in ["<script", "src=", "href=", "url(", "@import", "NaN"] {
        assert!(!page.contains(forbidden), "{forbidden}");
    }
}

#[test]
fn opens_with_the_verdict_and_sets_two_runs_side_by_side() {
    let verdict = "the kubelet leaks, and idle shells stay open.";
    assert!(printed(&[WITHOUT], &[]).starts_with(&format!("On this cluster, {verdict}\n")));
    let page = printed(&[WITHOUT, WITH], &["--html", "-"]);
    assert!(page.contains(&format!("<h1><span>without hangup: {verdict}</span>")));
    let text = printed(&[WITHOUT, WITH], &[]);
    let in_order = |start: &str, left: &str, right: &str| {
        let line = text.lines().find(|line| line.trim_start().starts_with(start)).expect(start);
        assert!(line.split_once(left).is_some_and(|(_, rest)| rest.contains(right)), "{line}");
    };
    in_order("PROMISE", "WITHOUT HANGUP", "WITH HANGUP");
    in_order("No kubelet leak", "BROKEN", "kept");
    in_order("Idle means idle", "BROKEN", "kept");
    in_order("No lost output", "not tried", "not tried");
    in_order("LEAK", "fds stayed open", "ok: 10 sessions");
    assert!(text.contains("Clients are killed while") && text.lines().all(|line| line.chars().count() <= 80));
}

#[test]
fn a_scenario_that_was_skipped_is_listed_as_not_tried_with_its_reason() {
    let text = printed(&[FAULTS], &[]);
    assert!(text.contains("not tried: it needs --deaf-port"), "{text}");
    assert!(
        text.contains("No lost output    BROKEN") && text.contains("Idle means idle   not tried"),
        "{text}"
    );
    assert!(printed(&[FAULTS, WITH], &["--html", "-"]).contains(">not in this run<"));
}

#[test]
fn calls_a_promise_kept_only_when_the_run_has_shown_it() {
    let standing = |pointer: &str, value: Value| {
        let mut run: Value = serde_json::from_str(WITH).unwrap();
        *run.pointer_mut(pointer).unwrap() = value;
        let text = printed(&[&run.to_string()], &[]);
        let rest = text.lines().find_map(|line| line.strip_prefix("No kubelet leak")).unwrap();
        rest.trim_start().split(':').next().unwrap().to_owned()
    };
    let echo = serde_json::from_str::<Value>(WITH).unwrap()["scenarios"][5].clone();
    for (pointer, value, expected) in [
        ("/label", json!("unchanged"), "kept"),
        ("/scenarios/5/verdict", json!("leak"), "BROKEN"),
        ("/scenarios/1/verdict", json!("failed"), "inconclusive"),
        ("/scenarios/1/verdict", json!("inconclusive"), "inconclusive"),
        ("/interrupted", json!(true), "inconclusive"),
        ("/scenarios", json!([echo]), "not tried"),
        ("/scenarios", json!([]), "not tried"),
    ] {
        assert_eq!(standing(pointer, value), expected, "{pointer}");
    }
}

/// A run behind hangup in which so many readers lost output in `slow-download` and `slower-download`.
fn downloads(path: &str, damaged: &[u64]) -> Value {
    let mut run: Value = serde_json::from_str(WITH).unwrap();
    run["kubectl_path"] = json!(path);
    run["hangup_deadlines"] = json!("version=1 upgrade=30s half-close=30s blind-stall=5m idle=4h");
    for (index, (name, &damaged)) in ["slow-download", "slower-download"].iter().zip(damaged).enumerate() {
        let outcome = &mut run["scenarios"][index];
        (outcome["name"], outcome["damaged"]) = (json!(name), json!(damaged));
        outcome["verdict"] = json!(if damaged > 0 { "lost_output" } else { "ok" });
    }
    run
}

#[test]
fn output_is_called_safe_only_where_the_hardest_case_held() {
    for (path, detour, damaged, standing, cure) in [
        ("websocket", false, &[0, 0][..], "kept", false),
        ("spdy", false, &[0, 0], "kept", false),
        ("spdy", false, &[0], "partly kept", false),
        ("websocket", true, &[0, 0], "partly kept", false),
        ("websocket", false, &[0, 1], "BROKEN", false),
        ("translated", false, &[0, 0], "partly kept", true),
        ("translated", false, &[0, 6], "partly kept", true),
        ("translated", true, &[0, 6], "BROKEN", true),
        ("translated", false, &[1, 6], "BROKEN", true),
    ] {
        let mut run = downloads(path, damaged);
        run["detour"] = json!(detour);
        let text = printed(&[&run.to_string()], &[]);
        assert!(text.contains(&format!("No lost output    {standing}:")), "{path} {damaged:?}\n{text}");
        assert_eq!(text.contains("--feature-gates="), cure, "{text}");
        assert_eq!(text.contains("Of 7 short downloads, none"), damaged == [1, 6], "{text}");
        assert_eq!(text.contains("No kubelet leak   kept"), !detour, "{text}");
    }
}

#[test]
fn a_deadline_that_the_run_did_not_wait_for_is_shown_with_its_value() {
    for verdict in ["inconclusive", "skipped"] {
        let mut run = downloads("spdy", &[]);
        let idle = &mut run["scenarios"][4];
        (idle["verdict"], idle["deadline"]) = (json!(verdict), json!("4h"));
        idle["wait_longer"] = json!("--idle-timeout 4h");
        let page = printed(&[&run.to_string()], &["--html", "-"]);
        assert!(page.contains(">configured</b> hangup is set to close an idle shell after 4h."), "{page}");
        assert!(!page.contains("inconclusive") && !page.contains("close on time"), "{page}");
    }
}

/// Both are `hangup load blocked-stdin blocked-stdin blocked-stdin silent-upgrade idle-pings echo --pod box
/// --settle 25s --idle-timeout 15s --keystrokes 200` in the lab. hangup ran with `--dead-peer-timeout 3s
/// --blind-stall-timeout 5s --upgrade-timeout 10s --idle-timeout-tty 15s`.
#[test]
fn the_plot_in_the_readme_is_drawn_from_these_runs() {
    assert_eq!(printed(&[WITHOUT, WITH], &["--svg", "-"]), include_str!("../docs/img/leak.svg"));
}

#[test]
fn text_in_a_saved_run_stays_text() {
    let hostile = json!("<b onclick=\"x\">\u{1b}[2J");
    let mut run: Value = serde_json::from_str(WITHOUT).unwrap();
    for field in ["label", "target", "hangup_version", "cleanup_error"] {
        run[field] = hostile.clone();
    }
    for field in ["name", "protocol", "detail"] {
        run["scenarios"][0][field] = hostile.clone();
    }
    run["scenarios"][4]["verdict"] = json!("inconclusive");
    run["scenarios"][4]["wait_longer"] = hostile.clone();
    run["scenarios"][4]["deadline"] = hostile.clone();
    run["versions"] = json!({"apiserver": hostile, "runtime": hostile, "hangup": hostile});
    run["not_tried"] = json!([{"fault": hostile, "reason": hostile}]);
    let (page, table) = (printed(&[&run.to_string()], &["--html", "-"]), printed(&[&run.to_string()], &[]));
    assert!(page.contains("&lt;b onclick=&quot;x") && !page.contains("<b onclick") && !page.contains('\x1b'));
    assert!(table.contains("\\u{1b}[2J") && !table.contains('\x1b'));
}

#[test]
fn refuses_what_it_cannot_read_and_never_overwrites_a_run() {
    let newer = WITH.replacen("\"version\": 1", "\"version\": 2", 1);
    for (run, flags, cause) in [
        (&*newer, &[][..], "version 2"),
        (&WITH[..WITH.len() / 2], &[], "not a run"),
        ("{}", &[], "not a run"),
        (WITH, &["--html", "./0.json"], "overwritten"),
    ] {
        let (output, folder) = report(&[run], flags);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains("0.json") && said.contains(cause), "{said}");
        assert_eq!(std::fs::read_to_string(folder.path().join("0.json")).unwrap(), run);
    }
}
