//! One upgrade request on a connection of its own, to the kubelet or to the runtime.
//!
//! No byte of the client's follows the request unless the answer is a 101 for the protocol that was asked for.

use bytes::Bytes;
use http::{Request, Response, StatusCode, request};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

use super::body::{Body, ProxyError};
use super::raw_target::TargetRestorer;
use super::upstream::HTTP1;
use super::{Proxy, head};
use crate::identity::Identity;
use crate::model::{Guard, Kind, Protocol, Refusal};
use crate::net::Socket;
use crate::session::SocketLeg;
use crate::wire::dialect::Dialect;

#[derive(Clone)]
pub struct Upgrade {
    pub kind: Kind,
    /// What `head` asks for.
    pub protocol: Protocol,
    pub head: request::Parts,
    pub body: Bytes,
}

/// The upstream's answer. Dropping a `Reply` closes the connection that it came on.
pub enum Reply {
    Switched { response: Response<()>, dialect: Dialect, upstream: Box<SocketLeg>, guard: Guard },
    Declined(Response<Body>),
}

pub fn unasked() -> ProxyError {
    ProxyError::new(Refusal::BadUpgrade, "the kubelet switched to a protocol that was not asked for")
}

impl Upgrade {
    pub async fn send_to_kubelet(self, proxy: &Proxy, identity: &Identity) -> Result<Reply, ProxyError> {
        let stream = TargetRestorer::new(proxy.upstream.connect(&identity.tls, &[HTTP1]).await?, &self.head);
        self.send(stream, |stream, early| {
            let (socket, tls) = stream.inner.into_inner();
            (SocketLeg::tls(socket, tls, early), proxy.guards.of_relayed())
        })
        .await
    }

    pub async fn send_to_runtime(self, socket: Socket) -> Result<Reply, ProxyError> {
        self.send(socket, |socket, early| (SocketLeg::plain(socket, early), Guard::Takeover)).await
    }

    /// After a 101, `into_leg` gets the stream back, with the bytes that were read behind the head.
    async fn send<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        self,
        stream: S,
        into_leg: impl FnOnce(S, Vec<u8>) -> (SocketLeg, Guard),
    ) -> Result<Reply, ProxyError> {
        let Self { kind, protocol, head, body } = self;
        let failed = |error: hyper::Error| ProxyError::unreachable(&error);
        let mut builder = http1::Builder::new();
        let (mut sender, connection) =
            builder.title_case_headers(true).handshake(TokioIo::new(stream)).await.map_err(failed)?;
        let connection = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
        let mut response =
            sender.send_request(Request::from_parts(head, Body::from(body))).await.map_err(failed)?;

        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(Reply::Declined(response.map(|body| Body::relaying(body).holding(connection))));
        }
        if head::upgrade_protocol(response.headers()) != Some(protocol) {
            return Err(unasked());
        }
        let upgraded = hyper::upgrade::on(&mut response).await.map_err(failed)?;
        let parts = upgraded
            .downcast::<TokioIo<S>>()
            .map_err(|_| ProxyError::new(Refusal::Internal, "lost the upgraded connection"))?;
        let dialect = match head::subprotocol(protocol, response.headers()) {
            Some(name) => Dialect::negotiated(kind, protocol == Protocol::WebSocket, name),
            None => Dialect::unknown(protocol),
        };
        let (upstream, guard) = into_leg(parts.io.into_inner(), parts.read_buf.to_vec());
        Ok(Reply::Switched { response: response.map(drop), dialect, upstream: Box::new(upstream), guard })
    }
}
