//! One page for one or two runs. It loads nothing and runs no script.

use super::{gauge_cell, latency_cell, markup, plot};
use crate::load::record::{Outcome, Run, Verdict};

const STYLE: &str = include_str!("page.css");

pub fn page(runs: &[Run]) -> String {
    let scenarios = plot::by_scenario(runs);
    let heads: String = runs.iter().map(head).collect();
    let row = |(name, outcomes): &(&str, Vec<Option<&Outcome>>)| {
        let cells: String =
            outcomes.iter().map(|outcome| outcome.map_or("<td>not run</td>".into(), cell)).collect();
        format!("<tr><th scope=\"row\">{}</th>{cells}</tr>\n", markup(name))
    };
    let rows: String = scenarios.iter().map(row).collect();
    let sampled = runs.iter().any(|run| !run.samples.is_empty());
    let fds = if sampled { plot::fds(runs) } else { "<p>The kubelet's metrics were not read.</p>".into() };
    let latencies: String =
        scenarios.iter().filter_map(|(name, outcomes)| plot::latency(runs, name, outcomes)).collect();
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>hangup load report</title>
<style>
{STYLE}</style>
<h1>hangup load report</h1>
{fds}
<table>
<thead><tr><th scope="col">Scenario</th>{heads}</tr></thead>
<tbody>
{rows}</tbody>
</table>
<div class="plots">
{latencies}</div>
</html>
"#
    )
}

fn head(run: &Run) -> String {
    let cleanup =
        run.cleanup_error.as_deref().map(|error| format!("<small class=\"bad\">{}</small>", markup(error)));
    format!(
        "<th scope=\"col\">{}<small>{}</small><small>{}, by hangup {}</small>{}</th>",
        markup(&run.label),
        markup(&run.target),
        run.started.strftime("%Y-%m-%d %H:%M UTC"),
        markup(&run.hangup_version),
        cleanup.unwrap_or_default(),
    )
}

fn cell(outcome: &Outcome) -> String {
    let class = match outcome.verdict {
        Verdict::Ok => "good",
        Verdict::Leak | Verdict::LostOutput | Verdict::NoIdleTimeout | Verdict::Failed => "bad",
        Verdict::Inconclusive | Verdict::Interrupted | Verdict::Skipped => "",
    };
    let facts = [
        Some(markup(&outcome.protocol)),
        outcome.fds.map(|fds| format!("fds {}", gauge_cell(Some(fds)))),
        outcome.goroutines.map(|goroutines| format!("goroutines {}", gauge_cell(Some(goroutines)))),
        outcome.latency.as_ref().map(|latency| format!("p50 / p99 {} ms", latency_cell(Some(latency)))),
    ];
    let facts =
        facts.into_iter().flatten().map(|fact| fact.replace(' ', "&nbsp;")).collect::<Vec<_>>().join(" · ");
    let (verdict, detail) = (outcome.verdict.label(), markup(&outcome.detail));
    format!("<td><b class=\"{class}\">{verdict}</b> {detail}<small>{facts}</small></td>")
}
