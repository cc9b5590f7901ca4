//! `kubectl hangup`, which is this binary under another name.

mod complete;
mod connection;
mod flags;
mod history;
mod report;
mod wait;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

pub use self::flags::Plugin;
use self::flags::{ListingFlags, PluginCommand, PluginFormat, Scope};
use self::report::Printout;
use super::kill::KillFlags;
use super::table::CLEAR_SCREEN;
use super::{complain, print};
use crate::blocking::block_on;
use crate::fleet::{Cluster, FleetNode, kill, verdict};

pub const PROGRAM: &str = "kubectl-hangup";
pub const COMPLETER: &str = "kubectl_complete-hangup";
/// Each round is one exec on every node.
const WATCH_PAUSE: Duration = Duration::from_secs(2);

pub fn run(plugin: Plugin) -> Result<ExitCode> {
    block_on(async {
        let cluster = &plugin.connection.connect().await?;
        let wanted = &plugin.nodes;
        match &plugin.command {
            PluginCommand::Status { wait: true, timeout, listing } => {
                finish(&wait::until_protected(cluster, wanted, timeout.0, listing.output).await?)
            }
            PluginCommand::Status { listing, .. } => {
                let report = async || {
                    let nodes = cluster.nodes(wanted).await?;
                    let round = cluster.status(&nodes).await;
                    let faults = verdict::faults(&round.answers);
                    let mut report = report::status(&nodes, round, listing.output);
                    report.errors.extend(faults);
                    Ok(report)
                };
                show(listing, report).await
            }
            PluginCommand::Sessions { pod, show_command, listing } => {
                let scope = plugin.scope(pod.as_deref(), Some(cluster.namespace()))?;
                let report = async || {
                    let nodes = nodes_in(cluster, wanted, &scope).await?;
                    let mut round = cluster.sessions(&nodes, *show_command).await;
                    round.answers.iter_mut().for_each(|(_, sessions)| sessions.retain(|it| scope.holds(it)));
                    Ok(report::sessions(round, scope.namespace.as_deref(), listing.output, *show_command))
                };
                show(listing, report).await
            }
            PluginCommand::History(flags) => {
                let scope = plugin.scope(flags.pod.as_deref(), Some(cluster.namespace()))?;
                finish(&history::report(cluster, &nodes_to_ask(cluster, wanted).await?, scope, flags).await?)
            }
            PluginCommand::Kill { order: order @ KillFlags { ids, pod, .. }, output } => {
                // An id is enough to name a session, so only -n narrows it.
                let scope = plugin.scope(pod.as_deref(), ids.is_empty().then(|| cluster.namespace()))?;
                finish(&end_sessions(cluster, wanted, &scope, order, *output).await?)
            }
            PluginCommand::Doctor { output } => {
                finish(&report::doctor(cluster.doctor(&nodes_to_ask(cluster, wanted).await?).await, *output))
            }
        }
    })
}

pub fn complete() -> Result<ExitCode> {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
    print(&block_on(async { Ok(complete::answer(&words).await) })?)?;
    Ok(ExitCode::SUCCESS)
}

/// A node that the operator has named must not be passed over in silence.
async fn nodes_to_ask(cluster: &Cluster, wanted: &[String]) -> Result<Vec<FleetNode>> {
    let nodes = cluster.nodes(wanted).await?;
    match nodes.iter().find(|node| !node.has_pod() && !wanted.is_empty()) {
        Some(node) => bail!("--node: {} has no hangup pod", node.name),
        None => Ok(nodes),
    }
}

/// Only a pod's own node can hold its sessions.
async fn nodes_in(cluster: &Cluster, wanted: &[String], scope: &Scope) -> Result<Vec<FleetNode>> {
    let mut nodes = nodes_to_ask(cluster, wanted).await?;
    if let (Some(namespace), Some(pod)) = (&scope.namespace, &scope.pod)
        && let Some(name) = cluster.node_of(namespace, pod).await
    {
        nodes.retain(|node| node.name == name);
    }
    Ok(nodes)
}

async fn end_sessions(
    cluster: &Cluster,
    wanted: &[String],
    scope: &Scope,
    KillFlags { ids, hang_up, reason, .. }: &KillFlags,
    format: PluginFormat,
) -> Result<Printout> {
    let nodes = nodes_in(cluster, wanted, scope).await?;
    // The exec that kills the sessions begins after this list is made, so --all never kills that exec.
    let listed = cluster.sessions(&nodes, false).await;
    let plan = kill::plan(&listed.answers, ids, |session| scope.holds(session))?;
    let mut killed = cluster.kill(&nodes, &plan, *hang_up, reason.as_deref()).await;
    killed.failures.extend(listed.failures);
    let mut report = report::killed(killed, format);
    let place = scope.namespace.as_ref().map(|namespace| format!(" in {namespace}")).unwrap_or_default();
    let unknown = ids.iter().filter(|id| !plan.values().any(|planned| planned.contains(id)));
    report
        .errors
        .extend(unknown.map(|id| anyhow!("found no session {id}{place}; see `kubectl hangup sessions -A`")));
    if plan.is_empty() && ids.is_empty() {
        match &scope.pod {
            Some(pod) => report.errors.push(anyhow!("found no session for the pod {pod}{place}")),
            None => report.notes.push(format!("Found no session{place}.")),
        }
    }
    Ok(report)
}

async fn show(listing: &ListingFlags, ask: impl AsyncFn() -> Result<Printout>) -> Result<ExitCode> {
    let mut report = ask().await?;
    if !listing.watch {
        return finish(&report);
    }
    let redraw = listing.output != PluginFormat::Json && std::io::stdout().is_terminal();
    while print(&format!("{}{}", if redraw { CLEAR_SCREEN } else { "" }, report.text))? {
        explain(&report);
        tokio::time::sleep(WATCH_PAUSE).await;
        // A watch outlasts a restart of the apiserver.
        report = ask().await.unwrap_or_else(|error| Printout { errors: vec![error], ..Printout::default() });
    }
    Ok(ExitCode::SUCCESS)
}

fn finish(report: &Printout) -> Result<ExitCode> {
    print(&report.text)?;
    explain(report);
    Ok(ExitCode::from(u8::from(report.found_fault || !report.errors.is_empty())))
}

fn explain(report: &Printout) {
    report.notes.iter().for_each(|note| eprintln!("{note}"));
    report.errors.iter().for_each(complain);
}
