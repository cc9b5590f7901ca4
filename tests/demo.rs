//! `hangup demo`, as a new user runs it.

use std::process::Command;

#[test]
fn shows_each_fault_without_hangup_and_none_with_it() {
    let folder = tempfile::tempdir().unwrap();
    let demo = Command::new(env!("CARGO_BIN_EXE_hangup"))
        .arg("demo")
        .env_clear()
        .current_dir(&folder)
        .output()
        .unwrap();
    let text = String::from_utf8(demo.stdout).unwrap();
    assert!(demo.status.success(), "{text}{}", String::from_utf8_lossy(&demo.stderr));
    let cells = |story: &str| -> Vec<&str> {
        let line = text.lines().find(|line| line.contains(story)).expect(story);
        line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).skip(1).collect()
    };
    assert_eq!(cells("short execs"), ["100", "0"], "{text}");
    for story in ["execs killed", "port-forwards killed", "never open a stream", "keep pinging"] {
        assert_eq!(cells(story), ["10", "0"], "{text}");
    }
    assert!(matches!(cells("slow readers")[..], [lost, "0 B"] if lost != "0 B"), "{text}");
    assert_eq!(cells("crashes"), ["none, silently", "255, and why"], "{text}");
    assert!(text.contains("SIMULATED") && text.contains("hangup load faults"), "{text}");
    assert!(!text.contains('\x1b'), "colour in a pipe");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
