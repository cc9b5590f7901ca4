//! The container under test, reached through an apiserver or at its kubelet.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{
    CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE, USER_AGENT,
};
use http::request::Builder;
use http::{Method, Request, Response};
use serde_json::Value;
use tokio::time::timeout;

use super::{ClientSession, ClientStyle, Dialer, STEP_TIMEOUT};
use crate::load::program::PodProgram;
use crate::load::results::ClusterVersions;
use crate::load::stream::http::HttpReply;
use crate::load::stream::{ChannelCodec, ChannelLink, Protocol, StreamTypes};
use crate::model::deadlines::{self, AnnouncedDeadlines};
use crate::model::{duration, random, text};
use crate::wire::codec::Side;
use crate::wire::dialect::channel::{RESIZE, STDERR, STDIN, STDOUT};
use crate::wire::dialect::{PORT_FORWARD, TUNNEL_PREFIX, V4, V5};

const AGENT: &str = concat!("hangup-load/", env!("CARGO_PKG_VERSION"));
const UNREADABLE: &str = "cannot read the node's Hangup-Deadlines; use the hangup release that the node runs";
/// The only release that announces its deadlines and not its version.
const UNNAMED_RELEASE: &str = "0.2.0";

/// An answer after which kubectl gives up on WebSocket and tries SPDY.
#[derive(Debug, thiserror::Error)]
#[error("the upgrade was refused: {0}")]
pub struct RefusedUpgrade(String);

/// What a hangup in front of the kubelet says about itself.
pub struct FoundHangup {
    pub version: String,
    /// For a terminal in this pod.
    pub deadlines: AnnouncedDeadlines,
}

/// Kubernetes names, which need no escaping in a URL.
pub struct PodAddress {
    pub namespace: String,
    pub pod: String,
    /// `None` means the container that kubectl would pick.
    pub container: Option<String>,
}

pub struct TargetPod {
    endpoint: Dialer,
    namespace: String,
    name: String,
    container: String,
    /// The pod's node, when the endpoint is an apiserver.
    node: Option<String>,
    /// Marks the processes that we start.
    pub run: String,
}

impl TargetPod {
    pub async fn through_apiserver(endpoint: Dialer, address: PodAddress) -> Result<Self> {
        let mut pod = Self::new(endpoint, &address);
        let object = pod.json(&pod.api_path()).await?;
        pod.choose_container(&object, address.container)?;
        let node = object["spec"]["nodeName"].as_str().context("the pod is on no node yet")?;
        pod.node = Some(node.to_owned());
        Ok(pod)
    }

    pub async fn at_kubelet(endpoint: Dialer, address: PodAddress) -> Result<Self> {
        let mut pod = Self::new(endpoint, &address);
        if address.container.is_none() {
            let list = pod.json("/pods").await?;
            let named = |item: &&Value| {
                item["metadata"]["name"] == pod.name && item["metadata"]["namespace"] == pod.namespace
            };
            let object = list["items"].as_array().into_iter().flatten().find(named);
            let object =
                object.with_context(|| format!("the kubelet has no pod {}/{}", pod.namespace, pod.name))?;
            pod.choose_container(object, None)?;
        }
        Ok(pod)
    }

    fn new(endpoint: Dialer, address: &PodAddress) -> Self {
        Self {
            endpoint,
            namespace: address.namespace.clone(),
            name: address.pod.clone(),
            container: address.container.clone().unwrap_or_default(),
            node: None,
            run: format!("{:08x}{:08x}", random(), random()),
        }
    }

    fn choose_container(&mut self, object: &Value, wanted: Option<String>) -> Result<()> {
        let phase = object["status"]["phase"].as_str().unwrap_or("unknown");
        ensure!(phase == "Running", "pod {}/{} is {phase}, not Running", self.namespace, self.name);
        let annotated = object["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"].as_str();
        let default = annotated.or(object["spec"]["containers"][0]["name"].as_str()).map(str::to_owned);
        self.container = wanted.or(default).context("the pod has no container")?;
        Ok(())
    }

    pub fn describe(&self) -> String {
        let Self { namespace, name, container, endpoint: Dialer { authority, .. }, .. } = self;
        text::printable(&match &self.node {
            Some(node) => {
                format!("{namespace}/{name}/{container} on {node}, through the apiserver at {authority}")
            }
            None => format!("{namespace}/{name}/{container}, at the kubelet on {authority}"),
        })
    }

