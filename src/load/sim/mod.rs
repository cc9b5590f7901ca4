//! A simulated node on loopback: a kubelet that relays streams over TCP to a container runtime.
//!
//! The faults are not scripted. The relay and the runtime have the structure of the real ones, and
//! the kernel's socket buffers do the rest.

mod kubelet;
mod pki;
mod process;
mod proxy;
mod runtime;
mod sockets;
mod tokens;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::{Response, StatusCode};
use http_body_util::Full;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::client::{Dialer, PodAddress, TargetPod};
use crate::session::Registry;
use crate::takeover::Guards;

use kubelet::SimKubelet;
pub use pki::Pki;
use runtime::SimRuntime;

pub const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// The simulated pod echoes on this port, and accepts without reading on every other.
const ECHO_PORT: u16 = 7;
pub const DEAF_PORT: u16 = 9;
/// What the simulated kubelet announces and, like the real one, does not apply.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Relay {
    /// As since Kubernetes 1.12: close both sides when either direction ends
    Current,
    /// As before Kubernetes 1.12: wait for both directions to end
    #[value(name = "pre-1.12")]
    Old,
    /// No second hop: the kubelet serves streams itself, which is the cheapest for benchmarks
    None,
}

/// Stops when dropped.
pub struct SimNode {
    /// Where clients connect: the kubelet, or the proxy in front of it.
    pub address: SocketAddr,
    pki: Arc<Pki>,
    kubelet: Arc<SimKubelet>,
    kubelet_address: SocketAddr,
    proxied: Option<Arc<Registry>>,
    tasks: Tasks,
    _stop: DropGuard,
}

impl SimNode {
    pub fn start(
        listen: SocketAddr,
        relay: Relay,
        pki: Arc<Pki>,
        socket_buffer: Option<u32>,
    ) -> Result<Self> {
        let tasks = Tasks { socket_buffer, ..Tasks::default() };
        let runtime = Arc::new(SimRuntime::new(tasks.child()));
        let runtime_address = runtime.tasks.listen(ANY_PORT, &runtime, SimRuntime::serve)?;
        let kubelet = Arc::new(SimKubelet::new(&pki, relay, runtime, runtime_address, tasks.child())?);
        let address = kubelet.tasks.listen(listen, &kubelet, SimKubelet::serve)?;
        let _stop = tasks.stop.clone().drop_guard();
        Ok(Self { address, pki, kubelet, kubelet_address: address, proxied: None, tasks, _stop })
    }

    /// Starts the real proxy in front of the kubelet, and sends [`SimNode::pod`]'s clients to it.
    pub fn start_proxy(&mut self, guards: Arc<Guards>) -> Result<()> {
        let (address, registry) = proxy::start(self.kubelet_address, &self.pki, guards, &self.tasks)?;
        (self.address, self.proxied) = (address, Some(registry));
        Ok(())
    }

    pub async fn pod(&self) -> Result<TargetPod> {
        let address = PodAddress {
            namespace: "default".into(),
            pod: "simulated".into(),
            container: Some("main".into()),
        };
        TargetPod::at_kubelet(Dialer::kubelet(&self.address.to_string(), self.pki.credentials())?, address)
            .await
    }

    /// The kubelet's open connections, to clients and to the runtime.
    pub fn sockets(&self) -> usize {
        self.kubelet.sockets.count()
    }

    /// The sessions that the proxy holds.
    pub fn proxied_sessions(&self) -> usize {
        self.proxied.as_ref().map_or(0, |registry| registry.entries().len())
    }

    pub fn crash_runtime(&self) {
        self.kubelet.runtime.tasks.stop.cancel();
    }

    /// Closes every socket of the kubelet, and then starts another on its port.
    pub async fn restart_kubelet(&mut self) -> Result<()> {
        self.kubelet.tasks.kill().await;
        self.kubelet = Arc::new(self.kubelet.successor(&self.pki, self.tasks.child())?);
        self.kubelet.tasks.listen(self.kubelet_address, &self.kubelet, SimKubelet::serve).map(drop)
    }
}

/// The tasks of one simulated process, which end together.
#[derive(Clone, Default)]
struct Tasks {
    stop: CancellationToken,
    running: TaskTracker,
    /// Fixes both buffers of each accepted socket. Without it the kernel grows them.
    socket_buffer: Option<u32>,
}

impl Tasks {
    /// Another process, which ends with this one at the latest.
    fn child(&self) -> Self {
        Self { stop: self.stop.child_token(), running: TaskTracker::new(), ..*self }
    }

    async fn kill(&self) {
        self.stop.cancel();
        self.running.close();
        self.running.wait().await;
    }

    fn spawn(&self, task: impl Future<Output = Result<()>> + Send + 'static) {
        // An error ends one connection, and its client reports it.
        self.running.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    fn listen<S, F>(
        &self,
        address: SocketAddr,
        server: &Arc<S>,
        serve: fn(Arc<S>, TcpStream) -> F,
    ) -> Result<SocketAddr>
    where
        S: Send + Sync + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let listener =
            bind(address, self.socket_buffer).with_context(|| format!("listening on {address}"))?;
        let (address, server, tasks) = (listener.local_addr()?, server.clone(), self.clone());
        self.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((socket, _)) => tasks.spawn(serve(server.clone(), socket)),
                    // Out of descriptors, which is where a leak ends.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(address)
    }
}

fn bind(address: SocketAddr, socket_buffer: Option<u32>) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    if let Some(bytes) = socket_buffer {
        socket.set_recv_buffer_size(bytes)?;
        socket.set_send_buffer_size(bytes)?;
    }
    socket.bind(address)?;
    socket.listen(4096)
}

type SimResponse = Response<Full<Bytes>>;

fn reply(status: StatusCode, body: impl Into<Bytes>) -> SimResponse {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response
}
