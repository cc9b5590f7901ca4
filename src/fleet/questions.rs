//! The commands that the plugin runs in a pod, and how it reads what they print.

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::asker;
use super::cluster::Cluster;
use super::nodes::{HangupPod, Node};
use super::remote::{Ran, Reply, Round};
use super::summary::Summary;
use crate::admin::protocol::{self, Session};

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
        self.ask_all(nodes, async |_, pod| reply(&self.run_unlisted(pod, &["status"]).await?)).await
    }

    pub async fn sessions(&self, nodes: &[Node], commands: bool) -> Round<Vec<Session>> {
        #[derive(Deserialize)]
        struct Listing {
            sessions: Vec<Session>,
        }
        self.ask_all(nodes, async |_, pod| {
            let arguments: &[_] = if commands { &["sessions", "--show-command"] } else { &["sessions"] };
            let (Listing { sessions }, shortfall) = reply(&self.run_unlisted(pod, arguments).await?)?;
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
            let (Report { findings }, _) = reply(&self.run(pod, &["doctor", "--output=json"]).await?)?;
            Ok((findings, None))
        })
        .await
    }

    async fn run_unlisted(&self, pod: &HangupPod, arguments: &[&str]) -> Result<Ran> {
        self.run(pod, &[arguments, &["--output=json", &asker::flag()?]].concat()).await
    }
}

/// A command that prints its answer and still fails has met a process that did not answer.
fn reply<T: DeserializeOwned>(ran: &Ran) -> Result<Reply<T>> {
    match (protocol::decode(&ran.output), ran.code) {
        (Ok(answer), 0) => Ok((answer, None)),
        (Ok(answer), _) => Ok((answer, Some(ran.complaint()))),
        (Err(why), 0) => Err(anyhow!(why)),
        (Err(_), _) => Err(ran.complaint()),
    }
}
