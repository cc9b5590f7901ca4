//! One client connection, from its accept until it closes or becomes a session.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use rustls::pki_types::UnixTime;
use tokio::sync::SemaphorePermit;
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::capacity::{CapacitySlot, Proof};
use super::client::{Accepted, Client, ConnectionActivity, Disconnect, IDLE_TIMEOUT};
use super::raw_target::TargetExtractor;
use super::upstream::HTTP2;
use super::{Proxy, SMALL_HEAD, forward, within};
use crate::identity::Presented;
use crate::model::Refusal;
use crate::net::Socket;
use crate::session::SocketLeg;
use crate::telemetry::catalog;

/// How long a client that is still sending gets to read our last answer before our close draws a RST.
const LINGER: Duration = Duration::from_secs(2);
const DRAINING_TICK: Duration = Duration::from_millis(100);
/// hyper's default of 100 is below what the kubelet takes; the size limit bounds them anyway.
const MAX_HEADERS: usize = 256;
/// hyper panics below this.
const MIN_BUFFER: usize = 8192;
/// For each HTTP/2 stream, in each direction.
const STREAM_BUFFER: u32 = 128 << 10;

type Transport = TokioIo<TargetExtractor<TlsStream<Socket>>>;

pub async fn serve(proxy: &Arc<Proxy>, socket: Socket, peer: SocketAddr, slot: CapacitySlot) {
    let accepted = tokio::select! {
        accepted = within(proxy.handshake_timeout, Box::pin(accept_tls(proxy, socket, peer, slot))) => accepted,
        () = proxy.drain_outwaited() => None,
    };
    let (client, transport, _large_head) = match accepted {
        Some(Ok(accepted)) => accepted,
        Some(Err(error)) => return failed(peer, "tls", &error),
        None => return failed(peer, "handshake_timeout", &"no request"),
    };
    let orderly = match client.multiplexed {
        true => Box::pin(serve_http2(proxy, &client, transport)).await,
        false => Box::pin(serve_http1(proxy, &client, transport)).await,
    };
    match client.take_accepted() {
        Some(accepted) => start_session(proxy, *accepted).await,
        None if orderly => linger(client.socket.clone()).await,
        None => client.socket.reset_on_close(),
    }
}

/// Completes TLS, and settles what this caller is allowed.
async fn accept_tls(
    proxy: &Proxy,
    socket: Socket,
    peer: SocketAddr,
    slot: CapacitySlot,
) -> io::Result<(Arc<Client>, Transport, Option<SemaphorePermit<'_>>)> {
    let started = Instant::now();
    let acceptor = TlsAcceptor::from(proxy.identity.server_config());
    let stream = acceptor.accept(socket.clone()).await?;
    let tls = stream.get_ref().1;
    let (presented, multiplexed) =
        (Presented::new(tls.peer_certificates()), tls.alpn_protocol() == Some(HTTP2));

    let verified = proxy
        .identity
        .identify(&presented, UnixTime::now())
        .is_ok_and(|identity| identity.caller.name().is_some());
    if verified {
        slot.prove(Proof::Certificate);
        // Without --redirect nobody listens.
        let _ = socket.local_address().map(|local| proxy.authenticated.send((peer, local)));
    }
    let large_head = if verified { None } else { proxy.large_heads.try_acquire().ok() };
    let header_bytes =
        proxy.limits.header_bytes.min(if verified || large_head.is_some() { usize::MAX } else { SMALL_HEAD });
    let stream = TargetExtractor::new(stream, multiplexed, header_bytes);
    let (activity, accepted) = (ConnectionActivity::since(started).into(), None.into());
    let client = Client {
        peer,
        presented,
        slot,
        multiplexed,
        header_bytes,
        socket,
        activity,
        accepted,
        unread_logs: Arc::default(),
    };
    Ok((Arc::new(client), TokioIo::new(stream), large_head))
}

