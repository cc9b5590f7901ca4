//! `kubectl hangup history`.

use serde::Serialize;
use serde_json::{Value, json};

use super::flags::Scope;
use super::report::Printout;
use crate::cli::history::{HistoryFlags, HistoryFormat};
use crate::fleet::{Cluster, FleetNode, Round};
use crate::history::PastSession;
use crate::history::reader::HistoryFilter;

#[derive(Serialize)]
struct FleetHistory {
    version: u32,
    sessions: Vec<PastSession>,
    damaged_lines: u64,
    unanswered: Vec<Value>,
}

/// Every one of `nodes` is asked, since a pod of that name may have been on another node before.
pub async fn report(
    cluster: &Cluster,
    nodes: &[FleetNode],
    Scope { namespace, pod }: Scope,
    flags: &HistoryFlags,
) -> anyhow::Result<Printout> {
    let filter = HistoryFilter { namespace, pod, since: flags.since, at: flags.at };
    let Round { answers, failures } = cluster.history(nodes, &filter).await;
    let (mut sessions, mut damaged_lines) = (Vec::new(), 0_u64);
    for (node, history) in answers {
        damaged_lines = damaged_lines.saturating_add(history.damaged_lines);
        // A node must not be able to lay a session at another's door.
        sessions.extend(history.sessions.into_iter().map(|it| PastSession { node: node.name.clone(), ..it }));
    }
    let notes = flags.complete(&mut sessions, damaged_lines)?;
    let text = if flags.output == HistoryFormat::Json {
        let entries =
            failures.iter().map(|(node, error)| json!({"node": node.name, "error": format!("{error:#}")}));
        let history = FleetHistory { version: 1, sessions, damaged_lines, unanswered: entries.collect() };
        serde_json::to_string(&history)? + "\n"
    } else {
        flags.table(&sessions)
    };
    let errors = failures.into_iter().map(|(node, error)| error.context(format!("node {}", node.name)));
    Ok(Printout { text, notes, errors: errors.collect(), ..Printout::default() })
}
