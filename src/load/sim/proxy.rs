//! The real proxy, in this process, in front of a simulated kubelet.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::{ANY_PORT, IDLE_TIMEOUT, Pki, Tasks, bind};
use crate::identity::{Pem, Store};
use crate::proxy::{Proxy, ProxyConfig};
use crate::session::{Idle, Limits, Registry, Settings};
use crate::takeover::Guards;
use crate::telemetry::Audit;

/// Starts the proxy with deadlines of seconds, and returns its address and its sessions.
pub fn start(
    kubelet: SocketAddr,
    pki: &Pki,
    guards: Arc<Guards>,
    tasks: &Tasks,
) -> Result<(SocketAddr, Arc<Registry>)> {
    let seconds = |count| Some(Duration::from_secs(count));
    let defaults = Settings::default();
    let settings = Settings {
        upgrade: seconds(8),
        dead_peer: seconds(2),
        half_close: seconds(2),
        blind_stall: seconds(2),
        // Only for terminals, so that it cannot be what ends the other scenarios' sessions.
        idle: Idle { tty: Some(IDLE_TIMEOUT), ..defaults.idle },
        ..defaults
    };
    let identity = Store::from_pem(&Pem {
        tls_cert: pki.kubelet.certificate.clone().into(),
        tls_key: pki.kubelet.key.clone().into(),
        client_ca: pki.ca.clone().into(),
        node_ca_cert: pki.node_ca.certificate.clone().into(),
        node_ca_key: pki.node_ca.key.clone().into(),
    })?;
    let registry = Registry::new(Limits::default(), Audit::default());
    let config = ProxyConfig { settings, guards, ..ProxyConfig::new(kubelet) };
    let proxy = Proxy::new(config, Arc::new(identity), registry.clone());
    let listener = bind(ANY_PORT, None)?.into_std()?;
    let address = listener.local_addr()?;
    tasks.spawn(async move { Ok(proxy.serve(listener).await?) });
    Ok((address, registry))
}
