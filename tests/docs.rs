//! The manual's links lead somewhere, and its man pages can be written.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

fn pages() -> Vec<PathBuf> {
    let root = env!("CARGO_MANIFEST_DIR");
    let found = ["*.md", "docs/*.md"].map(|pattern| glob::glob(&format!("{root}/{pattern}")).unwrap());
    found.into_iter().flatten().map(Result::unwrap).collect()
}

/// As GitHub names them.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |line: &str| {
        let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        Some(title.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect())
    };
    fs::read_to_string(page).unwrap().lines().filter_map(anchor).collect()
}

#[test]
fn every_link_has_its_file_and_its_heading() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || anchors(&target).iter().any(|its| its == anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 50 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_names_every_page() {
    let readme = include_str!("../README.md");
    for page in pages().iter().filter(|page| !page.ends_with("README.md")) {
        let name = page.strip_prefix(env!("CARGO_MANIFEST_DIR")).unwrap().display();
        assert!(readme.contains(&format!("]({name}")), "{name}");
    }
}

/// `tests/install` runs the first command and `.ci/run` the second. The cluster tests run the install page's.
#[test]
fn the_readmes_commands_are_ones_that_tests_run() {
    let commands = |page: &'static str| {
        page.lines().filter_map(|line| Some(line.strip_prefix("    ")?.split("  #").next()?.trim()))
    };
    let install = include_str!("../docs/operations.md").split("\n## ").nth(1).unwrap();
    let expected = ["cargo test"].into_iter().chain(commands(install)).chain(["hangup load faults"]);
    assert_eq!(Vec::from_iter(commands(include_str!("../README.md")).skip(1)), Vec::from_iter(expected));
}

#[test]
fn man_pages_cover_the_commands_and_the_plugin() {
    let folder = tempfile::tempdir().unwrap();
    let status = Command::new(env!("CARGO_BIN_EXE_hangup")).arg("man").arg(folder.path()).status().unwrap();
    assert!(status.success());
    for (page, flag) in
        [("hangup-serve.1", r"\-\-idle\-timeout"), ("kubectl-hangup-sessions.1", r"\-\-watch")]
    {
        assert!(fs::read_to_string(folder.path().join(page)).unwrap().contains(flag), "{page}");
    }
}
