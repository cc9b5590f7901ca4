//! The commands that the plugin runs in a pod, and how it reads what they print.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::asker;
use super::cluster::Cluster;
use super::nodes::{HangupPod, Node};
use super::remote::{Ran, Round};
use super::summary::Summary;
use crate::admin::protocol::Session;

/// One of `hangup doctor`'s, from any release.
#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub verdict: String,
    pub detail: String,
    pub fix: Option<String>,
}

impl Cluster {
    pub async fn status(&self, nodes: &[Node]) -> Round<Summary> {
        self.ask_all(nodes, async |_, pod| self.run_unlisted(pod, &["status"]).await?.reply()).await
    }

    pub async fn sessions(&self, nodes: &[Node], commands: bool) -> Round<Vec<Session>> {
        #[derive(Deserialize)]
        struct Listing {
            sessions: Vec<Session>,
        }
        self.ask_all(nodes, async |_, pod| {
            let arguments: &[_] = if commands { &["sessions", "--show-command"] } else { &["sessions"] };
            let (Listing { sessions }, shortfall) = self.run_unlisted(pod, arguments).await?.reply()?;
            Ok((sessions, shortfall))
        })
        .await
    }

    pub async fn doctor(&self, nodes: &[Node]) -> Round<Vec<Finding>> {
        #[derive(Deserialize)]
        struct Report {
            findings: Vec<Finding>,
        }
        self.ask_all(nodes, async |_, pod| {
            // Its exit code only repeats what the findings say.
            let (Report { findings }, _) = self.run(pod, &["doctor", "--output=json"]).await?.reply()?;
            Ok((findings, None))
        })
        .await
    }

    async fn run_unlisted(&self, pod: &HangupPod, arguments: &[&str]) -> Result<Ran> {
        self.run(pod, &[arguments, &["--output=json", &asker::flag()?]].concat()).await
    }
}
