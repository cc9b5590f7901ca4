//! One or two runs for the terminal.

use comfy_table::{ColumnConstraint, Table, Width, presets};

use super::descriptions::description;
use super::promises::{CURE, CURES, Promise, caveats, headline, needs_cure};
use super::{by_scenario, circumstances, figures, not_tried, setup_of};
use crate::load::results::{LoadRun, ScenarioResult};
use crate::model::text::escaped;

/// The width of the column of names.
const MARGIN: u16 = 18;
const GAP: u16 = 2;
/// A space at which no line is broken.
const GLUE: &str = "\u{a0}";

/// `columns` is the terminal's width.
pub fn text(runs: &[LoadRun], columns: u16) -> String {
    let width = columns.clamp(60, 120);
    let paragraph = |text: &str| layout(&[(escaped(text), width)]);
    let row = |name: &str, cells: Vec<Vec<String>>| {
        let share = (width - MARGIN) / cells.len() as u16;
        let cell =
            |lines: Vec<String>| (Vec::from_iter(lines.iter().map(|line| escaped(line))).join("\n"), share);
        layout(&Vec::from_iter([(escaped(name), MARGIN)].into_iter().chain(cells.into_iter().map(cell))))
    };
    let heading = |title: &str| {
        let labels =
            runs.iter().map(|run| Vec::from_iter((runs.len() > 1).then(|| run.label.to_uppercase())));
        format!("\n{}", row(title, labels.collect()))
    };

    let opening = runs.iter().flat_map(|run| [headline(run, runs)].into_iter().chain(caveats(run)));
    let mut out: String = opening.map(|text| paragraph(&text)).collect();
    out += &heading("PROMISE");
    for promise in Promise::ALL {
        let findings = runs.iter().map(|run| promise.judge(run));
        let cells =
            findings.map(|finding| vec![format!("{}: {}", finding.standing.label(), finding.meaning)]);
        out += &row(promise.label(), cells.collect());
    }
    if runs.iter().any(|run| !setup_of(run).is_empty()) {
        out += &format!("\n{}", row("TESTED ON", runs.iter().map(setup_of).collect()));
    }
    if runs.last().is_some_and(needs_cure) {
        out += &format!("\n{}", paragraph(CURE));
        // A setting is never wrapped, so that it can be copied.
        out.extend(CURES.map(|(how, setting)| format!("{how}\n  {setting}\n")));
    }
    out += &heading("SCENARIO");
    let scenario = |(name, outcomes): (&str, Vec<Option<&ScenarioResult>>)| {
        row(name, vec![vec![description(name).into()]]) + &row("", outcomes.into_iter().map(result).collect())
    };
    out += &Vec::from_iter(by_scenario(runs).into_iter().map(scenario)).join("\n");
    let faults = Vec::from_iter(not_tried(runs).iter().map(|it| format!("{}. {}", it.fault, it.reason)));
    if !faults.is_empty() {
        out += &format!("\n{}", row("NOT TRIED", vec![faults]));
    }
    out + "\n" + &row("RUN", runs.iter().map(circumstances).collect())
}

fn result(outcome: Option<&ScenarioResult>) -> Vec<String> {
    let Some(outcome) = outcome else { return vec!["not in this run".into()] };
    let figures = Some(figures(outcome).join(", ")).filter(|line| !line.is_empty());
    [format!("{}: {}", outcome.label(), outcome.detail)].into_iter().chain(figures).collect()
}

/// Sets texts side by side, each wrapped to its width.
fn layout(cells: &[(String, u16)]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_row(cells.iter().map(|(text, _)| glue_code(text)));
    for (column, (_, width)) in table.column_iter_mut().zip(cells) {
        column.set_padding((0, GAP)).set_constraint(ColumnConstraint::Absolute(Width::Fixed(*width)));
    }
    table.trim_fmt().replace(GLUE, " ") + "\n"
}

/// Keeps what stands between backticks on one line, so that it can be copied.
fn glue_code(text: &str) -> String {
    let piece = |(index, piece): (usize, &str)| piece.replace(' ', if index % 2 == 1 { GLUE } else { " " });
    Vec::from_iter(text.split('`').enumerate().map(piece)).join("`")
}
