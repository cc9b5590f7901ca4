//! What the plugin asks of the apiserver itself: the nodes, and hangup's pods on them.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{self as core, Pod};
use kube::api::{ListParams, ObjectList};
use kube::{Api, Client, Resource, ResourceExt};

use super::nodes::{self, FleetNode};
use super::verdict::{self, Rollout};
use crate::kubeconfig::unquoted;
use crate::model::{duration, text};

const LABEL: &str = "app.kubernetes.io/name=hangup";
const USUAL_NAMESPACE: &str = "kube-system";
const PAGE: u32 = 500;

pub struct Cluster {
    pub(super) client: Client,
    timeout: Option<Duration>,
    hangup_namespace: Option<String>,
}

impl Cluster {
    /// `timeout` applies to each list, and to each pod's answer.
    pub fn new(
        mut config: kube::Config,
        timeout: Option<Duration>,
        hangup_namespace: Option<String>,
    ) -> Result<Self> {
        // Retrying would turn a node's own reason for a 503 into a timeout.
        config.default_retry = false;
        let client = Client::try_from(config).map_err(explain).context("the kubeconfig's credentials")?;
        Ok(Self { client, timeout, hangup_namespace })
    }

    /// The context's namespace.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// The nodes with those names, or with none, all of them.
    pub async fn nodes(&self, wanted: &[String]) -> Result<Vec<FleetNode>> {
        let (pods, names) = tokio::join!(self.hangup_pods(), self.names::<core::Node>());
        // Without the right to list nodes, only those that have no pod go unmentioned.
        let names = names.or_else(|error| if error.is::<Forbidden>() { Ok(Vec::new()) } else { Err(error) });
        let pods = pods?;
        let mut nodes = nodes::arrange(
            names.context("cannot list the nodes")?,
            pods,
            k8s_openapi::jiff::Timestamp::now(),
        )?;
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
        // The controller writes a revision before it reports that generation as seen, so the order matters.
        let sets = self.labelled(&pod.namespace).await.context("cannot list hangup's DaemonSets")?;
        let revisions = self.labelled(&pod.namespace).await.context("cannot list their revisions")?;
        Ok(verdict::rollouts(&sets, &revisions))
    }

    async fn labelled<K>(&self, namespace: &str) -> Result<Vec<K>>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + serde::de::DeserializeOwned + std::fmt::Debug,
    {
        let api = Api::<K>::namespaced(self.client.clone(), namespace);
        self.pages(ListParams::default().labels(LABEL), async |page| api.list(page).await).await
    }

    /// Absent when the pod is gone, or is not ours to read.
    pub async fn node_of(&self, namespace: &str, pod: &str) -> Option<String> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        self.in_time(async { pods.get(pod).await.map_err(explain) }).await.ok()?.spec?.node_name
    }

    /// The names of all nodes or all namespaces.
    pub async fn names<K>(&self) -> Result<Vec<String>>
    where
        K: Resource<DynamicType = ()> + Clone + serde::de::DeserializeOwned + std::fmt::Debug,
    {
        let api = Api::<K>::all(self.client.clone());
        let all = self.pages(ListParams::default(), async |page| api.list_metadata(page).await).await?;
        Ok(all.iter().map(ResourceExt::name_any).collect())
    }

    pub(super) async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(timeout) = self.timeout else { return work.await };
        let late = |_| anyhow!("no answer within {} (--request-timeout)", duration::format(timeout));
        tokio::time::timeout(timeout, work).await.map_err(late)?
    }

    /// The usual namespace comes first, so that no other can hide it and no wider right is needed.
    async fn hangup_pods(&self) -> Result<Vec<Pod>> {
        let list = async |api: Api<Pod>| {
            self.pages(ListParams::default().labels(LABEL), async |page| api.list(page).await).await
        };
        let namespace = self.hangup_namespace.as_deref().unwrap_or(USUAL_NAMESPACE);
        let pods = list(Api::namespaced(self.client.clone(), namespace)).await;
        let pods =
            pods.with_context(|| format!("cannot list hangup's pods in {namespace} (--hangup-namespace)"))?;
        if !pods.is_empty() || self.hangup_namespace.is_some() {
            return Ok(pods);
        }
        let pods = list(Api::all(self.client.clone())).await;
        // This is not `Forbidden`, because the pods of a new release may yet appear in the usual namespace.
        pods.map_err(|why| {
            anyhow!("hangup is not in {namespace}; say where it is with --hangup-namespace: {why:#}")
        })
    }

    async fn pages<T: Clone>(
        &self,
        params: ListParams,
        list: impl AsyncFn(&ListParams) -> kube::Result<ObjectList<T>>,
    ) -> Result<Vec<T>> {
        let (mut params, mut items) = (params.limit(PAGE), Vec::new());
        loop {
            let page = self.in_time(async { list(&params).await.map_err(explain) }).await?;
            items.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(items);
            }
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Forbidden(String);

/// The apiserver's own words, or the cause at the bottom of kube's layers.
pub fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.code == 403 => Forbidden(text::printable(&status.message)).into(),
        kube::Error::Api(status) => anyhow!("{}", text::printable(status.message.trim())),
        kube::Error::Service(_) | kube::Error::HyperError(_) => {
            unquoted(anyhow::Error::from(error).root_cause()).context("cannot reach the apiserver")
        }
        other => unquoted(other),
    }
}
