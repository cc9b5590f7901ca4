//! The few fields of CRI `runtime.v1` that we read. The tags are those of kubernetes/cri-api.

use std::collections::HashMap;

use prost::Message;

pub const SANDBOX_READY: i32 = 0;
pub const CONTAINER_EXITED: i32 = 2;
pub const NAMESPACE_NODE: i32 = 2;

/// An unfiltered list request, or a response that we do not read.
#[derive(Message)]
pub struct Empty {}

/// Any request that names one sandbox or container.
#[derive(Message)]
pub struct ById {
    #[prost(string, tag = "1")]
    pub id: String,
    /// Only the status requests have this field. `false` is not encoded.
    #[prost(bool, tag = "2")]
    pub verbose: bool,
}

#[derive(Message)]
pub struct StatusRequest {
    #[prost(bool, tag = "1")]
    pub verbose: bool,
}

#[derive(Message)]
pub struct StatusResponse {
    #[prost(message, required, tag = "1")]
    pub status: RuntimeStatus,
    #[prost(map = "string, string", tag = "2")]
    pub info: HashMap<String, String>,
}

#[derive(Message)]
pub struct RuntimeStatus {
    #[prost(message, repeated, tag = "1")]
    pub conditions: Vec<RuntimeCondition>,
}

#[derive(Message)]
pub struct RuntimeCondition {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bool, tag = "2")]
    pub status: bool,
}

#[derive(Message)]
pub struct ListPodSandboxResponse {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<PodSandbox>,
}

#[derive(Message)]
pub struct PodSandbox {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, required, tag = "2")]
    pub metadata: PodSandboxMetadata,
    #[prost(int32, tag = "3")]
    pub state: i32,
    #[prost(int64, tag = "4")]
    pub created_at: i64,
}

#[derive(Message)]
pub struct PodSandboxMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
}

#[derive(Message)]
pub struct PodSandboxStatusResponse {
    #[prost(message, required, tag = "1")]
    pub status: PodSandboxStatus,
}

#[derive(Message)]
pub struct PodSandboxStatus {
    #[prost(message, required, tag = "5")]
    pub network: PodSandboxNetworkStatus,
    #[prost(message, required, tag = "6")]
    pub linux: LinuxPodSandboxStatus,
}

#[derive(Message)]
pub struct PodSandboxNetworkStatus {
    #[prost(string, tag = "1")]
    pub ip: String,
}

#[derive(Message)]
pub struct LinuxPodSandboxStatus {
    #[prost(message, required, tag = "1")]
    pub namespaces: LinuxNamespaces,
}

#[derive(Message)]
pub struct LinuxNamespaces {
    #[prost(message, required, tag = "2")]
    pub options: NamespaceOption,
}

#[derive(Message)]
pub struct NamespaceOption {
    #[prost(int32, tag = "1")]
    pub network: i32,
}

#[derive(Message)]
pub struct ListContainersResponse {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<ListedContainer>,
}

#[derive(Message)]
pub struct ListedContainer {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub pod_sandbox_id: String,
    #[prost(message, required, tag = "3")]
    pub metadata: ContainerMetadata,
    #[prost(int32, tag = "6")]
    pub state: i32,
}

#[derive(Message)]
pub struct ContainerMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Message)]
pub struct ContainerStatusResponse {
    #[prost(message, required, tag = "1")]
    pub status: ContainerStatus,
    #[prost(map = "string, string", tag = "2")]
    pub info: HashMap<String, String>,
}

#[derive(Message)]
pub struct ContainerStatus {
    #[prost(int64, tag = "6")]
    pub finished_at: i64,
}
