//! The commands that the plugin runs in a pod, and how it reads what they print.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::kubectl::Ran;
use super::nodes::{FleetNode, HangupPod};
use super::own_exec;
use super::pod_exec::Round;
use super::summary::NodeSummary;
use crate::admin::protocol::Session;

/// A finding of `hangup doctor`, as a pod of any release prints it.
#[derive(Serialize, Deserialize)]
pub struct RemoteFinding {
    pub check: String,
    pub verdict: String,
    pub detail: String,
    pub fix: Option<String>,
}

impl Cluster {
    pub async fn status(&self, nodes: &[FleetNode]) -> Round<NodeSummary> {
        self.ask_all(nodes, async |_, pod| self.run_unlisted(pod, &["status"]).await?.reply()).await
    }

    pub async fn sessions(&self, nodes: &[FleetNode], commands: bool) -> Round<Vec<Session>> {
        #[derive(Deserialize)]
        struct SessionList {
            sessions: Vec<Session>,
        }
        self.ask_all(nodes, async |_, pod| {
            let arguments: &[_] = if commands { &["sessions", "--show-command"] } else { &["sessions"] };
            let (SessionList { sessions }, shortfall) = self.run_unlisted(pod, arguments).await?.reply()?;
            Ok((sessions, shortfall))
        })
        .await
    }

    pub async fn doctor(&self, nodes: &[FleetNode]) -> Round<Vec<RemoteFinding>> {
        #[derive(Deserialize)]
        struct DoctorAnswer {
            findings: Vec<RemoteFinding>,
        }
        self.ask_all(nodes, async |_, pod| {
            // The doctor's exit code only repeats what the findings say.
            let (DoctorAnswer { findings }, _) =
                self.run(pod, &["doctor", "--output=json"]).await?.reply()?;
            Ok((findings, None))
        })
        .await
    }

    async fn run_unlisted(&self, pod: &HangupPod, arguments: &[&str]) -> Result<Ran> {
        self.run(pod, &[arguments, &["--output=json", &own_exec::flag()?]].concat()).await
    }
}
