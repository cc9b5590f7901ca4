//! Runs `hangup` in the nodes' pods, side by side.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::Api;
use kube::api::AttachParams;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::cluster::{Cluster, explain};
use super::nodes::{CONTAINER, FleetNode, HangupPod};
use crate::admin::protocol;
use crate::model::text;

const AT_ONCE: usize = 32;
/// Enough for ten times the default number of sessions.
const MAX_OUTPUT: u64 = 64 << 20;
const MAX_ERRORS: u64 = 1 << 20;
const PIPE: usize = 64 << 10;
const PROGRESS_AFTER: Duration = Duration::from_secs(1);
/// How often a stderr that is no terminal gets a line.
const PROGRESS_LINES: Duration = Duration::from_secs(10);

/// What the nodes said to one question, in the order of their names.
pub struct Round<T> {
    pub answers: Vec<(FleetNode, T)>,
    /// A node whose answer may be incomplete is in both lists.
    pub failures: Vec<(FleetNode, anyhow::Error)>,
}

/// How a command ended.
pub(super) struct Ran {
    pub code: u8,
    pub output: Vec<u8>,
    pub errors: String,
}

impl Ran {
    /// Decodes the command's JSON. One that prints it and still fails has met a process that did not answer.
    pub fn reply<T: DeserializeOwned>(&self) -> Result<Reply<T>> {
        let complaint = || match self.errors.lines().next() {
            Some(line) => anyhow!("{}", text::printable(line.trim_start_matches("hangup: "))),
            None => anyhow!("hangup exited with {} and said nothing", self.code),
        };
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
                None => self.in_time(ask(node, pod)).await,
            };
            match reply.with_context(|| format!("pod {}/{}", pod.namespace, pod.name)) {
                Ok(reply) => return Ok(reply),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or_else(|| anyhow!("it has no pod")))
    }

    pub(super) async fn run(&self, pod: &HangupPod, arguments: &[&str]) -> Result<Ran> {
        let params = AttachParams::default().container(CONTAINER).max_stdout_buf_size(PIPE);
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        let command = ["hangup"].iter().chain(arguments).copied();
        let mut process = pods.exec(&pod.name, command, &params).await.map_err(explain)?;
        let (output, errors) =
            tokio::try_join!(read(process.stdout(), MAX_OUTPUT), read(process.stderr(), MAX_ERRORS))?;
        let status = process.take_status().context("the exec has no status")?.await;
        let code = exit_code(status.context("the connection ended before the command did")?)?;
        Ok(Ran { code, output, errors: String::from_utf8_lossy(&errors).into() })
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(limit + 1).read_to_end(&mut bytes).await?;
    }
    ensure!(bytes.len() as u64 <= limit, "its answer is over {} MiB", limit >> 20);
    Ok(bytes)
}

fn exit_code(status: Status) -> Result<u8> {
    if status.status.as_deref() == Some("Success") {
        return Ok(0);
    }
    let mut causes = status.details.and_then(|details| details.causes).into_iter().flatten();
    let code = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"));
    match code.and_then(|cause| cause.message?.parse().ok()) {
        Some(code) => Ok(code),
        None => bail!("{}", text::printable(status.message.as_deref().unwrap_or("the exec failed"))),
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
