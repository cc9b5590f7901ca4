//! Runs as people read them: as text, as a page and as a plot. The verdict comes first.
//!
//! A saved run may come from anyone, so all its text is escaped on the way out.

mod descriptions;
mod html;
mod plot;
mod promises;
mod text;

pub use html::page;
pub use plot::fds as fd_plot;
pub use text::text;

use super::results::{ClusterVersions, Gauge, KubectlPath, LoadRun, NotTried, ScenarioResult};
use super::size;
use crate::model::deadlines::AnnouncedDeadlines;
use crate::model::duration;

/// A scenario's name, and its outcome in each run.
type Row<'a> = (&'a str, Vec<Option<&'a ScenarioResult>>);

/// The scenarios in order of appearance.
fn by_scenario(runs: &[LoadRun]) -> Vec<Row<'_>> {
    let mut rows: Vec<Row> = Vec::new();
    for (column, run) in runs.iter().enumerate() {
        for outcome in &run.scenarios {
            let free = rows.iter().position(|(name, cells)| *name == outcome.name && cells[column].is_none());
            let row = free.unwrap_or_else(|| {
                rows.push((&outcome.name, vec![None; runs.len()]));
                rows.len() - 1
            });
            rows[row].1[column] = Some(outcome);
        }
    }
    rows
}

/// The faults that the runs list as not tried, each once.
fn not_tried(runs: &[LoadRun]) -> Vec<&NotTried> {
    let mut faults = Vec::new();
    for fault in runs.iter().flat_map(|run| &run.not_tried) {
        if !faults.contains(&fault) {
            faults.push(fault);
        }
    }
    faults
}

/// The protocol, and the figures behind a verdict.
fn figures(outcome: &ScenarioResult) -> Vec<String> {
    let change = |name, gauge: Gauge| format!("{name} {} → {}", gauge.before, gauge.after);
    let figures = [
        (outcome.counts.sessions > 0).then(|| outcome.protocol.clone()),
        outcome.read_rate.map(|rate| format!("read at {}/s", size::format(rate))),
        outcome.fds.map(|fds| change("fds", fds)),
        outcome.goroutines.map(|goroutines| change("goroutines", goroutines)),
        outcome.latency.as_ref().map(|latency| format!("p50 {}ms", millis(latency.p50_ms))),
        outcome.latency.as_ref().map(|latency| format!("p99 {}ms", millis(latency.p99_ms))),
    ];
    figures.into_iter().flatten().collect()
}

/// What the cluster runs and how it is set up, in sentences. It is empty if none of that is known.
pub fn setup(
    versions: &ClusterVersions,
    kubectl: Option<KubectlPath>,
    hangup: Option<AnnouncedDeadlines>,
) -> Vec<String> {
    let ClusterVersions { apiserver, kubelet, runtime, hangup: release } = versions;
    let unknown = apiserver.as_ref().map(|_| "an unknown runtime".into());
    let parts = [
        apiserver.as_ref().map(|version| format!("Kubernetes {version}")),
        kubelet.as_ref().filter(|_| kubelet != apiserver).map(|version| format!("kubelet {version}")),
        runtime.as_ref().map(|version| version.replace("://", " ")).or(unknown),
        release.as_ref().map(|version| format!("hangup {version}")),
    ];
    let software = parts.into_iter().flatten().reduce(|all, next| format!("{all}, {next}"));
    let hangup = hangup.map(|told| {
        let [blocked, idle] =
            [told.blind_stall, told.idle].map(|limit| limit.map_or("off".into(), duration::format));
        let part = if told.taken_over { "takes sessions over from the kubelet" } else { "is in the path" };
        format!("hangup {part}. Its deadlines as configured: blocked input {blocked}, idle terminals {idle}.")
    });
    let kubectl = kubectl.map(|path| format!("kubectl speaks {}.", path.label()));
    [software.map(|list| list + "."), kubectl, hangup].into_iter().flatten().collect()
}

fn setup_of(run: &LoadRun) -> Vec<String> {
    let hangup = run.hangup_deadlines.as_deref().and_then(AnnouncedDeadlines::parse);
    setup(&run.versions, run.kubectl_path, hangup)
}

/// Where and when a run took place, and what it left behind.
fn circumstances(run: &LoadRun) -> Vec<String> {
    let when = run.started.strftime("%Y-%m-%d %H:%M UTC");
    let deleted = run.own_pod.as_ref().filter(|_| run.cleanup_error.is_none()).map(|pod| match pod.fds {
        Some(Gauge { before, after, .. }) => {
            format!("Its pod is deleted. The kubelet held {before} fds before the run and {after} after.")
        }
        None => "Its pod is deleted.".into(),
    });
    [format!("{}.", run.target), format!("{when}, by hangup {}.", run.hangup_version)]
        .into_iter()
        .chain(deleted)
        .collect()
}

/// About three significant digits.
fn millis(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}

/// For the text and the quoted attributes of HTML and SVG.
fn markup(text: &str) -> String {
    let text = crate::model::text::escaped(text);
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
