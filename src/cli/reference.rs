//! Generates the manual's reference tables, and fails when a page differs from them.
//!
//! `UPDATE_DOCS=1 cargo test --lib reference` rewrites the pages.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::{Arg, Command, CommandFactory};

use crate::telemetry::{MetricFamily, Shape, catalog};

const BEGIN: &str = "<!-- generated -->\n";
const END: &str = "<!-- end -->\n";

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn check(page: &str, tables: &str) {
    let text = std::fs::read_to_string(in_repository(page)).unwrap();
    let (before, rest) = text.split_once(BEGIN).unwrap();
    let fresh = [before, BEGIN, tables, END, rest.split_once(END).unwrap().1].concat();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(in_repository(page), fresh).unwrap();
    }
    assert!(text == fresh, "{page} is out of date: run `UPDATE_DOCS=1 cargo test --lib reference`");
}

fn row(cells: &[&str]) -> String {
    let cell = |text: &&str| text.replace('|', "\\|").replace('\n', " ");
    format!("| {} |\n", cells.iter().map(cell).collect::<Vec<_>>().join(" | "))
}

fn heading(cells: &[&str]) -> String {
    format!("\n{}{}|\n", row(cells), "|---".repeat(cells.len()))
}

fn quoted(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    words.into_iter().map(|word| format!("`{}`", word.as_ref())).collect::<Vec<_>>().join(", ")
}

/// A flag that several commands share is described under the first, and only named under the others.
fn commands(command: &Command, name: &str, described: &mut BTreeMap<String, String>) -> String {
    let mut text = format!("\n## {name}\n\n{}.\n", command.get_about().expect(name));
    let (mut groups, mut shared) = (BTreeMap::<_, String>::new(), BTreeMap::<_, Vec<_>>::new());
    for arg in command.get_arguments().filter(|arg| !arg.is_hide_set()) {
        let row = flag(arg, name);
        match described.entry(row.clone()).or_insert_with(|| name.into()) {
            first if first == name => groups.entry(arg.get_help_heading()).or_default().push_str(&row),
            first => shared.entry(first.clone()).or_default().push(spelling(arg)),
        }
    }
    for (group, rows) in groups {
        text += &(heading(&[group.unwrap_or("Flag"), "Default", "Meaning"]) + &rows);
    }
    for (first, flags) in shared {
        text += &format!("\nAs for [{first}](#{}): {}.\n", first.replace(' ', "-"), quoted(flags));
    }
    for child in command.get_subcommands().filter(|child| !child.is_hide_set()) {
        text += &commands(child, &format!("{name} {}", child.get_name()), described);
    }
    text
}

fn spelling(arg: &Arg) -> String {
    arg.get_long().map_or_else(|| arg.get_id().as_str().to_uppercase(), |long| format!("--{long}"))
}

fn flag(arg: &Arg, command: &str) -> String {
    let help = arg.get_help().unwrap_or_else(|| panic!("`{command} {}` has no help", spelling(arg)));
    let mut meaning = help.to_string();
    if arg.get_action().takes_values() && !arg.get_possible_values().is_empty() {
        let choices = arg.get_possible_values();
        meaning += &format!(". One of {}", quoted(choices.iter().map(|choice| choice.get_name())));
    }
    let names = arg.get_short().map(|short| format!("-{short}")).into_iter().chain([spelling(arg)]);
    let variable = arg.get_env().map(|variable| variable.to_string_lossy().into_owned());
    let defaults = arg.get_default_values().iter().map(|value| value.to_string_lossy());
    row(&[&quoted(names.chain(variable)), &quoted(defaults), &meaning])
}

#[test]
fn flags() {
    let described = &mut BTreeMap::new();
    let own = commands(&super::Cli::command(), "hangup", described);
    check("docs/flags.md", &(own + &commands(&super::fleet::Plugin::command(), "kubectl hangup", described)));
}

/// Each key of values.yaml has its comment directly above it.
#[test]
fn chart_values() {
    let values = std::fs::read_to_string(in_repository("deploy/chart/values.yaml")).unwrap();
    let (mut path, mut comment) = (Vec::new(), Vec::new());
    let mut table = heading(&["Value", "Default", "Meaning"]);
    for line in values.lines().filter(|line| !line.is_empty()) {
        let text = line.trim_start();
        if let Some(words) = text.strip_prefix('#') {
            comment.push(words.trim());
        } else if let Some((key, default)) = text.split_once(':').filter(|_| !text.starts_with('-')) {
            path.truncate((line.len() - text.len()) / 2);
            path.push(key);
            assert!(!comment.is_empty(), "the chart's {} has no comment", path.join("."));
            let default = quoted(Some(default.trim()).filter(|default| !default.is_empty()));
            table += &row(&[&quoted([path.join(".")]), &default, &std::mem::take(&mut comment).join(" ")]);
        }
    }
    check("docs/values.md", &table);
}

#[test]
fn metrics() {
    let page = [
        metric_table(&[catalog::ALWAYS, catalog::FRACTIONAL].concat()),
        "\n## The node\n\nThese exist while the backstop runs.\n".into(),
        metric_table(catalog::BACKSTOP),
        "\nThe rest exist only with `--node-audit-interval`, and only for the checks that it runs.\n".into(),
        metric_table(catalog::NODE_AUDIT),
    ];
    check("docs/metrics.md", &page.concat());
}

fn metric_table(families: &[&MetricFamily]) -> String {
    let mut table = heading(&["Metric", "Type", "Labels", "Meaning"]);
    for metric in families {
        let kind = match metric.shape {
            Shape::Counter => "counter",
            Shape::Gauge => "gauge",
            Shape::Histogram(_) => "histogram",
        };
        let label = |(name, values): &(&str, &[&str])| match values {
            [] => quoted([name]),
            _ => format!("`{name}`: {}", quoted(*values)),
        };
        let labels = metric.labels.iter().map(label).collect::<Vec<_>>().join("; ");
        table += &row(&[&quoted([metric.name]), kind, &labels, metric.help]);
    }
    table
}
