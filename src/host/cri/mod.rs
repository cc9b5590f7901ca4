//! The container runtime, asked over CRI.

mod grpc;
mod messages;
mod socket;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use prost::Message;
use serde_json::Value;

use grpc::{Channel, GrpcError, NOT_FOUND};

/// The kubelet's own default limit for a runtime call.
const STOP_TIMEOUT: Duration = Duration::from_secs(120);

/// How to reach the runtime.
#[derive(Clone, Debug, Default)]
pub struct RuntimeConfig {
    /// The CRI socket. `None` takes the socket that the kubelet on `kubelet_port` uses.
    pub endpoint: Option<PathBuf>,
    pub timeout: Duration,
    pub kubelet_port: u16,
}

/// A runtime that has answered, and says that it is ready.
pub struct Runtime {
    channel: Channel,
    timeout: Duration,
    socket: PathBuf,
    /// containerd's account of its CNI set-up. Null from other runtimes.
    cni: Value,
}

#[derive(Clone, Debug)]
pub struct Sandbox {
    pub id: String,
    /// `namespace/name`.
    pub pod: String,
    pub uid: String,
    pub ready: bool,
    pub created: SystemTime,
    pub containers: Vec<Container>,
}

#[derive(Clone, Debug)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub exited: bool,
}

/// What the runtime tells about a sandbox only when asked for that one.
#[derive(Clone, Debug, Default)]
pub struct Detail {
    pub host_network: bool,
    pub has_address: bool,
    pub last_exit: Option<SystemTime>,
}

impl Sandbox {
    /// Containers that have not exited, or of which the runtime is unsure.
    pub fn live_containers(&self) -> usize {
        self.containers.iter().filter(|container| !container.exited).count()
    }

    /// A sandbox with one container for each of `exited`.
    #[cfg(test)]
    pub fn with(uid: &str, ready: bool, exited: &[bool]) -> Self {
        let container = |&exited| Container { name: "main".into(), id: "c".into(), exited };
        let containers = exited.iter().map(container).collect();
        Self { id: "a".into(), pod: "ns/p".into(), uid: uid.into(), ready, created: time(0), containers }
    }
}

impl Runtime {
    pub fn connect(config: &RuntimeConfig) -> anyhow::Result<Self> {
        let socket = config.endpoint.clone().map_or_else(|| socket::find(config.kubelet_port), Ok)?;
        let timeout = config.timeout;
        let channel = Channel::connect(&socket, timeout)
            .with_context(|| format!("cannot reach the runtime at {}", socket.display()))?;
        let mut runtime = Self { channel, timeout, socket, cni: Value::Null };
        let verbose = true;
        let answer: messages::StatusResponse = runtime.call("Status", &verbose)?;
        ensure!(
            answer
                .status
                .conditions
                .iter()
                .any(|condition| condition.name == "RuntimeReady" && condition.status),
            "the runtime says that it is not ready"
        );
        runtime.cni =
            answer.info.get("cniconfig").and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        Ok(runtime)
    }

    pub fn pid(&self) -> Option<u32> {
        self.channel.pid
    }

    /// containerd keeps its volatile state beside its socket.
    pub fn state_dir(&self) -> &Path {
        self.socket.parent().unwrap_or(&self.socket)
    }

    pub fn plugin_dirs(&self) -> Vec<PathBuf> {
        serde_json::from_value(self.cni["PluginDirs"].clone()).unwrap_or_default()
    }

    /// The CNI configuration lists that new pods get.
    pub fn network_configs(&self) -> Vec<Value> {
        let networks = self.cni["Networks"].as_array().into_iter().flatten();
        networks
            .filter_map(|network| serde_json::from_str(network["Config"]["Source"].as_str()?).ok())
            .collect()
    }

    pub fn sandboxes(&self) -> anyhow::Result<Vec<Sandbox>> {
        let sandboxes: messages::ListPodSandboxResponse = self.call("ListPodSandbox", &())?;
        let listed: messages::ListContainersResponse = self.call("ListContainers", &())?;
        let sandboxes = sandboxes.items.into_iter().map(|sandbox| Sandbox {
            containers: (listed.containers.iter())
                .filter(|container| container.pod_sandbox_id == sandbox.id)
                .map(|container| Container {
                    id: container.id.clone(),
                    name: container.name.clone(),
                    exited: container.state == messages::CONTAINER_EXITED,
                })
                .collect(),
            id: sandbox.id,
            pod: format!("{}/{}", sandbox.metadata.namespace, sandbox.metadata.name),
            uid: sandbox.metadata.uid,
            ready: sandbox.state == messages::SANDBOX_READY,
            created: time(sandbox.created_at),
        });
        Ok(sandboxes.collect())
    }

    /// `None` when the sandbox or one of its containers has been removed since it was listed.
    pub fn detail(&self, sandbox: &Sandbox) -> anyhow::Result<Option<Detail>> {
        match self.read_detail(sandbox) {
            Err(error) if matches!(error.downcast_ref(), Some(GrpcError { code: NOT_FOUND, .. })) => Ok(None),
            detail => detail.map(Some),
        }
    }

    fn read_detail(&self, sandbox: &Sandbox) -> anyhow::Result<Detail> {
        let messages::PodSandboxStatusResponse { status } = self.call("PodSandboxStatus", &sandbox.id)?;
        let mut last_exit = None;
        for container in sandbox.containers.iter().filter(|container| container.exited) {
            let answer: messages::ContainerStatusResponse = self.call("ContainerStatus", &container.id)?;
            last_exit = last_exit.max(Some(time(answer.status.finished_at)));
        }
        Ok(Detail {
            host_network: status.linux.namespaces.network == messages::NAMESPACE_NODE,
            has_address: !status.ip.is_empty(),
            last_exit,
        })
    }

    /// The container's first process, as the runtime numbers it.
    pub fn first_pid(&self, container: &str) -> anyhow::Result<u32> {
        let request = messages::ContainerStatusRequest { id: container.into(), verbose: true };
        let answer: messages::ContainerStatusResponse = self.call("ContainerStatus", &request)?;
        let info: Option<Value> = answer.info.get("info").and_then(|json| serde_json::from_str(json).ok());
        let pid = info.and_then(|info| u32::try_from(info["pid"].as_u64()?).ok());
        pid.context("the runtime does not say which process is the container's")
    }

    /// Has the runtime tear down the sandbox's network. CRI requires that this be safe to repeat.
    pub fn stop_sandbox(&self, id: &str) -> anyhow::Result<()> {
        self.channel.call("StopPodSandbox", &id.to_owned(), STOP_TIMEOUT)
    }

    fn call<T: Message + Default>(&self, method: &str, request: &impl Message) -> anyhow::Result<T> {
        self.channel.call(method, request, self.timeout)
    }
}

fn time(nanos: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos.max(0).unsigned_abs())
}
