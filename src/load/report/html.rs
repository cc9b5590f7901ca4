//! One page for one or two runs. It loads nothing and runs no script.

use super::descriptions::description;
use super::promises::{CURE, CURES, Promise, PromiseStatus, caveats, headline, needs_cure};
use super::{Row, by_scenario, circumstances, figures, markup, not_tried, plot, setup_of};
use crate::load::results::{LoadRun, LoadVerdict, ScenarioResult};

const STYLE: &str = include_str!("page.css");

pub fn page(runs: &[LoadRun]) -> String {
    let headlines: String =
        runs.iter().map(|run| format!("<span>{}</span>", markup(&headline(run, runs)))).collect();
    let caveat = |run: &LoadRun| {
        Some(format!(
            "<p class=\"caveat\"><strong>{}</strong>: {}</p>\n",
            markup(&run.label),
            prose(&caveats(run)?)
        ))
    };
    let caveats: String = runs.iter().filter_map(caveat).collect();
    let promise =
        |promise: &Promise| row(runs, promise.label(), "", runs.iter().map(|run| finding(*promise, run)));
    let setups = Vec::from_iter(runs.iter().map(|run| markup(&setup_of(run).join(" "))));
    let known = setups.iter().any(|setup| !setup.is_empty());
    let setups = known.then(|| row(runs, "Tested on", "", setups.into_iter()));
    let promises = table(runs, "Promise", Promise::ALL.iter().map(promise).chain(setups));
    let cure = if runs.last().is_some_and(needs_cure) {
        let ways = CURES.map(|(how, setting)| format!("<p>{how}<br><code>{setting}</code></p>\n")).concat();
        format!("<aside>\n<p>{CURE}</p>\n{ways}</aside>\n")
    } else {
        String::new()
    };

    let rows = by_scenario(runs);
    let scenario =
        |(name, outcomes): &Row| row(runs, name, description(name), outcomes.iter().copied().map(result));
    let scenarios = table(runs, "Scenario", rows.iter().map(scenario));
    let faults: String = not_tried(runs)
        .iter()
        .map(|it| format!("<li>{}. {}</li>\n", markup(&it.fault), markup(&it.reason)))
        .collect();
    let faults = if faults.is_empty() { faults } else { format!("<h2>Not tried</h2>\n<ul>\n{faults}</ul>") };

    let sampled = runs.iter().any(|run| !run.samples.is_empty());
    let fds = if sampled { plot::fds(runs) } else { "<p>The kubelet's metrics were not read.</p>".into() };
    let latencies: String =
        rows.iter().filter_map(|(name, outcomes)| plot::latency(runs, name, outcomes)).collect();
    let about: String = runs
        .iter()
        .map(|run| {
            format!(
                "<p><strong>{}</strong>: {}</p>\n",
                markup(&run.label),
                markup(&circumstances(run).join(" "))
            )
        })
        .collect();
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>hangup load report</title>
<style>
{STYLE}</style>
<p class="kicker">kubectl exec and port-forward, tested by <code>hangup load</code></p>
<h1>{headlines}</h1>
{caveats}{promises}
{cure}<h2>What was tried</h2>
{scenarios}
{faults}
<h2>Measurements</h2>
<p>An open session takes two of the kubelet's file descriptors (fds). Where a line stays up, they were not freed within the wait.</p>
<div class="wide" tabindex="0">{fds}</div>
<div class="plots">
{latencies}</div>
<footer>
{about}</footer>
</html>
"#
    )
}

fn table(runs: &[LoadRun], subject: &str, rows: impl Iterator<Item = String>) -> String {
    let heads: String =
        runs.iter().map(|run| format!("<th scope=\"col\">{}</th>", markup(&run.label))).collect();
    format!(
        "<table class=\"{}\">\n<thead><tr><th scope=\"col\">{subject}</th>{heads}</tr></thead>\n<tbody>\n{}</tbody>\n</table>",
        subject.to_lowercase(),
        rows.collect::<String>(),
    )
}

/// On a narrow screen the cells lie one below the other, and each shows its run's label.
fn row(runs: &[LoadRun], name: &str, description: &str, cells: impl Iterator<Item = String>) -> String {
    let cell = |(run, cell): (&LoadRun, String)| match runs {
        [_] => format!("<td>{cell}</td>"),
        _ => format!("<td data-run=\"{}\">{cell}</td>", markup(&run.label)),
    };
    let cells: String = runs.iter().zip(cells).map(cell).collect();
    format!("<tr><th scope=\"row\">{}<small>{description}</small></th>{cells}</tr>\n", markup(name))
}

fn finding(promise: Promise, run: &LoadRun) -> String {
    let finding = promise.judge(run);
    let class = match finding.standing {
        PromiseStatus::Kept => "good",
        PromiseStatus::Broken => "bad",
        PromiseStatus::Partly => "partly",
        PromiseStatus::Configured | PromiseStatus::Inconclusive | PromiseStatus::NotTried => "",
    };
    format!("<b class=\"{class}\">{}</b> {}", finding.standing.label(), prose(&finding.meaning))
}

fn result(outcome: Option<&ScenarioResult>) -> String {
    let Some(outcome) = outcome else { return "not in this run".into() };
    let class = match outcome.verdict {
        LoadVerdict::Ok => "good",
        LoadVerdict::Leak | LoadVerdict::LostOutput | LoadVerdict::NoIdleTimeout | LoadVerdict::Failed => {
            "bad"
        }
        LoadVerdict::Inconclusive | LoadVerdict::Interrupted | LoadVerdict::Skipped => "",
    };
    let figures = Vec::from_iter(figures(outcome).iter().map(|figure| markup(figure).replace(' ', "&nbsp;")));
    let (verdict, detail) = (outcome.label(), markup(&outcome.detail));
    format!("<b class=\"{class}\">{verdict}</b> {detail}<small>{}</small>", figures.join(" · "))
}

/// Sets what stands between backticks as code.
fn prose(text: &str) -> String {
    let piece = |(index, piece): (usize, &str)| match index % 2 {
        0 => markup(piece),
        _ => format!("<code>{}</code>", markup(piece)),
    };
    text.split('`').enumerate().map(piece).collect()
}
