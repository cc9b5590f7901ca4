//! Carries all of the kubelet's traffic, and hands each upgraded connection to a session.

mod ask;
mod audit_line;
mod body;
mod capacity;
mod client;
mod connection;
mod followed_log;
mod forward;
pub(crate) mod head;
mod lapse;
mod plain;
mod pool;
pub(crate) mod raw_target;
mod takeover;
mod translation;
mod upgrade;
mod upgrade_request;
mod upstream;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, broadcast};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::identity::Store;
use crate::model::Reason;
use crate::model::flag_values::{MAX_COUNT, count};
use crate::net::{Listener, Socket};
use crate::session::{Registry, Settings};
use crate::takeover::{Guards, Pacing};
use crate::telemetry::catalog;
use capacity::Capacity;
use pool::Pool;
use upstream::Upstream;

/// The kubelet's own limit on reading a request and on writing a response. A crowd of unfinished handshakes is
/// bounded by `--max-connections`, and needs no clock.
pub const KUBELET_TIMEOUT: Duration = Duration::from_secs(4 * 3600);
/// While we send clients away, a connection that has yet to send a whole request is kept for no longer than this.
const UNWANTED_HANDSHAKE: Duration = Duration::from_secs(10);
/// Connections without a verified certificate that may send a head of the full `--max-header-bytes`.
/// The rest get [`SMALL_HEAD`], or anyone could make us hold that much for every connection.
const LARGE_HEADS: usize = 64;
const SMALL_HEAD: usize = 32 << 10;
/// Error bodies that HTTP/2 clients have yet to take. Past this many, errors go without one.
const UNREAD_ERRORS: usize = 1024;
/// Authenticated connections that the redirect has yet to hear of. Past this many, it misses the oldest.
const UNREAD_CALLERS: usize = 64;
/// Out of descriptors, accepting again at once would only spin.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
/// How long clients get to read their session's final status once the drain is over.
const FINAL_STATUS_TIME: Duration = Duration::from_secs(2);

pub struct ProxyConfig {
    pub upstream: SocketAddr,
    /// The firewall mark on connections to the kubelet, by which a redirect knows them for ours.
    pub upstream_mark: Option<u32>,
    pub handshake_timeout: Option<Duration>,
    pub settings: Settings,
    pub limits: ProxyLimits,
    pub resume_logs: bool,
    pub guards: Arc<Guards>,
}

impl ProxyConfig {
    pub fn new(upstream: SocketAddr) -> Self {
        Self {
            upstream,
            upstream_mark: None,
            handshake_timeout: Some(KUBELET_TIMEOUT),
            settings: Settings::default(),
            limits: ProxyLimits::default(),
            resume_logs: true,
            guards: Arc::new(Guards::start(false, Pacing::AsFallback)),
        }
    }
}

/// Sessions count towards none of these limits, so that the kubelet's health and metrics outlast a flood of them.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct ProxyLimits {
    /// Client connections that are not sessions; past it, the oldest that has not authenticated is closed
    #[arg(long = "max-connections", env = "HANGUP_MAX_CONNECTIONS", value_name = "N", value_parser = count(1, MAX_COUNT))]
    #[arg(default_value_t = ProxyLimits::default().connections)]
    pub connections: usize,
    /// Plain requests in flight, `logs -f` among them; past it, 503
    #[arg(long = "max-requests", env = "HANGUP_MAX_REQUESTS", value_name = "N", value_parser = count(1, MAX_COUNT))]
    #[arg(default_value_t = ProxyLimits::default().requests)]
    pub requests: usize,
    /// Bytes in one request's head; past it, 431
    #[arg(long = "max-header-bytes", env = "HANGUP_MAX_HEADER_BYTES", value_name = "N", value_parser = count(1024, 1 << 30))]
    #[arg(default_value_t = ProxyLimits::default().header_bytes)]
    pub header_bytes: usize,
    /// Streams on one HTTP/2 connection
    #[arg(long = "max-http2-streams", env = "HANGUP_MAX_HTTP2_STREAMS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(default_value_t = ProxyLimits::default().http2_streams)]
    pub http2_streams: u32,
    /// Streams that an HTTP/2 client may reset before we have read them; past it, its connection ends
    #[arg(long = "max-http2-resets", env = "HANGUP_MAX_HTTP2_RESETS", value_name = "N", value_parser = count(1, MAX_COUNT))]
    #[arg(default_value_t = ProxyLimits::default().http2_resets)]
    pub http2_resets: usize,
}

