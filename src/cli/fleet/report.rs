//! What the plugin prints of a round of answers.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::flags::PluginFormat;
use crate::admin::protocol::{Ended, Session};
use crate::cli::{sessions, status, table};
use crate::fleet::questions::RemoteFinding;
use crate::fleet::summary::NodeSummary;
use crate::fleet::{FleetNode, Round};
use crate::model::text::{escaped, printable};

/// The `version` field of the plugin's JSON.
const VERSION: u32 = 1;
const NO_POD: &str = "no hangup pod is scheduled here";
const WIDE_ONLY: [&str; 6] = ["CONTAINER", "PROTOCOL", "CALLER", "WAITING", "PATH", "GUARD"];
/// How many nodes a finding names, unless the output is wide.
const NODES_NAMED: usize = 5;

#[derive(Default)]
pub struct Printout {
    pub text: String,
    /// For stderr, though nothing is wrong.
    pub notes: Vec<String>,
    pub errors: Vec<anyhow::Error>,
    pub found_fault: bool,
}

#[derive(Serialize)]
struct OnNode<'a, T> {
    node: &'a str,
    #[serde(flatten)]
    item: T,
}

pub fn status(nodes: &[FleetNode], round: Round<NodeSummary>, format: PluginFormat) -> Printout {
    let summaries: BTreeMap<_, _> =
        round.answers.iter().map(|(node, summary)| (&node.name, summary)).collect();
    let entry = |node: &FleetNode| match summaries.get(&node.name) {
        Some(summary) => json!(OnNode { node: &node.name, item: summary }),
        None if node.has_pod() => json!({"node": node.name, "protected": null}),
        None => json!({"node": node.name, "protected": false, "why_not": NO_POD}),
    };
    let unknown = |protected: &str, why: &str| [protected, "", "", "", "", why].map(String::from);
    let wide = format == PluginFormat::Wide;
    let row = |node: &FleetNode| {
        let summary = summaries.get(&node.name);
        let cells = match summary {
            Some(summary) => status::row(summary),
            None if node.has_pod() => unknown("unknown", "it did not answer"),
            None => unknown("no", NO_POD),
        };
        let more = [
            Vec::from_iter(node.pods.iter().map(|pod| pod.name.as_str())).join(","),
            summary.map(|summary| summary.draining_processes.to_string()).unwrap_or_default(),
            summary.and_then(|summary| summary.guard_obstacle.clone()).unwrap_or_default(),
        ];
        [node.name.clone()].into_iter().chain(cells).chain(more.into_iter().filter(|_| wide))
    };
    let more = ["PODS", "DRAINING", "GUARD-OBSTACLE"].into_iter().filter(|_| wide);
    let text = match format {
        PluginFormat::Json => json_line("nodes", nodes.iter().map(entry).collect(), &round),
        _ => table::render(["NODE"].into_iter().chain(status::COLUMNS).chain(more), nodes.iter().map(row)),
    };
    Printout { text, errors: errors(round), ..Printout::default() }
}

pub fn sessions(
    round: Round<Vec<Session>>,
    namespace: Option<&str>,
    format: PluginFormat,
    commands: bool,
) -> Printout {
    let all = flattened(&round);
    let shown = |column: &&str| match *column {
        "COMMAND" => commands,
        _ => format == PluginFormat::Wide || !WIDE_ONLY.contains(column),
    };
    let row = |on: &OnNode<&Session>| {
        let cells = sessions::COLUMNS.into_iter().zip(sessions::row(on.item));
        [on.node.to_owned()].into_iter().chain(cells.filter(|cell| shown(&cell.0)).map(|cell| cell.1))
    };
    let (text, note) = match (format, namespace) {
        (PluginFormat::Json, _) => (json_line("sessions", json!(all), &round), None),
        (_, Some(namespace)) if all.is_empty() => {
            (String::new(), Some(format!("No sessions found in {} namespace.", escaped(namespace))))
        }
        (_, None) if all.is_empty() => (String::new(), Some("No sessions found.".into())),
        _ => (
            table::render(["NODE"].into_iter().chain(sessions::COLUMNS).filter(shown), all.iter().map(row)),
            None,
        ),
    };
    Printout { text, notes: Vec::from_iter(note), errors: errors(round), ..Printout::default() }
}

