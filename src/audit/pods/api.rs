//! This node's pods, as the apiserver lists them. Nothing on the node can say that a pod is gone:
//! one that still waits for a volume has a directory, mounted secrets and no sandbox.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use kube::config::KubeConfigOptions;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::audit::{AuditConfig, Freshness};
use crate::blocking::{block_on, within};
use crate::host::kubelet::Kubelet;
use crate::model::text;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Default, Deserialize)]
pub struct ListedPod {
    pub metadata: Metadata,
    pub spec: ListedPodSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    #[serde(default)]
    pub annotations: HashMap<String, String>,
    /// When the pod's grace period ends.
    pub deletion_timestamp: Option<jiff::Timestamp>,
    pub deletion_grace_period_seconds: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedPodSpec {
    #[serde(default)]
    pub host_network: bool,
}

impl ListedPod {
    /// The node knows a static pod by another UID than the apiserver does.
    pub fn uid_on_node(&self) -> &str {
        self.metadata.annotations.get("kubernetes.io/config.mirror").unwrap_or(&self.metadata.uid)
    }
}

pub fn list(
    config: &AuditConfig,
    kubelet: Option<&Kubelet>,
    freshness: Freshness,
) -> anyhow::Result<Vec<ListedPod>> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<ListedPod>,
    }
    let node = (config.node_name.clone())
        .or_else(|| kubelet?.invocation().text("hostname-override").map(Into::into))
        .unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into());
    let node = node.trim().to_lowercase();
    let name = utf8_percent_encode(&node, NON_ALPHANUMERIC);
    let version = if freshness == Freshness::Cached { "resourceVersion=0" } else { "" };
    let boot_id =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the boot id")?;

    let pods = block_on(within(TIMEOUT, async {
        let client = connect(config.kubeconfig.clone().or_else(|| kubelets_own(kubelet?))).await?;
        // Another node's list, or another cluster's, would make every pod here look gone.
        let record: Value = get(&client, format!("/api/v1/nodes/{name}?{version}")).await?;
        ensure!(
            record["status"]["nodeInfo"]["bootID"] == boot_id.trim(),
            "that node is not this machine: its boot id differs"
        );
        get::<List>(&client, format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{name}&{version}")).await
    }));
    Ok(pods
        .with_context(|| format!("cannot list the pods of node {node:?} (--node-name, --kubeconfig)"))?
        .items)
}

fn kubelets_own(kubelet: &Kubelet) -> Option<PathBuf> {
    kubelet
        .invocation()
        .text("kubeconfig")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute() && path.exists())
}

async fn connect(kubeconfig: Option<PathBuf>) -> anyhow::Result<kube::Client> {
    let config = match kubeconfig {
        Some(path) => crate::kubeconfig::load(Some(&path), &KubeConfigOptions::default()).await?,
        None => kube::Config::incluster()
            .ok()
            .context("found neither the kubelet's kubeconfig nor a service account")?,
    };
    Ok(config.try_into()?)
}

async fn get<T: DeserializeOwned>(client: &kube::Client, path: String) -> anyhow::Result<T> {
    let body = match client.request_text(http::Request::get(path).body(Vec::new())?).await {
        Err(kube::Error::Api(status)) => bail!("{}", text::printable(&status.message)),
        other => other?,
    };
    Ok(serde_json::from_str(&body)?)
}
