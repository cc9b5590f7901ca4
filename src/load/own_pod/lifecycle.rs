//! Creates the run's pod, waits for it and deletes it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::api::{DeleteParams, PostParams};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

use super::{ask, unless};
use crate::load::interrupt::Interrupt;
use crate::load::progress::LoadProgress;
use crate::model::{duration, text};

const NOT_FOUND: u16 = 404;
const POLL: Duration = Duration::from_millis(500);
/// How long the pod may take to start, and to go.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct PodLifecycle {
    api: Api<Pod>,
    namespace: String,
    /// The name of the pod, from the moment at which it may exist.
    created: Option<String>,
}

#[derive(Debug)]
enum PodStart {
    Running,
    /// The kubelet has turned the pod away, as it does when the node is full.
    Refused(String),
    /// What the pod is waiting for, in the cluster's words.
    Waiting(String),
}

impl PodLifecycle {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self { api: Api::namespaced(client, namespace), namespace: namespace.into(), created: None }
    }

    pub async fn create(&mut self, pod: &Pod) -> Result<()> {
        self.created = Some(pod.name_any());
        let create = async {
            let answer = self.api.create(&PostParams::default(), pod).await;
            if matches!(&answer, Err(kube::Error::Api(status)) if status.code < 500) {
                self.created = None;
            }
            answer
        };
        ask(create).await.map(drop)
    }

    /// Returns `None` once the pod runs, or the reason for which its kubelet refused it.
    pub async fn await_start(&self, name: &str, progress: &LoadProgress) -> Result<Option<String>> {
        let deadline = Instant::now() + PATIENCE;
        progress.begin("starting".into(), PATIENCE.as_millis() as u64);
        loop {
            match state(ask(self.api.get(name)).await?.status.unwrap_or_default())? {
                PodStart::Running => return Ok(None),
                PodStart::Refused(why) => return Ok(Some(why)),
                PodStart::Waiting(why) if Instant::now() >= deadline => {
                    bail!("the pod did not start within {}: {why}", duration::format(PATIENCE))
                }
                PodStart::Waiting(why) => progress.status(why),
            }
            sleep(POLL).await;
            progress.advance(POLL.as_millis() as u64);
        }
    }

    /// Deletes the pod, if there is one, and waits until it has gone. An interrupt ends only the wait.
    pub async fn delete(&mut self, progress: &LoadProgress, interrupt: &mut Interrupt) -> Result<()> {
        let Some(name) = self.created.take() else { return Ok(()) };
        let namespace = &self.namespace;
        progress.clear();
        progress.note(&format!("Deleting pod {namespace}/{name}."));
        let gone = async {
            let deadline = Instant::now() + PATIENCE;
            while ask(self.api.get_metadata_opt(&name)).await?.is_some() {
                ensure!(Instant::now() < deadline, "it was still there after {}", duration::format(PATIENCE));
                sleep(POLL).await;
            }
            Ok(())
        };
        let deleted = async {
            ask(async { unless(NOT_FOUND, self.api.delete(&name, &DeleteParams::default()).await) }).await?;
            interrupt.race(gone).await.context("interrupted while it was terminating")?
        };
        deleted
            .await
            .with_context(|| format!("the pod may remain (kubectl delete pod -n {namespace} {name})"))
    }
}

/// The error says why waiting is of no use.
fn state(status: PodStatus) -> Result<PodStart> {
    let words = |reason: &Option<String>, message: &Option<String>| {
        text::printable(&[reason, message].into_iter().flatten().cloned().collect::<Vec<_>>().join(": "))
    };
    let unusable = |why: String| anyhow!("the pod cannot run: {why}; choose another image with --image");
    let phase = status.phase.as_deref().unwrap_or("Pending");
    if phase == "Running" {
        return Ok(PodStart::Running);
    }
    if phase == "Failed" && status.reason.is_some() {
        return Ok(PodStart::Refused(words(&status.reason, &status.message)));
    }
    let container = status.container_statuses.into_iter().flatten().find_map(|container| container.state);
    let container = container.unwrap_or_default();
    if let Some(end) = container.terminated {
        return Err(unusable(words(&end.reason, &end.message)));
    }
    if let Some(wait) = container.waiting {
        let (reason, why) = (wait.reason.as_deref().unwrap_or_default(), words(&wait.reason, &wait.message));
        // ErrImagePull, ImagePullBackOff, InvalidImageName, CreateContainerError and their kin.
        let failed = reason.contains("Image") || reason.ends_with("Error");
        return if failed { Err(unusable(why)) } else { Ok(PodStart::Waiting(why)) };
    }
    let unmet = status.conditions.into_iter().flatten().find(|condition| condition.status == "False");
    Ok(PodStart::Waiting(
        unmet.map_or("no node has taken it (--node names one)".into(), |it| words(&it.reason, &it.message)),
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tells_a_full_node_and_a_bad_image_from_a_slow_start() {
        let container = |state| json!({"phase": "Pending", "containerStatuses": [{"state": state}]});
        let unschedulable = json!({"status": "False", "reason": "Unschedulable", "message": "0/3 nodes"});
        for (status, expected) in [
            (json!({"phase": "Running"}), "Running"),
            (json!({"phase": "Failed", "reason": "OutOfpods"}), "Refused(\"OutOfpods\")"),
            (json!({"conditions": [unschedulable]}), "Waiting(\"Unschedulable: 0/3 nodes"),
            (container(json!({"waiting": {"reason": "ContainerCreating"}})), "Waiting(\"ContainerCreating"),
            (container(json!({"waiting": {"reason": "ErrImagePull"}})), "the pod cannot run: ErrImagePull"),
            (container(json!({"terminated": {"reason": "StartError"}})), "the pod cannot run: StartError"),
        ] {
            let found = match state(serde_json::from_value(status).unwrap()) {
                Ok(start) => format!("{start:?}"),
                Err(error) => error.to_string(),
            };
            assert!(found.starts_with(expected), "{found}");
        }
    }
}
