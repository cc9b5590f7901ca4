//! The few fields of CRI `runtime.v1` that we read. The tags are those of kubernetes/cri-api.
//!
//! prost reads and writes a bare `String`, `i32` or `bool` as a message with that value in field 1, and `()` as
//! an empty message. So a message of which we use only field 1 has no struct here.

use std::collections::HashMap;

use prost::Message;

pub const SANDBOX_READY: i32 = 0;
pub const CONTAINER_EXITED: i32 = 2;
pub const NAMESPACE_NODE: i32 = 2;

#[derive(Message)]
pub struct ContainerStatusRequest {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bool, tag = "2")]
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
    pub ip: String,
    #[prost(message, required, tag = "6")]
    pub linux: LinuxPodSandboxStatus,
}

#[derive(Message)]
pub struct LinuxPodSandboxStatus {
    #[prost(message, required, tag = "1")]
    pub namespaces: LinuxNamespaces,
}

#[derive(Message)]
pub struct LinuxNamespaces {
    #[prost(message, required, tag = "2")]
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
    pub name: String,
    #[prost(int32, tag = "6")]
    pub state: i32,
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