impl Default for ProxyLimits {
    /// The header size and the stream count are the kubelet's own.
    fn default() -> Self {
        Self {
            connections: 4096,
            requests: 8192,
            header_bytes: 1 << 20,
            http2_streams: 250,
            http2_resets: 250,
        }
    }
}

pub struct Proxy {
    settings: Arc<Settings>,
    handshake_timeout: Option<Duration>,
    limits: ProxyLimits,
    identity: Arc<Store>,
    registry: Arc<Registry>,
    guards: Arc<Guards>,
    upstream: Upstream,
    pool: Pool,
    connections: Arc<Capacity>,
    requests: Arc<Semaphore>,
    /// Requests that await the kubelet's answer, on connections that have no `Proof`.
    unproven_requests: Arc<Capacity>,
    redirected: bool,
    resume_logs: bool,
    /// The kubelet is known to write no timestamp in the middle of a line.
    stamps_once_a_line: AtomicBool,
    unread_errors: Arc<Semaphore>,
    large_heads: Semaphore,
    tasks: TaskTracker,
    draining: CancellationToken,
    cutting_logs: CancellationToken,
    aborting: CancellationToken,
    bypassed: AtomicBool,
    bypass_changed: Notify,
    authenticated: broadcast::Sender<(SocketAddr, SocketAddr)>,
}

impl Proxy {
    pub fn new(config: ProxyConfig, identity: Arc<Store>, registry: Arc<Registry>) -> Arc<Self> {
        Arc::new(Self {
            upstream: Upstream::new(&config, identity.clone()),
            pool: Pool::default(),
            settings: Arc::new(config.settings),
            handshake_timeout: config.handshake_timeout,
            limits: config.limits,
            identity,
            registry,
            guards: config.guards,
            connections: Capacity::new(config.limits.connections),
            requests: Arc::new(Semaphore::new(config.limits.requests)),
            unproven_requests: Capacity::new(config.limits.requests),
            redirected: config.upstream_mark.is_some(),
            resume_logs: config.resume_logs,
            stamps_once_a_line: AtomicBool::new(false),
            unread_errors: Arc::new(Semaphore::new(UNREAD_ERRORS)),
            large_heads: Semaphore::new(LARGE_HEADS),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            cutting_logs: CancellationToken::new(),
            aborting: CancellationToken::new(),
            bypassed: AtomicBool::new(false),
            bypass_changed: Notify::new(),
            authenticated: broadcast::Sender::new(UNREAD_CALLERS),
        })
    }

