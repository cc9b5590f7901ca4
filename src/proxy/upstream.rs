//! Dials the kubelet.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustls::ClientConfig;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Config;
use super::body::Refused;
use crate::identity::Store;
use crate::model::Refusal;
use crate::net::Socket;

pub const HTTP1: &[u8] = b"http/1.1";
pub const HTTP2: &[u8] = b"h2";
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Upstream {
    pub address: SocketAddr,
    mark: Option<u32>,
    dead_peer: Option<Duration>,
    identity: Arc<Store>,
    /// Whether the kubelet has refused a stand-in since the last check.
    doubted: AtomicBool,
}

impl Upstream {
    pub fn new(config: &Config, identity: Arc<Store>) -> Self {
        Self {
            address: config.upstream,
            mark: config.upstream_mark,
            dead_peer: config.policy.dead_peer,
            identity,
            doubted: AtomicBool::new(false),
        }
    }

    /// Notes that the kubelet answered a stand-in certificate with a 401.
    pub fn doubt(&self) {
        self.doubted.store(true, Ordering::Relaxed);
    }

    pub async fn connect(
        &self,
        tls: &Arc<ClientConfig>,
        protocols: &[&[u8]],
    ) -> Result<TlsStream<Socket>, Refused> {
        let mut result = self.handshake(tls, protocols).await;
        if result.as_ref().is_err_and(is_unknown_certificate) {
            // The kubelet may have rotated its certificate since we last looked.
            self.identity.reload();
            result = self.handshake(tls, protocols).await;
        }
        result.map_err(|error| match is_unknown_certificate(&error) {
            true => Refused::new(
                Refusal::KubeletUnreachable,
                "the server at --upstream does not have the certificate of --tls-cert",
            ),
            false => Refused::unreachable(&error),
        })
    }

    pub async fn check(&self) -> Result<(), String> {
        let (tls, hints) = self.identity.probe().map_err(|error| error.to_string())?;
        let connected = tokio::time::timeout(CHECK_TIMEOUT, self.connect(&tls, &[HTTP1])).await;
        connected.map_err(|_| "the kubelet does not answer")?.map_err(|refused| refused.to_string())?;
        if hints.node_ca_missing() {
            return Err("the kubelet does not trust --node-ca-cert; see `hangup setup`".into());
        }
        Ok(())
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
