//! `hangup demo`, as a new user runs it.

use std::io::Write;
use std::process::Command;
use std::sync::Mutex;

/// The demo has deadlines of seconds, so its runs must not compete for the processor.
static TURN: Mutex<()> = Mutex::new(());

/// Runs the demo behind the words of `wrapper`, checks what it shows with either guard, and returns its text.
fn demo(wrapper: &str) -> String {
    let _turn = TURN.lock();
    let folder = tempfile::tempdir().unwrap();
    let mut words = wrapper.split_whitespace().chain([env!("CARGO_BIN_EXE_hangup"), "demo"]);
    let demo =
        Command::new(words.next().unwrap()).args(words).env_clear().current_dir(&folder).output().unwrap();
    let text = String::from_utf8(demo.stdout).unwrap();
    assert!(demo.status.success(), "{text}{}", String::from_utf8_lossy(&demo.stderr));
    assert_eq!(cells(&text, "short execs"), ["100", "0"], "{text}");
    for story in ["execs killed", "port-forwards killed", "never open a stream", "keep pinging"] {
        assert_eq!(cells(&text, story), ["10", "0"], "{text}");
    }
    assert!(matches!(cells(&text, "slow readers")[..], [lost, "0 B"] if lost != "0 B"), "{text}");
    assert_eq!(cells(&text, "crashes"), ["none, silently", "255, and why"], "{text}");
    assert!(text.contains("SIMULATED") && text.contains("hangup load faults"), "{text}");
    assert!(!text.contains('\x1b'), "colour in a pipe");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    text
}

fn cells<'a>(text: &'a str, story: &str) -> Vec<&'a str> {
    let line = text.lines().find(|line| line.starts_with(' ') && line.contains(story)).expect(story);
    line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).skip(1).collect()
}

/// Whether we are the machine's root, and may make a network namespace and set it up.
fn privileged() -> bool {
    let unmapped = std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    let probe = Command::new("unshare").args(["--net", "ip", "link", "set", "lo", "up"]).output();
    unmapped && probe.is_ok_and(|probe| probe.status.success())
}

/// Writes past the harness, which hides what a passing test prints.
fn skip(what: &str) {
    let _ = writeln!(std::io::stderr(), "SKIPPED: {what} needs root, `unshare` and `ip`");
}

fn assert_paced(text: &str, why: &str) {
    assert!(text.contains("Guard: the pacer") && text.contains(why), "{text}");
    assert!(!text.contains("in mid-upload"), "{text}");
}

#[test]
fn with_no_privilege_it_shows_the_pacer_and_says_why() {
    // Root keeps its user, since another may be unable to reach the binary.
    let powerless = "setpriv --bounding-set=-all --inh-caps=-all";
    let text = demo(if rustix::process::geteuid().is_root() { powerless } else { "" });
    assert_paced(&text, "no network namespace");
}

#[test]
fn it_leaves_a_namespace_that_it_cannot_set_up() {
    if !privileged() {
        return skip("the demo with SYS_ADMIN alone");
    }
    assert_paced(&demo("setpriv --bounding-set=-net_admin --inh-caps=-all"), "no network namespace");
}

#[test]
fn as_root_it_shows_the_takeover_in_a_namespace_of_its_own() {
    if !privileged() {
        return skip("the demo of the takeover");
    }
    // Loopback is down where it starts, so nothing would work there.
    let text = demo("unshare --net");
    assert!(text.contains("Guard: the takeover"), "{text}");
    assert_eq!(cells(&text, "in mid-upload"), ["cut", "whole, exit 0"], "{text}");
}
