//! A kubelet that does nothing by itself: it hands each caller's request to the test.

use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Mutex, mpsc};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::connection::RECEIVE_BUFFER;
use super::http::{Incoming, Outgoing, header_lines};
use super::pki::{provider, roots};
use super::{Authority, Connection, Credential, Head, Pki, Version, patiently};

/// Go's default.
const MAX_STREAMS: u32 = 250;

pub struct Kubelet {
    pub address: SocketAddr,
    version: Version,
    settings: Arc<ArcSwap<Settings>>,
    requests: Mutex<mpsc::UnboundedReceiver<Request>>,
    _accepting: AbortOnDropHandle<()>,
}

struct Settings {
    tls: Arc<ServerConfig>,
    verifier: Arc<dyn ClientCertVerifier>,
}

/// What the requests of one connection share.
#[derive(Clone)]
pub struct Origin {
    /// Counts up from 0.
    pub connection: usize,
    pub certificate: Option<CertificateDer<'static>>,
    verifier: Arc<dyn ClientCertVerifier>,
    requests: mpsc::UnboundedSender<Request>,
}

pub struct Request {
    pub head: Head,
    pub origin: Origin,
    pub body: Incoming,
    responder: Responder,
}

enum Responder {
    Http1(Arc<Connection>),
    Http2(h2::server::SendResponse<Bytes>),
}

impl Kubelet {
    /// `version` is the highest that it offers.
    pub fn start(pki: &Pki, version: Version) -> Self {
        // Tests side by side hold more sockets than the usual soft limit of 1024.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(RECEIVE_BUFFER).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(1024).unwrap();
        let settings = Settings::new(&pki.serving, &[&pki.cluster, &pki.node], version);
        let settings = Arc::new(ArcSwap::from_pointee(settings));
        let (sender, requests) = mpsc::unbounded_channel();
        Self {
            address: listener.local_addr().unwrap(),
            version,
            _accepting: AbortOnDropHandle::new(tokio::spawn(accept(listener, settings.clone(), sender))),
            settings,
            requests: Mutex::new(requests),
        }
    }

    /// For connections from now on.
    pub fn reconfigure(&self, serving: &Credential, trusted: &[&Authority]) {
        self.settings.store(Arc::new(Settings::new(serving, trusted, self.version)));
    }

    pub async fn request(&self) -> Request {
        patiently("a request at the kubelet", async { self.requests.lock().await.recv().await.unwrap() })
            .await
    }
}

impl Settings {
    fn new(serving: &Credential, trusted: &[&Authority], version: Version) -> Self {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots(trusted), provider()).build().unwrap();
        let mut tls = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(Arc::new(JudgedLater(verifier.clone())))
            .with_single_cert(vec![serving.der.clone()], serving.key())
            .unwrap();
        if version == Version::Http2 {
            tls.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        }
        Self { tls: Arc::new(tls), verifier }
    }
}

async fn accept(
    listener: TcpListener,
    settings: Arc<ArcSwap<Settings>>,
    requests: mpsc::UnboundedSender<Request>,
) {
    for connection in 0.. {
        let (stream, _) = listener.accept().await.unwrap();
        let Settings { tls, verifier } = &**settings.load();
        let origin =
            Origin { connection, certificate: None, verifier: verifier.clone(), requests: requests.clone() };
        tokio::spawn(serve(stream, tls.clone(), origin));
    }
}

async fn serve(stream: TcpStream, tls: Arc<ServerConfig>, mut origin: Origin) -> Option<()> {
    let stream = TlsAcceptor::from(tls).accept(stream).await.ok()?;
    origin.certificate = stream.get_ref().1.peer_certificates().map(|chain| chain[0].clone());
    if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
        return next_request(Arc::new(Connection::new(stream.into())), origin).await;
    }
    let mut builder = h2::server::Builder::new();
    builder.max_concurrent_streams(MAX_STREAMS).max_pending_accept_reset_streams(usize::MAX);
    let mut connection = builder.handshake(stream).await.ok()?;
    loop {
        let (request, responder) = connection.accept().await?.ok()?;
        let line = format!("{} {} HTTP/2", request.method(), request.uri().path_and_query()?);
        let (head, body) = (Head::new(line, request.headers()), Incoming::Http2(request.into_body()));
        let request = Request { head, origin: origin.clone(), body, responder: Responder::Http2(responder) };
        origin.requests.send(request).ok()?;
    }
}

