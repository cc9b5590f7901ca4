//! All that the daemon is told at its start.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::identity::Tls12Suites;
use crate::session::{self, Settings};
use crate::setup::Sources;
use crate::takeover::Pacing;
use crate::telemetry::log;
use crate::{audit, proxy};

pub struct Config {
    pub listen: SocketAddr,
    /// `None` takes the address from the kubelet's settings.
    pub upstream: Option<SocketAddr>,
    pub redirect: bool,
    /// `None` tries the default address, and goes without metrics if that is taken.
    pub metrics_listen: Option<SocketAddr>,
    /// `None` tries the default path, and goes without an admin socket if that is forbidden.
    pub admin_socket: Option<PathBuf>,
    pub threads: usize,
    /// `None` waits for as long as any session lasts.
    pub drain_timeout: Option<Duration>,
    pub certificates: Sources,
    pub trust: TrustMode,
    /// The TLS versions and cipher suites that callers may be offered.
    pub tls: Tls12Suites,
    pub handshake_timeout: Option<Duration>,
    pub settings: Settings,
    pub takeover: bool,
    pub pacing: Pacing,
    pub policy_file: Option<PathBuf>,
    pub proxy_limits: proxy::ProxyLimits,
    pub session_limits: session::Limits,
    pub log_format: log::LogFormat,
    pub log_level: tracing::Level,
    /// A file, `-` for stdout, or `off`.
    pub audit_log: PathBuf,
    pub audit_commands: bool,
    /// Whether the kubelet's stranded sockets are swept.
    pub backstop: bool,
    /// Where the kubelet and its runtime are.
    pub node: audit::AuditConfig,
    pub node_audit_interval: Option<Duration>,
}

/// How the kubelet comes to trust us.
pub enum TrustMode {
    /// The flags name the files, or `hangup setup` has run.
    Prepared,
    /// The same, or `hangup setup` may yet run.
    AwaitSetup,
    Auto {
        vouched: Option<PathBuf>,
    },
}