    /// Fetches one of the kubelet's own pages.
    pub async fn kubelet_page(&self, path: &str) -> Result<Bytes> {
        match &self.node {
            Some(node) => self.get(&format!("/api/v1/nodes/{node}/proxy{path}")).await,
            None => self.get(path).await,
        }
    }

    /// The idle timeout that the kubelet says it applies.
    pub async fn idle_timeout(&self) -> Result<Duration> {
        let config: Value = serde_json::from_slice(&self.kubelet_page("/configz").await?)?;
        let setting = config["kubeletconfig"]["streamingConnectionIdleTimeout"].as_str();
        duration::parse(setting.context("/configz has no streamingConnectionIdleTimeout")?)
            .map_err(|why| anyhow!(why))
    }

    pub fn behind_apiserver(&self) -> bool {
        self.node.is_some()
    }

    /// The versions that the apiserver will tell us. Those of the node need the right to get it.
    pub async fn versions(&self) -> ClusterVersions {
        let Some(node) = &self.node else { return ClusterVersions::default() };
        let apiserver = self.json("/version").await.unwrap_or_default();
        let node = self.json(&format!("/api/v1/nodes/{node}")).await.unwrap_or_default();
        let [apiserver, kubelet, runtime] = [
            &apiserver["gitVersion"],
            &node["status"]["nodeInfo"]["kubeletVersion"],
            &node["status"]["nodeInfo"]["containerRuntimeVersion"],
        ]
        .map(|version| version.as_str().map(text::printable));
        ClusterVersions { apiserver, kubelet, runtime, hangup: None }
    }

    /// Runs `true` on a terminal. `None` means that the 101 did not come from a hangup.
    pub async fn probe(&self, style: ClientStyle, subprotocol: &str) -> Result<Option<FoundHangup>> {
        let request = Request::builder().uri(self.exec_uri(PodProgram::Probe)).header(deadlines::HEADER, "1");
        let (response, link) = self.upgrade(request, style.protocol, subprotocol, StreamTypes::EXEC).await?;
        open(link, style, PodProgram::Probe).await?.output().await?;
        let header =
            |name| response.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let Some(told) = header(deadlines::HEADER) else { return Ok(None) };
        Ok(Some(FoundHangup {
            version: text::printable(header(deadlines::VERSION_HEADER).as_deref().unwrap_or(UNNAMED_RELEASE)),
            deadlines: AnnouncedDeadlines::parse(&told).context(UNREADABLE)?,
        }))
    }

    /// What a short command prints.
    pub async fn output(&self, style: ClientStyle, program: PodProgram) -> Result<String> {
        self.exec(style, program).await?.output().await
    }

    pub async fn exec(&self, style: ClientStyle, program: PodProgram) -> Result<ClientSession> {
        open(self.upgrade_exec(style, program).await?, style, program).await
    }

    /// Goes as far as the 101 and opens no stream.
    pub async fn upgrade_exec(&self, style: ClientStyle, program: PodProgram) -> Result<ChannelLink> {
        let (protocol, uri) = (style.protocol, self.exec_uri(program));
        let upgrade =
            |version| self.upgrade(Request::builder().uri(&uri), protocol, version, StreamTypes::EXEC);
        // Like kubectl, ask an apiserver for version 5, which it translates. No runtime speaks it.
        let translated = protocol == Protocol::WebSocket && (self.node.is_some() || style.always_v5);
        if translated && let Ok((_, link)) = upgrade(V5).await {
            return Ok(link);
        }
        Ok(upgrade(V4).await?.1)
    }

    fn exec_uri(&self, program: PodProgram) -> String {
        let Self { namespace, name, container, .. } = self;
        let (path, [stdin, stdout, stderr]) = match self.node {
            Some(_) => {
                (format!("{}/exec?container={container}&", self.api_path()), ["stdin", "stdout", "stderr"])
            }
            None => (format!("/exec/{namespace}/{name}/{container}?"), ["input", "output", "error"]),
        };
        let start = path.len();
        let mut query = form_urlencoded::Serializer::for_suffix(path, start);
        query.extend_pairs(program.command(&self.run).iter().map(|word| ("command", word)));
        let flags = [(STDIN, stdin), (STDOUT, stdout), (STDERR, stderr), (RESIZE, "tty")];
        let set = flags.iter().filter(|(channel, _)| program.channels().contains(channel));
        query.extend_pairs(set.map(|(_, flag)| (flag, "1"))).finish()
    }

