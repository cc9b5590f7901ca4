//! Runs `hangup` in the nodes' pods, side by side.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;

use super::cluster::Cluster;
use super::kubectl::Ran;
use super::nodes::{CONTAINER, FleetNode, HangupPod};
use crate::admin::protocol;
use crate::model::text;

const AT_ONCE: usize = 32;
const PROGRESS_AFTER: Duration = Duration::from_secs(1);
/// How often a stderr that is no terminal gets a line.
const PROGRESS_LINES: Duration = Duration::from_secs(10);

/// What the nodes said to one question, in the order of their names.
pub struct Round<T> {
    pub answers: Vec<(FleetNode, T)>,
    /// A node whose answer may be incomplete is in both lists.
    pub failures: Vec<(FleetNode, anyhow::Error)>,
}

impl Ran {
    /// Decodes the command's JSON. One that prints it and still fails has met a process that did not answer.
    pub fn reply<T: DeserializeOwned>(&self) -> Result<Reply<T>> {
        let complaint = || anyhow!(self.complaint());
        match protocol::decode(&self.output) {
            Ok(answer) => Ok((answer, (self.code != 0).then(complaint))),
            Err(why) if self.code == 0 => Err(anyhow!(why)),
            Err(_) => Err(complaint()),
        }
    }
}

/// An answer, and the reason if it may be incomplete.
pub(super) type Reply<T> = (T, Option<anyhow::Error>);

impl Cluster {
    /// Passes over the nodes that have no pod.
    pub(super) async fn ask_all<T>(
        &self,
        nodes: &[FleetNode],
        ask: impl AsyncFn(&FleetNode, &HangupPod) -> Result<Reply<T>>,
    ) -> Round<T> {
        let asked: Vec<_> = nodes.iter().filter(|node| node.has_pod()).collect();
        let mut progress = RoundProgress::new(asked.len());
        let ask = &ask;
        let replies = stream::iter(asked).map(async |node| (node.clone(), self.ask_node(node, ask).await));
        let mut replies = replies.buffer_unordered(AT_ONCE);
        let mut round = Round { answers: Vec::new(), failures: Vec::new() };
        while let Some((node, reply)) = replies.next().await {
            progress.advance();
            match reply {
                Ok((answer, shortfall)) => {
                    round.failures.extend(shortfall.map(|error| (node.clone(), error)));
                    round.answers.push((node, answer));
                }
                Err(error) => round.failures.push((node, error)),
            }
        }
        round.answers.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        round.failures.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        round
    }

    /// A pod can end at any moment of an upgrade, so the node's other one is tried too.
    async fn ask_node<T>(
        &self,
        node: &FleetNode,
        ask: impl AsyncFn(&FleetNode, &HangupPod) -> Result<T>,
    ) -> Result<T> {
        let mut first_error = None;
        for pod in &node.pods {
            let reply = match &pod.obstacle {
                Some(why) => Err(anyhow!("it is not running: {}", text::printable(why))),
                None => ask(node, pod).await,
            };
            match reply.with_context(|| format!("pod {}/{}", pod.namespace, pod.name)) {
                Ok(reply) => return Ok(reply),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or_else(|| anyhow!("it has no pod")))
    }

    pub(super) async fn run(&self, pod: &HangupPod, arguments: &[&str]) -> Result<Ran> {
        let exec =
            ["exec", "--namespace", &pod.namespace, &pod.name, "--container", CONTAINER, "--", "hangup"];
        self.kubectl.run(&[&exec, arguments].concat()).await
    }
}

/// Counts the nodes that have answered, on stderr. A round of under a second shows nothing, and the bar clears itself when dropped.
struct RoundProgress {
    bar: indicatif::ProgressBar,
    started: Instant,
    last_line: Instant,
}

impl RoundProgress {
    fn new(nodes: usize) -> Self {
        let bar = indicatif::ProgressBar::hidden();
        bar.set_length(nodes as u64);
        if let Ok(style) = indicatif::ProgressStyle::with_template("asked {pos} of {len} nodes [{bar:28}]") {
            bar.set_style(style.progress_chars("=> "));
        }
        Self { bar, started: Instant::now(), last_line: Instant::now() }
    }

    fn advance(&mut self) {
        if self.started.elapsed() >= PROGRESS_AFTER && self.bar.is_hidden() {
            self.bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
        }
        self.bar.inc(1);
        let (done, all) = (self.bar.position(), self.bar.length().unwrap_or_default());
        if self.bar.is_hidden() && done < all && self.last_line.elapsed() >= PROGRESS_LINES {
            self.last_line = Instant::now();
            // A closed stderr must not stop the round.
            let _ = writeln!(std::io::stderr(), "asked {done} of {all} nodes");
        }
    }
}
