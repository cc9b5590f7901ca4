//! A run in a pod that it makes for itself, and deletes however the run ends.

mod lifecycle;
mod placement;
mod rights;
mod spec;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::{Client, ResourceExt};

use super::agenda::{RunOptions, Survey};
use super::client::{Dialer, PodAddress, TargetPod};
use super::interrupt::Interrupt;
use super::progress::LoadProgress;
use super::results::{LoadRun, OwnPod};
use super::run::{Noise, Runner, warning};
use crate::kubeconfig::explain;
use crate::model::{duration, text};
use lifecycle::PodLifecycle;

pub const DEFAULT_IMAGE: &str = "busybox:1.37";
/// The port on which the pod accepts connections and never reads, unless the user names another.
pub const DEAF_PORT: u16 = 8746;

const API_TIMEOUT: Duration = Duration::from_secs(30);
/// What a dry run assumes, having no node to ask.
const KUBELET_DEFAULT_IDLE: Duration = Duration::from_secs(4 * 3600);

/// The cluster, and what the user has said about the pod.
pub struct Site {
    pub config: kube::Config,
    pub namespace: String,
    pub image: String,
    pub node: Option<String>,
}

/// A site at which we have every right that the run needs. Nothing has been made yet.
pub struct Checked<'a> {
    site: Site,
    request: &'a RunOptions,
    progress: &'a LoadProgress,
    client: Client,
    endpoint: Dialer,
    /// The nodes to try in turn. `None` leaves the choice to the scheduler.
    nodes: Vec<Option<String>>,
}

impl Site {
    pub async fn check<'a>(self, request: &'a RunOptions, progress: &'a LoadProgress) -> Result<Checked<'a>> {
        let endpoint = Dialer::apiserver(&self.config)?;
        let client =
            Client::try_from(self.config.clone()).map_err(explain).context("the kubeconfig's credentials")?;
        let nodes = placement::nodes(&client, self.node.as_deref()).await?;
        rights::check(&client, request, &self.namespace, nodes[0].as_deref()).await?;
        Ok(Checked { site: self, request, progress, client, endpoint, nodes })
    }
}

impl Checked<'_> {
    pub fn dry_run(&self) {
        let Site { namespace, image, .. } = &self.site;
        let agenda =
            self.request.agenda(&Survey { kubelet_idle: Some(KUBELET_DEFAULT_IDLE), ..Survey::default() });
        let (node, apiserver) = (place(&self.nodes[0]), &self.endpoint.authority);
        let target = format!(
            "Target: a new pod of {image} in {namespace} on {node}, through the apiserver at {apiserver}"
        );
        let lines = [target].into_iter().chain(agenda.describe(self.request.metrics));
        lines.chain(warning(&agenda, self.request)).for_each(|line| self.progress.note(&line));
    }

    pub async fn run(self, interrupt: &mut Interrupt) -> Result<LoadRun> {
        let Self { request, progress, .. } = self;
        let mut pod = PodLifecycle::new(self.client.clone(), &self.site.namespace);
        let ran = async {
            let name = self.start(&mut pod, interrupt).await?;
            let address = PodAddress {
                namespace: self.site.namespace,
                pod: name.clone(),
                container: Some(spec::CONTAINER.into()),
            };
            let pod = TargetPod::through_apiserver(self.endpoint, address).await?;
            let runner = Runner { pod, request, noise: Noise::REAL, progress };
            anyhow::Ok((runner.run(interrupt).await?, runner, name))
        };
        let (ran, deleted) = (ran.await, pod.delete(progress, interrupt).await);
        let (mut run, runner, name) = match (ran, &deleted) {
            (Err(error), Err(leftover)) => return Err(anyhow!("{error:#}; and {leftover:#}")),
            (ran, _) => ran?,
        };
        run.cleanup_error = deleted.err().map(|error| text::escaped(&format!("{error:#}")));
        let fds = match run.cleanup_error {
            None => interrupt.race(runner.fds_since(&run)).await.flatten(),
            Some(_) => None,
        };
        run.own_pod = Some(OwnPod { name, fds });
        Ok(run)
    }

    /// Returns the name of a running pod.
    async fn start(&self, pod: &mut PodLifecycle, interrupt: &mut Interrupt) -> Result<String> {
        let Site { namespace, image, .. } = &self.site;
        let mut refusal = String::new();
        for node in &self.nodes {
            pod.delete(self.progress, interrupt).await?;
            let spec = spec::pod(image, node.as_deref(), self.request)?;
            let name = spec.name_any();
            self.progress.note(&format!("Starting pod {namespace}/{name} ({image}) on {}.", place(node)));
            // An interrupt waits for this answer. Otherwise the pod might appear after we have deleted it.
            pod.create(&spec).await.with_context(|| format!("cannot create a pod in {namespace}"))?;
            let started = interrupt.race(pod.await_start(&name, self.progress)).await;
            match started.context("interrupted before the first scenario")?? {
                None => return Ok(name),
                Some(why) => refusal = format!("{} refused the pod: {why}", place(node)),
            }
            self.progress.note(&refusal);
        }
        Err(anyhow!("{refusal}; choose another with --node"))
    }
}

fn place(node: &Option<String>) -> String {
    node.as_deref().map_or("the node that the scheduler picks".into(), text::printable)
}

/// One request to the apiserver.
async fn ask<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let late = |_| anyhow!("the apiserver did not answer within {}", duration::format(API_TIMEOUT));
    tokio::time::timeout(API_TIMEOUT, request).await.map_err(late)?.map_err(explain)
}

/// Turns the apiserver's refusal with that status code into `None`.
fn unless<T>(code: u16, answer: kube::Result<T>) -> kube::Result<Option<T>> {
    match answer {
        Err(kube::Error::Api(status)) if status.code == code => Ok(None),
        answer => answer.map(Some),
    }
}
