//! `hangup load report`, on runs that version 1 of the format saved from a real cluster.

use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const WITHOUT: &str = include_str!("fixtures/load-v1-without-hangup.json");
const WITH: &str = include_str!("fixtures/load-v1-with-hangup.json");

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
    let cells: Vec<_> = row.split("<td>").skip(1).collect();
    assert!(matches!(cells[..], [left, right] if left.contains(">LEAK<") && right.contains(">ok<")), "{row}");
    assert!(page.contains("open file descriptors") && page.contains("echo: latency"));
    for forbidden in ["<script", "src=", "href=", "url(", "@import", "NaN"] {
        assert!(!page.contains(forbidden), "{forbidden}");
    }
}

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