    /// Channel 0 of the session leads to `port`.
    pub async fn forward(&self, style: ClientStyle, port: u16) -> Result<ClientSession> {
        let uri = match self.node {
            Some(_) => format!("{}/portforward?ports={port}", self.api_path()),
            None => format!("/portForward/{}/{}?port={port}", self.namespace, self.name),
        };
        let upgrade = async |protocol: Protocol, subprotocol: &str| {
            self.upgrade(Request::builder().uri(&uri), protocol, subprotocol, StreamTypes::PORT_FORWARD).await
        };
        let (_, link) = match style.protocol {
            Protocol::Spdy => upgrade(Protocol::Spdy, PORT_FORWARD).await?,
            // No runtime speaks the tunnel.
            Protocol::WebSocket if self.node.is_none() => upgrade(Protocol::WebSocket, V4).await?,
            Protocol::WebSocket => {
                match upgrade(Protocol::WebSocket, &format!("{TUNNEL_PREFIX}{PORT_FORWARD}")).await {
                    Err(error) if error.is::<RefusedUpgrade>() => {
                        upgrade(Protocol::Spdy, PORT_FORWARD).await?
                    }
                    answer => answer?,
                }
            }
        };
        let style = ClientStyle { protocol: link.codec.protocol, ..style };
        let mut session = ClientSession::new(link, style);
        for channel in [1, 0] {
            session.open(channel, &[("port", &port.to_string()), ("requestid", "0")]).await?;
        }
        Ok(session)
    }

    async fn upgrade(
        &self,
        request: Builder,
        protocol: Protocol,
        subprotocol: &str,
        streams: StreamTypes,
    ) -> Result<(Response<()>, ChannelLink)> {
        let request = match protocol {
            Protocol::Spdy => request
                .method(Method::POST)
                .header(UPGRADE, "SPDY/3.1")
                .header("x-stream-protocol-version", subprotocol),
            Protocol::WebSocket => request
                .method(Method::GET)
                .header(UPGRADE, "websocket")
                .header(SEC_WEBSOCKET_VERSION, "13")
                .header(SEC_WEBSOCKET_KEY, BASE64_STANDARD.encode([(); 16].map(|()| random() as u8)))
                .header(SEC_WEBSOCKET_PROTOCOL, subprotocol),
        };
        match self.send(request.header(CONNECTION, "Upgrade")).await? {
            HttpReply::Upgraded(response, io) => {
                let chosen = response.headers().get(SEC_WEBSOCKET_PROTOCOL);
                if protocol == Protocol::WebSocket && chosen.is_none_or(|chosen| chosen != subprotocol) {
                    bail!(RefusedUpgrade(format!("the server does not speak {subprotocol}")));
                }
                let codec = if subprotocol.starts_with(TUNNEL_PREFIX) {
                    ChannelCodec::tunnelled(streams)
                } else {
                    ChannelCodec::new(protocol, Side::Client, streams)
                };
                Ok((response, ChannelLink::new(io, codec)))
            }
            HttpReply::Plain(response) => bail!(RefusedUpgrade(refusal(&response))),
        }
    }

    fn api_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }

    async fn json(&self, path: &str) -> Result<Value> {
        serde_json::from_slice(&self.get(path).await?).with_context(|| format!("{path} is not JSON"))
    }

    async fn get(&self, path: &str) -> Result<Bytes> {
        match self.send(Request::get(path)).await? {
            HttpReply::Plain(response) if response.status().is_success() => Ok(response.into_body()),
            HttpReply::Plain(response) => bail!("GET {path}: {}", refusal(&response)),
            HttpReply::Upgraded(..) => bail!("GET {path}: an upgrade that we did not ask for"),
        }
    }

    async fn send(&self, request: Builder) -> Result<HttpReply> {
        let request = request.header(USER_AGENT, AGENT).body(())?;
        let answer = timeout(STEP_TIMEOUT, self.endpoint.send(request)).await;
        answer.ok().with_context(|| format!("{} did not answer in time", self.endpoint.authority))?
    }
}

async fn open(link: ChannelLink, style: ClientStyle, program: PodProgram) -> Result<ClientSession> {
    let mut session = ClientSession::new(link, style);
    for channel in program.channels() {
        session.open(*channel, &[]).await?;
    }
    Ok(session)
}

fn refusal(response: &Response<Bytes>) -> String {
    let status: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let body = String::from_utf8_lossy(response.body());
    format!("{}: {}", response.status(), text::printable(status["message"].as_str().unwrap_or(&body).trim()))
}