async fn serve_http1(proxy: &Arc<Proxy>, client: &Arc<Client>, transport: Transport) -> bool {
    let header_bytes = client.header_bytes;
    let connection = http1::Builder::new()
        .title_case_headers(true)
        .auto_date_header(false)
        .max_headers(MAX_HEADERS)
        .max_header_size(header_bytes)
        .max_buf_size(header_bytes.max(MIN_BUFFER))
        .serve_connection(
            transport,
            TowerToHyperService::new(forward::service(proxy.clone(), client.clone())),
        )
        .with_upgrades();
    supervise(proxy, client, connection, http1::UpgradeableConnection::graceful_shutdown).await
}

async fn serve_http2(proxy: &Arc<Proxy>, client: &Arc<Client>, transport: Transport) -> bool {
    let connection = http2::Builder::new(TokioExecutor::new())
        .auto_date_header(false)
        .max_concurrent_streams(proxy.limits.http2_streams)
        .max_pending_accept_reset_streams(proxy.limits.http2_resets)
        .max_header_list_size(client.header_bytes.try_into().unwrap_or(u32::MAX))
        .initial_stream_window_size(STREAM_BUFFER)
        .max_send_buf_size(STREAM_BUFFER as usize)
        .serve_connection(
            transport,
            TowerToHyperService::new(forward::service(proxy.clone(), client.clone())),
        );
    supervise(proxy, client, connection, http2::Connection::graceful_shutdown).await
}

/// Drives an HTTP connection under its deadlines. Returns whether to close with a FIN, and not a RST.
async fn supervise<C: Future<Output = hyper::Result<()>>>(
    proxy: &Proxy,
    client: &Client,
    connection: C,
    retire: impl Fn(Pin<&mut C>),
) -> bool {
    let mut connection = pin!(connection);
    let shortest = [proxy.handshake_timeout, proxy.settings.dead_peer].into_iter().flatten().min();
    let tick =
        (shortest.unwrap_or(IDLE_TIMEOUT) / 4).clamp(Duration::from_millis(10), Duration::from_secs(5));
    let mut retiring = false;
    loop {
        let (draining, bypass_changed) = (proxy.draining.is_cancelled(), proxy.bypass_changed.notified());
        let leaving = draining || (proxy.sends_clients_away() && !retiring);
        tokio::select! {
            biased;
            result = connection.as_mut() => {
                if let Err(error) = result {
                    if error.is_parse_too_large() {
                        catalog::REFUSALS.counter([Refusal::HeadersTooLarge.label()]).increment(1);
                    }
                    failed(client.peer, "http", &error);
                }
                return true;
            }
            () = tokio::time::sleep(if leaving { DRAINING_TICK } else { tick }) => {}
            () = bypass_changed => {}
            () = proxy.draining.cancelled(), if !draining => {}
        }
        match client.judge(proxy) {
            Some(Disconnect::Drop(cause)) => {
                failed(client.peer, cause, &"a deadline passed");
                return false;
            }
            Some(Disconnect::Retire) if !std::mem::replace(&mut retiring, true) => {
                retire(connection.as_mut())
            }
            Some(Disconnect::Retire) | None => {}
        }
    }
}

async fn start_session(proxy: &Proxy, accepted: Accepted) {
    let Accepted { client, upstream, session } = accepted;
    let Ok(Ok(parts)) = client.await.map(|upgraded| upgraded.downcast::<Transport>()) else { return };
    let (stream, early) = parts.io.into_inner().into_parts(&parts.read_buf);
    let (socket, tls) = stream.into_inner();
    // The session gets its own task, so that this task's HTTP state is freed.
    tokio::spawn(session.run((SocketLeg::tls(socket, tls, early), upstream), proxy.settings.clone()));
}

async fn linger(mut socket: Socket) {
    if socket.raw().shutdown(Shutdown::Write).is_ok() {
        let _ = tokio::time::timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
    }
}

/// Anyone can cause a connection error, so it is counted, and logged only at debug level.
fn failed(peer: SocketAddr, cause: &'static str, error: &dyn std::fmt::Display) {
    catalog::CONNECTION_ERRORS.counter([cause]).increment(1);
    tracing::debug!(%peer, cause, error = ?error.to_string(), "a connection failed");
}
