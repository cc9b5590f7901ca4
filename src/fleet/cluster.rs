//! What the plugin asks of the apiserver itself: the nodes, and hangup's pods on them.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::kubectl::{Forbidden, Kubectl, KubectlFlags};
use super::nodes::{self, FleetNode};
use super::verdict::{self, Rollout};

const LABEL: &str = "app.kubernetes.io/name=hangup";
const USUAL_NAMESPACE: &str = "kube-system";

pub struct Cluster {
    pub(super) kubectl: Kubectl,
    hangup_namespace: Option<String>,
}

impl Cluster {
    /// `timeout` is how long a list, or a pod, may stay silent.
    pub async fn new(
        flags: KubectlFlags,
        timeout: Option<Duration>,
        hangup_namespace: Option<String>,
    ) -> Result<Self> {
        Ok(Self { kubectl: Kubectl::new(flags, timeout).await?, hangup_namespace })
    }

    /// The context's namespace.
    pub fn namespace(&self) -> &str {
        &self.kubectl.namespace
    }

    /// The nodes with those names, or with none, all of them.
    pub async fn nodes(&self, wanted: &[String]) -> Result<Vec<FleetNode>> {
        // The first request goes alone, because it may spend an OIDC refresh token that works only once.
        let pods = self.hangup_pods().await?;
        // Without the right to list nodes, only those that have no pod go unmentioned.
        let names = self.names("nodes").await;
        let names = names.or_else(|error| if error.is::<Forbidden>() { Ok(Vec::new()) } else { Err(error) });
        let mut nodes = nodes::arrange(names.context("cannot list the nodes")?, pods, Timestamp::now())?;
        let place = self
            .hangup_namespace
            .as_ref()
            .map_or("the cluster".into(), |name| format!("the namespace {name}"));
        ensure!(nodes.iter().any(FleetNode::has_pod), "{place} has no pod of hangup's chart (label {LABEL})");
        for name in wanted {
            ensure!(nodes.iter().any(|node| node.name == *name), "--node: there is no node {name}");
        }
        nodes.retain(|node| wanted.is_empty() || wanted.contains(&node.name));
        Ok(nodes)
    }

    /// The chart's DaemonSets, in the namespace of these nodes' pods.
    pub async fn rollouts(&self, nodes: &[FleetNode]) -> Result<Vec<Rollout>> {
        let Some(pod) = nodes.iter().find_map(|node| node.pods.first()) else { return Ok(Vec::new()) };
        let place = ["--namespace", &pod.namespace];
        // The controller writes a revision before it reports that generation as seen, so the order matters.
        let sets =
            self.labelled("daemonsets.apps", &place).await.context("cannot list hangup's DaemonSets")?;
        let revisions = self.labelled("controllerrevisions.apps", &place).await;
        Ok(verdict::rollouts(&sets, &revisions.context("cannot list the DaemonSets' revisions")?))
    }

    /// Absent when the pod is gone, or is not ours to read.
    pub async fn node_of(&self, namespace: &str, pod: &str) -> Option<String> {
        self.kubectl.json::<Pod>(&["get", "pod", pod, "--namespace", namespace]).await.ok()?.spec?.node_name
    }

    /// The names of all `nodes` or all `namespaces`.
    pub async fn names(&self, kind: &str) -> Result<Vec<String>> {
        // For a table the apiserver sends a line about each object, and for `--output=name` all of it.
        let table = self.kubectl.output(&["get", kind, "--output=wide", "--no-headers"]).await?;
        let first = |line: &str| line.split_whitespace().next().map(Into::into);
        Ok(String::from_utf8_lossy(&table).lines().filter_map(first).collect())
    }

    /// The usual namespace comes first, so that no other can hide it and no wider right is needed.
    async fn hangup_pods(&self) -> Result<Vec<Pod>> {
        let namespace = self.hangup_namespace.as_deref().unwrap_or(USUAL_NAMESPACE);
        let pods = self.labelled("pods", &["--namespace", namespace]).await;
        let pods =
            pods.with_context(|| format!("cannot list hangup's pods in {namespace} (--hangup-namespace)"))?;
        if !pods.is_empty() || self.hangup_namespace.is_some() {
            return Ok(pods);
        }
        // This is not `Forbidden`, because the pods of a new release may yet appear in the usual namespace.
        self.labelled("pods", &["--all-namespaces"]).await.map_err(|why| {
            anyhow!("hangup is not in {namespace}; say where it is with --hangup-namespace: {why:#}")
        })
    }

    async fn labelled<T: DeserializeOwned>(&self, kind: &str, place: &[&str]) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct KubectlList<T> {
            items: Vec<T>,
        }
        let arguments = [&["get", kind, "--selector", LABEL], place].concat();
        Ok(self.kubectl.json::<KubectlList<T>>(&arguments).await?.items)
    }
}
