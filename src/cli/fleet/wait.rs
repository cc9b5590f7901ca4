//! `kubectl hangup status --wait`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep};

use super::flags::PluginFormat;
use super::report::{self, Printout};
use crate::fleet::{Cluster, Forbidden, verdict};
use crate::model::{duration, text};
use crate::usage::Usage;

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// The result has no error only if the newest pod of each node protects it.
pub async fn until_protected(
    cluster: &Cluster,
    wanted: &[String],
    timeout: Option<Duration>,
    format: PluginFormat,
) -> Result<Printout> {
    let (started, mut said) = (Instant::now(), String::new());
    loop {
        let expired = timeout.filter(|timeout| started.elapsed() >= *timeout);
        let mut report = match look(cluster, wanted, expired.is_some(), format).await {
            Ok(report) => report,
            Err(error) if error.is::<Usage>() || error.is::<Forbidden>() => return Err(error),
            // The first pod may not exist yet, or the apiserver may be restarting.
            Err(error) => Printout { errors: vec![error], ..Printout::default() },
        };
        let Some(first) = report.errors.first() else { return Ok(report) };
        if let Some(timeout) = expired {
            report.errors.push(anyhow!("gave up after {} (--timeout)", duration::format(timeout)));
            return Ok(report);
        }
        let line = match report.errors.len() - 1 {
            0 => format!("Waiting: {first:#}"),
            more => format!("Waiting: {first:#} (and {more} more)"),
        };
        if line != said {
            eprintln!("{}", text::escaped(&line));
            said = line;
        }
        // Each look may be an audited exec on every node, so a long wait looks less often.
        let pause = (started.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        sleep(timeout.map_or(pause, |timeout| timeout.saturating_sub(started.elapsed()).min(pause))).await;
    }
}

/// Asks the pods only once the apiserver shows the rollout as done, or for the `last` report.
async fn look(cluster: &Cluster, wanted: &[String], last: bool, format: PluginFormat) -> Result<Printout> {
    let nodes = cluster.nodes(wanted).await?;
    let mut errors = verdict::unfinished(&nodes, &cluster.rollouts(&nodes).await?, !wanted.is_empty());
    if !errors.is_empty() && !last {
        return Ok(Printout { errors, ..Printout::default() });
    }
    let mut round = cluster.status(&nodes).await;
    round.failures.retain(|(node, _)| node.staying().next().is_some());
    errors.extend(verdict::unprotected(&round.answers));
    let mut report = report::status(&nodes, round, format);
    report.errors.extend(errors);
    Ok(report)
}
