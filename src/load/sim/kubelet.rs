//! The simulated kubelet: TLS, client certificates, a few pages and the relay.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::header::HOST;
use http::{HeaderMap, Request, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, split};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::runtime::SimRuntime;
use super::sockets::SocketCounter;
use super::{IDLE_TIMEOUT, Pki, Relay, SimResponse, Tasks, reply};
use crate::identity::PROVIDER;
use crate::load::stream::CHUNK;
use crate::load::stream::http::{HttpReply, exchange};
use crate::model::{duration, lock};
use crate::pem;

/// How long Go's TLS waits to write its close_notify.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// What cAdvisor reports on a busy node.
const SCRAPE_SIZE: usize = 2_000_000;

pub struct SimKubelet {
    pub sockets: SocketCounter,
    tls: TlsAcceptor,
    relay: Relay,
    pub runtime: Arc<SimRuntime>,
    runtime_address: SocketAddr,
    pub tasks: Tasks,
    /// By kind and key exchange, so that a benchmark can check what each proxy asks of us.
    handshakes: Mutex<BTreeMap<String, u64>>,
    scrape: LazyLock<Bytes>,
}

impl SimKubelet {
    pub fn new(
        pki: &Pki,
        relay: Relay,
        runtime: Arc<SimRuntime>,
        runtime_address: SocketAddr,
        tasks: Tasks,
    ) -> Result<Self> {
        Ok(Self {
            sockets: SocketCounter::default(),
            tls: acceptor(pki)?,
            relay,
            runtime,
            runtime_address,
            tasks,
            handshakes: Mutex::default(),
            scrape: LazyLock::new(|| b"#\n".repeat(SCRAPE_SIZE / 2).into()),
        })
    }

    /// The same kubelet, as a new process.
    pub fn successor(&self, pki: &Pki, tasks: Tasks) -> Result<Self> {
        Self::new(pki, self.relay, self.runtime.clone(), self.runtime_address, tasks)
    }

    pub async fn serve(self: Arc<Self>, socket: TcpStream) -> Result<()> {
        self.sockets.adopt(&socket)?;
        let stream = self.tls.accept(BufReader::with_capacity(2 * CHUNK, socket)).await?;
        let tls = stream.get_ref().1;
        if let (Some(kind), Some(group)) = (tls.handshake_kind(), tls.negotiated_key_exchange_group()) {
            *lock(&self.handshakes).entry(format!("{kind:?} {:?}", group.name())).or_default() += 1;
        }
        let known = tls.peer_certificates().is_some();
        let service = service_fn(|request| self.answer(request, known));
        Ok(http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades().await?)
    }

    async fn answer(&self, request: Request<Incoming>, known: bool) -> Result<SimResponse> {
        if !known {
            return Ok(reply(StatusCode::UNAUTHORIZED, "Unauthorized"));
        }
        let page = match request.uri().path() {
            "/healthz" => "ok".into(),
            "/metrics" => {
                format!("# TYPE process_open_fds gauge\nprocess_open_fds {}\n", self.sockets.count())
            }
            "/metrics/cadvisor" => return Ok(reply(StatusCode::OK, self.scrape.clone())),
            "/debug/handshakes" => json!(*lock(&self.handshakes)).to_string(),
            "/configz" => {
                json!({"kubeletconfig": {"streamingConnectionIdleTimeout": duration::format(IDLE_TIMEOUT)}})
                    .to_string()
            }
            "/pods" => json!({"items": [{
                "metadata": {"namespace": "default", "name": "simulated"},
                "spec": {"containers": [{"name": "main"}]},
                "status": {"phase": "Running"},
            }]})
            .to_string(),
            _ if self.relay == Relay::None => return self.runtime.answer(request),
            _ => return self.pass_on(request).await,
        };
        Ok(reply(StatusCode::OK, page))
    }

    async fn pass_on(&self, mut request: Request<Incoming>) -> Result<SimResponse> {
        let client = hyper::upgrade::on(&mut request);
        *request.uri_mut() = self.runtime.tokens.issue(request.uri().clone())?;
        // The caller's `Host` is passed on, and Go writes it first.
        let host = request.headers_mut().remove(HOST).map(|host| (HOST, host));
        let others = std::mem::replace(request.headers_mut(), HeaderMap::from_iter(host));
        request.headers_mut().extend(others);
        let socket = TcpStream::connect(self.runtime_address).await?;
        self.sockets.adopt(&socket)?;
        Ok(match exchange(socket, request.map(drop)).await? {
            HttpReply::Plain(response) => response.map(Full::new),
            HttpReply::Upgraded(response, runtime) => {
                let mode = self.relay;
                self.tasks.spawn(async move { relay(client.await?, runtime, mode).await });
                response.map(|()| Full::default())
            }
        })
    }
}

/// Two blocking copies, as in Kubernetes. While one is stuck writing to the runtime and the other
/// waits for the runtime's output, neither touches the client's socket, so its end goes unseen.
async fn relay(client: Upgraded, runtime: Upgraded, mode: Relay) -> Result<()> {
    let (from_client, mut to_client) = split(TokioIo::new(client));
    let (from_runtime, to_runtime) = split(TokioIo::new(runtime));
    let (up, down) = (copy(from_client, to_runtime), copy(from_runtime, &mut to_client));
    if mode == Relay::Old {
        let _ = tokio::join!(up, down);
    } else {
        tokio::select! {
            ended = up => return Ok(ended?),
            ended = down => ended?,
        }
    }
    Ok(tokio::time::timeout(CLOSE_TIMEOUT, to_client.shutdown()).await??)
}

async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> std::io::Result<()> {
    let mut buffer = Vec::with_capacity(CHUNK);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
    }
    Ok(())
}

fn acceptor(pki: &Pki) -> Result<TlsAcceptor> {
    let mut roots = RootCertStore::empty();
    for root in pem::certificates([&*pki.ca, &pki.node_ca.certificate].concat().as_bytes())? {
        roots.add(root)?;
    }
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots.into(), PROVIDER.clone()).allow_unauthenticated();
    let key = pem::private_key(pki.kubelet.key.as_bytes())?;
    let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier.build()?)
        .with_single_cert(pem::certificates(pki.kubelet.certificate.as_bytes())?, key)?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    // One stateless ticket for each connection, as Go gives.
    config.ticketer = rustls::crypto::aws_lc_rs::Ticketer::new()?;
    config.send_tls13_tickets = 1;
    Ok(Arc::new(config).into())
}