pub fn killed(round: Round<Vec<Ended>>, format: PluginFormat) -> Printout {
    let (mut lines, mut entries, mut notes) = (String::new(), Vec::new(), Vec::new());
    for OnNode { node, item: Ended { id, command } } in flattened(&round) {
        let place = format!("{id} on {}", escaped(node));
        let detail = command.as_ref().map(|command| printable(&command.describe()));
        lines += &format!("killed {place}\n");
        entries.push(json!({"node": node, "id": id, "detail": detail}));
        notes.extend(detail.map(|detail| format!("hangup: session {place}: {detail}")));
    }
    let text = if format == PluginFormat::Json { json_line("killed", entries.into(), &round) } else { lines };
    Printout { text, notes, errors: errors(round), found_fault: false }
}

/// Nodes are mostly alike, so a finding is printed once, with the nodes that have it.
pub fn doctor(round: Round<Vec<RemoteFinding>>, format: PluginFormat) -> Printout {
    let all = flattened(&round);
    let mut alike: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for OnNode { node, item } in
        all.iter().filter(|on| format == PluginFormat::Wide || on.item.verdict != "ok")
    {
        let rank = ["fail", "warn"].iter().position(|verdict| item.verdict == *verdict).unwrap_or(2);
        alike.entry((rank, &item.verdict, &item.check, &item.detail, &item.fix)).or_default().push(node);
    }
    let mut text = String::new();
    for ((_, verdict, check, detail, fix), mut nodes) in alike {
        let verdict = if verdict == "ok" { verdict.clone() } else { escaped(verdict).to_uppercase() };
        text += &format!("{verdict:6}{:14}{}\n", escaped(check), escaped(detail));
        text.extend(fix.iter().map(|fix| format!("{:20}fix: {}\n", "", escaped(fix))));
        let unnamed = if format == PluginFormat::Wide { 0 } else { nodes.len().saturating_sub(NODES_NAMED) };
        nodes.truncate(nodes.len() - unnamed);
        let rest = if unnamed > 0 { format!(" and {unnamed} more") } else { String::new() };
        text += &format!("{:20}on: {}{rest}\n", "", escaped(&nodes.join(", ")));
    }
    let fails = |findings: &[RemoteFinding]| findings.iter().any(|finding| finding.verdict == "fail");
    let failing = round.answers.iter().filter(|(_, findings)| fails(findings)).count();
    text += &format!("Nodes examined: {}. With a failure: {failing}.\n", round.answers.len());
    if format == PluginFormat::Json {
        text = json_line("findings", json!(all), &round);
    }
    Printout { text, found_fault: failing > 0, errors: errors(round), notes: Vec::new() }
}

fn flattened<T>(round: &Round<Vec<T>>) -> Vec<OnNode<'_, &T>> {
    let answers = round.answers.iter();
    answers.flat_map(|(node, items)| items.iter().map(|item| OnNode { node: &node.name, item })).collect()
}

fn json_line<T>(key: &str, items: Value, round: &Round<T>) -> String {
    let entry = |(node, error): &(FleetNode, anyhow::Error)| json!({"node": node.name, "error": format!("{error:#}")});
    let unanswered: Value = round.failures.iter().map(entry).collect();
    format!("{}\n", json!({"version": VERSION, key: items, "unanswered": unanswered}))
}

fn errors<T>(round: Round<T>) -> Vec<anyhow::Error> {
    round.failures.into_iter().map(|(node, error)| error.context(format!("node {}", node.name))).collect()
}
