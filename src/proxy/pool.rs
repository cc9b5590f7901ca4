//! Connections to the kubelet for plain requests, each tied for life to one identity.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response, Version, request};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::Instant;

use super::body::{Body, ProxyError};
use super::head;
use super::raw_target::{TargetRestorer, target};
use super::upstream::{HTTP1, HTTP2, Upstream};
use crate::identity::Identity;
use crate::model::lock;

pub const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// The kubelet closes idle connections after 90 s, and we must not race it.
const MAX_IDLE_TIME: Duration = Duration::from_secs(60);
const MAX_IDLE_CONNECTIONS: usize = 64;
/// Below the kubelet's 250, past which requests would queue behind stalled ones.
const MAX_STREAMS: usize = 100;
/// What one stalled reader can make us hold. The connection has room for all of its streams to stall.
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * (MAX_STREAMS as u32 + 1);
/// hyper queues up to 16 reads of this size for a stalled client.
const MAX_READ_BUFFER: usize = 32 << 10;

#[derive(Default)]
pub struct Pool {
    connections: Mutex<Vec<Arc<PooledConnection>>>,
    /// A burst of HTTP/2 requests shares one new connection instead of dialling one each.
    dialling: tokio::sync::Mutex<()>,
}

struct PooledConnection {
    identity: u64,
    sender: Sender,
    idle_since: Mutex<Instant>,
}

enum Sender {
    Http1(Mutex<http1::SendRequest<Body>>),
    Http2(http2::SendRequest<Body>),
}

/// One request's use of a connection. The pool counts leases through the `Arc`.
pub struct PoolLease {
    connection: Arc<PooledConnection>,
    pub reused: bool,
}

impl Pool {
    /// HTTP/2 is used where the client chose it and the kubelet offers it.
    pub async fn lease(
        &self,
        upstream: &Upstream,
        identity: &Identity,
        head: &request::Parts,
        multiplexed: bool,
    ) -> Result<PoolLease, ProxyError> {
        // `TargetRestorer` can rewrite only the first request line on a connection.
        if target::carried(head).is_some() {
            return self.dial(upstream, identity, head, false).await;
        }
        if let Some(lease) = self.reuse(identity, multiplexed) {
            return Ok(lease);
        }
        let _turn = if multiplexed { Some(self.dialling.lock().await) } else { None };
        match self.reuse(identity, multiplexed) {
            Some(lease) => Ok(lease),
            None => self.dial(upstream, identity, head, multiplexed).await,
        }
    }

    /// `head` must be the first request that is sent.
    pub async fn dial(
        &self,
        upstream: &Upstream,
        identity: &Identity,
        head: &request::Parts,
        multiplexed: bool,
    ) -> Result<PoolLease, ProxyError> {
        let protocols: &[&[u8]] = if multiplexed { &[HTTP2, HTTP1] } else { &[HTTP1] };
        let stream = upstream.connect(&identity.tls, protocols).await?;
        let failed = |error: hyper::Error| ProxyError::unreachable(&error);
        // Each connection's task ends once its sender and its last response are dropped.
        let sender = if stream.get_ref().1.alpn_protocol() == Some(HTTP2) {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW);
            let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.map_err(failed)?;
            tokio::spawn(connection);
            Sender::Http2(sender)
        } else {
            let mut builder = http1::Builder::new();
            builder.title_case_headers(true).max_buf_size(MAX_READ_BUFFER);
            let (sender, connection) =
                builder.handshake(TokioIo::new(TargetRestorer::new(stream, head))).await.map_err(failed)?;
            tokio::spawn(connection);
            Sender::Http1(Mutex::new(sender))
        };
        let connection = Arc::new(PooledConnection {
            identity: identity.id,
            sender,
            idle_since: Mutex::new(Instant::now()),
        });
        lock(&self.connections).push(connection.clone());
        self.sweep();
        Ok(PoolLease { connection, reused: false })
    }

    /// Drops connections that are closed or idle for too long, and the oldest beyond the bound.
    pub fn sweep(&self) {
        let mut connections = lock(&self.connections);
        let idle = connections.iter().filter(|connection| leases(connection) == 0).count();
        let mut excess = idle.saturating_sub(MAX_IDLE_CONNECTIONS);
        connections.retain(|connection| {
            let evict = leases(connection) == 0 && (excess > 0 || connection.is_stale());
            excess -= usize::from(evict && excess > 0);
            !evict && !connection.is_closed()
        });
    }

    fn reuse(&self, identity: &Identity, multiplexed: bool) -> Option<PoolLease> {
        let usable = |connection: &&Arc<PooledConnection>| {
            let has_room = || match &connection.sender {
                Sender::Http1(sender) => leases(connection) == 0 && lock(sender).is_ready(),
                Sender::Http2(_) => multiplexed && leases(connection) < MAX_STREAMS,
            };
            let stale = || leases(connection) == 0 && connection.is_stale();
            connection.identity == identity.id && has_room() && !connection.is_closed() && !stale()
        };
        lock(&self.connections)
            .iter()
            .rev()
            .find(usable)
            .map(|found| PoolLease { connection: found.clone(), reused: true })
    }
}

fn leases(connection: &Arc<PooledConnection>) -> usize {
    Arc::strong_count(connection) - 1
}

impl PooledConnection {
    fn is_stale(&self) -> bool {
        lock(&self.idle_since).elapsed() > MAX_IDLE_TIME
    }

    fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => lock(sender).is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }
}

impl PoolLease {
    pub async fn send(&self, mut head: request::Parts, body: Body) -> hyper::Result<Response<Incoming>> {
        match &self.connection.sender {
            Sender::Http1(sender) => {
                head::address(&mut head, Version::HTTP_11);
                let response = lock(sender).send_request(Request::from_parts(head, body));
                response.await
            }
            Sender::Http2(sender) => {
                head::address(&mut head, Version::HTTP_2);
                sender.clone().send_request(Request::from_parts(head, body)).await
            }
        }
    }
}

impl Drop for PoolLease {
    fn drop(&mut self) {
        *lock(&self.connection.idle_since) = Instant::now();
    }
}