async fn next_request(connection: Arc<Connection>, origin: Origin) -> Option<()> {
    let head = connection.read_head().await.ok()?;
    let body = Incoming::after(&head, connection.clone());
    let request = Request { head, origin, body, responder: Responder::Http1(connection) };
    if request.head.all("user-agent") != ["hangup"] {
        return request.origin.requests.clone().send(request).ok();
    }
    // hangup's own checks, of the kubelet's age and of trust. It may hang up at any moment.
    let status = match (request.head.target(), request.caller().as_str()) {
        ("/metrics/slis", "CN=of-an-old-kubelet, O=testers") => 404,
        ("/metrics/slis", _) => 200,
        (_, "CN=hangup:trust-check") => 403,
        _ => 401,
    };
    request.hijack().try_write(format!("HTTP/1.1 {status} X\r\n\r\n").as_bytes()).await.ok()
}

impl Request {
    /// The certificate's subject if it verifies now, or else `untrusted` or `anonymous`.
    pub fn caller(&self) -> String {
        let Some(der) = &self.origin.certificate else { return "anonymous".into() };
        match self.origin.verifier.verify_client_cert(der, &[], UnixTime::now()) {
            Ok(_) => X509Certificate::from_der(der).unwrap().1.subject().to_string(),
            Err(_) => "untrusted".into(),
        }
    }

    /// Answers in full, and keeps the connection for another request.
    pub async fn answer(self, status: u16, body: impl AsRef<[u8]>) {
        self.answer_with(status, &[], body.as_ref()).await;
    }

    pub async fn answer_with(self, status: u16, headers: &[(&str, &str)], body: &[u8]) {
        let origin = self.origin.clone();
        let mut outgoing = self.stream_with(status, headers).await;
        // hangup may close the connection as soon as it has read the status.
        if !body.is_empty() && outgoing.try_send(body).await.is_err() {
            return;
        }
        if outgoing.try_send(b"").await.is_err() {
            return;
        }
        if let Outgoing::Chunked(connection) = outgoing {
            tokio::spawn(next_request(connection, origin));
        }
    }

    /// Sends the head of a 200.
    pub async fn stream(self) -> Outgoing {
        self.stream_with(200, &[]).await
    }

    async fn stream_with(self, status: u16, headers: &[(&str, &str)]) -> Outgoing {
        match self.responder {
            Responder::Http1(connection) => {
                let lines = header_lines(headers);
                connection
                    .write(format!("HTTP/1.1 {status} X\r\n{lines}Transfer-Encoding: chunked\r\n\r\n"))
                    .await;
                Outgoing::Chunked(connection)
            }
            Responder::Http2(mut responder) => {
                let response = http::Response::builder().status(status);
                let response =
                    headers.iter().fold(response, |response, (name, value)| response.header(*name, *value));
                Outgoing::Http2(responder.send_response(response.body(()).unwrap(), false).unwrap())
            }
        }
    }

    /// Waits, without answering, until the request is withdrawn.
    pub async fn cancelled(self) {
        match self.responder {
            Responder::Http1(connection) => drop(connection.read_to_end().await),
            Responder::Http2(mut responder) => {
                drop(patiently("a reset", std::future::poll_fn(|cx| responder.poll_reset(cx))).await);
            }
        }
    }

    pub fn hijack(self) -> Connection {
        let Self { responder: Responder::Http1(connection), body, .. } = self else { panic!("not HTTP/1.1") };
        drop(body);
        Arc::into_inner(connection).unwrap()
    }
}

/// Like the kubelet, lets any certificate through the handshake.
#[derive(Debug)]
struct JudgedLater(Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for JudgedLater {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