    /// Accepts connections until [`Proxy::drain`] is called.
    pub async fn serve(self: Arc<Self>, listener: std::net::TcpListener) -> io::Result<()> {
        let _running = self.tasks.token();
        let own_port = listener.local_addr()?.port();
        let listener = Listener::new(listener, self.settings.dead_peer)?;
        let mut sweep = tokio::time::interval(pool::SWEEP_INTERVAL);
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((socket, peer)) => self.take(socket, peer, own_port),
                    Err(error) => {
                        catalog::CONNECTION_ERRORS.counter(["accept"]).increment(1);
                        tracing::debug!(%error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_BACKOFF).await;
                    }
                },
                _ = sweep.tick() => self.pool.sweep(),
                () = self.draining.cancelled() => break,
            }
        }
        // Closing the listener would reset the connections that the kernel has already accepted.
        while let Ok((socket, peer)) = listener.accept_queued() {
            self.take(socket, peer, own_port);
        }
        Ok(())
    }

    /// Stops accepting and waits for what is open, until `deadline` completes. Then it fails the rest.
    pub async fn drain(&self, deadline: impl Future<Output = ()>) {
        self.draining.cancel();
        self.tasks.close();
        let done = || async {
            self.tasks.wait().await;
            self.registry.idle().await;
        };
        tokio::select! {
            () = done() => return,
            () = deadline => {}
        }
        // A followed log needs its connection for its last line.
        let has_logs = !self.registry.logs().is_empty();
        self.cutting_logs.cancel();
        if has_logs {
            let _ = tokio::time::timeout(FINAL_STATUS_TIME, self.tasks.wait()).await;
        }
        self.aborting.cancel();
        // Once the connections are gone, no new session can start and escape the shutdown.
        self.tasks.wait().await;
        let sessions = self.registry.end(Reason::Shutdown, |_, _| true).len();
        tracing::warn!(sessions, "the drain is over; failing what is left");
        let _ = tokio::time::timeout(FINAL_STATUS_TIME, done()).await;
    }

    /// Whether traffic sent to us would work: the kubelet answers with our certificate and trusts the node's CA.
    pub async fn check_upstream(&self) -> Result<(), String> {
        self.upstream.check().await
    }

    /// While new connections go straight to the kubelet, kept-alive ones are sent there too.
    pub fn set_bypassed(&self, bypassed: bool) {
        self.bypassed.store(bypassed, Ordering::Relaxed);
        self.bypass_changed.notify_waiters();
    }

    /// Completes when a drain has waited long enough for a connection to begin its request.
    async fn drain_outwaited(&self) {
        self.draining.cancelled().await;
        tokio::time::sleep(UNWANTED_HANDSHAKE).await;
    }

    /// The caller's address and ours, for each new connection with a trusted certificate.
    pub fn authenticated(&self) -> broadcast::Receiver<(SocketAddr, SocketAddr)> {
        self.authenticated.subscribe()
    }

    /// Whether a connection should close once it has been answered.
    fn sends_clients_away(&self) -> bool {
        self.draining.is_cancelled() || self.bypassed.load(Ordering::Relaxed)
    }

    fn take(self: &Arc<Self>, socket: Socket, peer: SocketAddr, own_port: u16) {
        // A firewall that guards the kubelet's port knows nothing of ours.
        if self.redirected && socket.local_address().is_none_or(|local| local.port() == own_port) {
            socket.reset_on_close();
            return catalog::CONNECTION_ERRORS.counter(["direct"]).increment(1);
        }
        if self.redirected {
            // Only the listener needs to be transparent. Rules for other proxies' sockets now pass this one by.
            let _ = socket.raw().set_ip_transparent_v4(false);
        }
        let (proxy, slot) = (self.clone(), self.connections.take());
        let shed = slot.shed();
        self.tasks.spawn(async move {
            let _relying = proxy.identity.tenure.rely();
            tokio::select! {
                biased;
                () = proxy.aborting.cancelled() => {}
                () = shed => catalog::CONNECTION_ERRORS.counter(["overload"]).increment(1),
                () = connection::serve(&proxy, socket, peer, slot) => {}
            }
        });
    }

    /// Sets the gauges that are sampled at each scrape.
    pub fn publish(&self) {
        catalog::CONNECTIONS.gauge([]).set(self.connections.in_use() as f64);
        self.registry.publish();
    }
}

/// Awaits `future` for `timeout` at most, where there is one.
async fn within<T>(timeout: Option<Duration>, future: impl Future<Output = T>) -> Option<T> {
    match timeout {
        Some(timeout) => tokio::time::timeout(timeout, future).await.ok(),
        None => Some(future.await),
    }
}
