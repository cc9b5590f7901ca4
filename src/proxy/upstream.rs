//! Dials the kubelet.

mod check;
mod schedule;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::ProxyConfig;
use super::body::ProxyError;
use crate::identity::Store;
use crate::model::Refusal;
use crate::net::Socket;

pub const HTTP1: &[u8] = b"http/1.1";
pub const HTTP2: &[u8] = b"h2";

pub struct Upstream {
    pub address: SocketAddr,
    mark: Option<u32>,
    dead_peer: Option<Duration>,
    identity: Arc<Store>,
    /// Held while the certificate files are read, so that a burst of requests takes one thread.
    reloading: tokio::sync::Mutex<()>,
    checks: check::Checks,
}

impl Upstream {
    pub fn new(config: &ProxyConfig, identity: Arc<Store>) -> Self {
        Self {
            address: config.upstream,
            mark: config.upstream_mark,
            dead_peer: config.settings.dead_peer,
            identity,
            reloading: tokio::sync::Mutex::default(),
            checks: check::Checks::default(),
        }
    }

    pub async fn connect(
        &self,
        tls: &Arc<ClientConfig>,
        protocols: &[&[u8]],
    ) -> Result<TlsStream<Socket>, ProxyError> {
        let mut result = self.handshake(tls, protocols).await;
        if result.as_ref().is_err_and(is_unknown_certificate) {
            // The kubelet may have rotated its certificate since we last looked.
            self.reload().await;
            result = self.handshake(tls, protocols).await;
        }
        let explain = |error| match is_unknown_certificate(&error) {
            true => ProxyError::new(
                Refusal::KubeletUnreachable,
                "the server at --upstream does not have the certificate of --tls-cert",
            ),
            false => ProxyError::unreachable(&error),
        };
        result.map_err(explain).map_err(ProxyError::while_dialing)
    }

    /// Reads the certificate files on a thread that may block.
    async fn reload(&self) {
        let (_turn, identity) = (self.reloading.lock().await, self.identity.clone());
        // A panic there has been logged.
        let _ = tokio::task::spawn_blocking(move || identity.reload()).await;
    }

    async fn handshake(&self, tls: &Arc<ClientConfig>, protocols: &[&[u8]]) -> io::Result<TlsStream<Socket>> {
        let socket = Socket::connect(self.address, self.dead_peer, self.mark).await?;
        let protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        TlsConnector::from(tls.clone()).with_alpn(protocols).connect(self.address.ip().into(), socket).await
    }
}

fn is_unknown_certificate(error: &io::Error) -> bool {
    matches!(
        error.get_ref().and_then(|inner| inner.downcast_ref()),
        Some(rustls::Error::InvalidCertificate(_))
    )
}
