//! Asks each node for its history.

use anyhow::ensure;
use serde::Deserialize;

use super::cluster::Cluster;
use super::nodes::FleetNode;
use super::pod_exec::Round;
use crate::history::PastSession;
use crate::history::reader::HistoryFilter;

#[derive(Deserialize)]
pub struct NodeHistory {
    pub sessions: Vec<PastSession>,
    pub damaged_lines: u64,
}

impl Cluster {
    pub async fn history(&self, nodes: &[FleetNode], filter: &HistoryFilter) -> Round<NodeHistory> {
        let flags = [
            filter.namespace.as_ref().map(|namespace| format!("--namespace={namespace}")),
            filter.pod.as_ref().map(|pod| format!("--pod={pod}")),
            filter.since.map(|since| format!("--since={since}")),
            filter.at.map(|at| format!("--at={at}")),
        ];
        let mut arguments = vec!["history", "--output=json"];
        arguments.extend(flags.iter().flatten().map(String::as_str));
        self.ask_all(nodes, async |_, pod| {
            let ran = self.run(pod, &arguments).await?;
            ensure!(!ran.errors.contains("unrecognized subcommand"), "its release keeps no history");
            ran.reply()
        })
        .await
    }
}
