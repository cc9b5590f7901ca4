//! The flags of `hangup serve`. Each is also a `HANGUP_*` variable.

mod node;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::{BoolishValueParser, RangedU64ValueParser};

use super::certificates::{AutoTrust, Certificates};
use super::values::{OnOff, Timeout, unless_zero};
use super::{AdminSocket, address};
use crate::daemon::{self, TrustMode};
use crate::identity::Tls12Suites;
use crate::model::duration;
use crate::proxy;
use crate::session::{self, Idle, Settings};
use crate::takeover::Pacing;
use crate::telemetry::log;

#[derive(clap::Args)]
#[group(id = "serve")]
pub struct ServeArgs {
    /// Where to accept the kubelet's traffic
    #[arg(long, env = "HANGUP_LISTEN", value_name = "ADDR", default_value = "0.0.0.0:10260", value_parser = address)]
    listen: SocketAddr,
    /// The kubelet [default: as `hangup setup` or --auto-trust found it, else 127.0.0.1:10250]
    #[arg(long, env = "HANGUP_UPSTREAM", value_name = "ADDR", value_parser = address)]
    upstream: Option<SocketAddr>,
    /// While ready, steer the kubelet's new connections to --listen, and refuse direct ones (needs CAP_NET_ADMIN)
    #[arg(long, env = "HANGUP_REDIRECT", value_parser = BoolishValueParser::new())]
    redirect: bool,
    /// Where to serve /metrics, /healthz, /readyz and /rolloutz [default: 127.0.0.1:10261]
    #[arg(long, env = "HANGUP_METRICS_LISTEN", value_name = "ADDR", value_parser = address)]
    metrics_listen: Option<SocketAddr>,
    #[command(flatten)]
    admin_socket: AdminSocket,
    /// Threads that move bytes
    #[arg(long, env = "HANGUP_THREADS", value_name = "N", default_value_t = 1, value_parser = count(1, 256))]
    threads: usize,
    /// After SIGTERM, how long sessions may go on before they are failed with a reason (0: no limit)
    #[arg(long, env = "HANGUP_DRAIN_TIMEOUT", value_name = "D", default_value = "5m", value_parser = duration::parse)]
    drain_timeout: Duration,
    /// Once the kubelet has let a session in, carry it straight to the runtime (needs CAP_NET_ADMIN)
    #[arg(long, env = "HANGUP_TAKEOVER", default_value = "on")]
    takeover: OnOff,
    /// In sessions that are not taken over, hold input back so that the kubelet never blocks on it; auto: only on a
    /// node where the takeover cannot work, and not under --observe
    #[arg(long, env = "HANGUP_PACING", default_value = "auto")]
    pacing: PacingFlag,
    /// End WebSocket v5 and the port-forward tunnel here, and speak SPDY onwards
    #[arg(long, env = "HANGUP_TRANSLATE", default_value = "on")]
    translate: OnOff,
    /// A runtime's report that the pod reset one connection, on which kubectl ends the whole port-forward
    #[arg(long, env = "HANGUP_FORWARD_RESETS", default_value = "withhold")]
    forward_resets: ResetsFlag,
    /// Make kubectl fail when an exec loses its status, even to a crash of hangup
    #[arg(long, env = "HANGUP_REQUIRE_STATUS", default_value = "on")]
    require_status: OnOff,
    /// Rules that set idle timeouts, a maximum age and the fate of abandoned commands by namespace; re-read when it changes
    #[arg(long, env = "HANGUP_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Log and count idle and stall deadlines and every rule of --policy, but end nothing for them
    #[arg(long, env = "HANGUP_OBSERVE", value_parser = BoolishValueParser::new())]
    observe: bool,
    /// As the kubelet's flag. Without it hangup offers the versions that it finds the kubelet to accept
    #[arg(long, env = "HANGUP_TLS_MIN_VERSION", value_name = "VERSION", value_parser = Tls12Suites::of_min_version)]
    tls_min_version: Option<Tls12Suites>,
    /// As the kubelet's flag. Without it hangup offers the suites that it finds the kubelet to accept
    #[arg(long, env = "HANGUP_TLS_CIPHER_SUITES", value_name = "LIST", value_parser = Tls12Suites::of_suites)]
    tls_cipher_suites: Option<Tls12Suites>,

    #[command(flatten)]
    certificates: Certificates,
    #[command(flatten)]
    auto_trust: AutoTrust,
    /// Until `hangup setup` has run, leave the node stock and say so, instead of exiting
    #[arg(long, env = "HANGUP_AWAIT_SETUP", value_parser = BoolishValueParser::new())]
    await_setup: bool,
    #[command(flatten, next_help_heading = "Deadlines (0 turns one off)")]
    deadlines: DeadlineFlags,
    #[command(flatten, next_help_heading = "Limits")]
    limits: LimitFlags,
    #[command(flatten, next_help_heading = "Logs")]
    logs: LogFlags,
    #[command(flatten, next_help_heading = "Node")]
    node: node::ServeNodeArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PacingFlag {
    Auto,
    On,
    Off,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum ResetsFlag {
    Withhold,
    Pass,
}

#[derive(clap::Args)]
struct DeadlineFlags {
    /// TLS and the request head are incomplete
    #[arg(long, env = "HANGUP_HANDSHAKE_TIMEOUT", value_name = "D", default_value_t = Timeout(Some(proxy::HANDSHAKE_TIMEOUT)))]
    handshake_timeout: Timeout,
    /// The kubelet has not answered, or an exec has opened no stream
    #[arg(long, env = "HANGUP_UPGRADE_TIMEOUT", value_name = "D", default_value_t = Timeout(Settings::default().upgrade))]
    upgrade_timeout: Timeout,
    /// A peer's host acknowledges nothing
    #[arg(long, env = "HANGUP_DEAD_PEER_TIMEOUT", value_name = "D", default_value_t = Timeout(Settings::default().dead_peer))]
    dead_peer_timeout: Timeout,
    /// One side has closed, nothing is left to deliver, and the other has not closed
    #[arg(long, env = "HANGUP_HALF_CLOSE_TIMEOUT", value_name = "D", default_value_t = Timeout(Settings::default().half_close))]
    half_close_timeout: Timeout,
    /// Input waits and no payload moves: find out whether the client has gone, and if so end the session
    #[arg(long, env = "HANGUP_BLIND_STALL_TIMEOUT", value_name = "D", default_value_t = Timeout(Settings::default().blind_stall))]
    blind_stall_timeout: Timeout,
    /// Any bytes wait and no payload moves
    #[arg(long, env = "HANGUP_STALL_TIMEOUT", value_name = "D", default_value_t = Timeout(Settings::default().stall))]
    stall_timeout: Timeout,
    /// No payload moves; pings do not count
    #[arg(long, env = "HANGUP_IDLE_TIMEOUT", value_name = "D", default_value_t = Timeout(Settings::default().idle.general))]
    idle_timeout: Timeout,
    /// --idle-timeout for exec and attach with a terminal
    #[arg(long, env = "HANGUP_IDLE_TIMEOUT_TTY", value_name = "D", value_parser = duration::parse)]
    idle_timeout_tty: Option<Duration>,
    /// --idle-timeout for exec without a terminal
    #[arg(long, env = "HANGUP_IDLE_TIMEOUT_EXEC", value_name = "D", value_parser = duration::parse)]
    idle_timeout_exec: Option<Duration>,
    /// --idle-timeout for attach without a terminal
    #[arg(long, env = "HANGUP_IDLE_TIMEOUT_ATTACH", value_name = "D", value_parser = duration::parse)]
    idle_timeout_attach: Option<Duration>,
    /// --idle-timeout for port-forward
    #[arg(long, env = "HANGUP_IDLE_TIMEOUT_PORT_FORWARD", value_name = "D", value_parser = duration::parse)]
    idle_timeout_port_forward: Option<Duration>,
    /// How often a quiet session sends something each way [default: a quarter of --dead-peer-timeout, 15s at most]
    #[arg(long, env = "HANGUP_KEEPALIVE_INTERVAL", value_name = "D", value_parser = duration::parse)]
    keepalive_interval: Option<Duration>,
}

#[derive(clap::Args)]
struct LimitFlags {
    /// Sessions in all; past it, 503
    #[arg(long, env = "HANGUP_MAX_SESSIONS", value_name = "N", value_parser = count(1, MAX_COUNT))]
    #[arg(default_value_t = session::Limits::default().sessions)]
    max_sessions: usize,
    /// Sessions for one pod; past it, 429
    #[arg(long, env = "HANGUP_MAX_SESSIONS_PER_POD", value_name = "N", value_parser = count(1, MAX_COUNT))]
    #[arg(default_value_t = session::Limits::default().sessions_per_pod)]
    max_sessions_per_pod: usize,
    /// Bytes in all sessions' buffers, the kernel's included; from half of it, sessions get small buffers
    #[arg(long, env = "HANGUP_MAX_BUFFERED_BYTES", value_name = "N", value_parser = count(1, 1 << 40))]
    #[arg(default_value_t = session::Limits::default().buffered_bytes)]
    max_buffered_bytes: usize,
    /// Client connections that are not sessions; past it, the oldest that has not authenticated is closed
    #[arg(long, env = "HANGUP_MAX_CONNECTIONS", value_name = "N", value_parser = count(1, MAX_COUNT))]
    #[arg(default_value_t = proxy::ProxyLimits::default().connections)]
    max_connections: usize,
    /// Plain requests in flight, `logs -f` among them; past it, 503
    #[arg(long, env = "HANGUP_MAX_REQUESTS", value_name = "N", value_parser = count(1, MAX_COUNT))]
    #[arg(default_value_t = proxy::ProxyLimits::default().requests)]
    max_requests: usize,
    /// Bytes in one request's head; past it, 431
    #[arg(long, env = "HANGUP_MAX_HEADER_BYTES", value_name = "N", value_parser = count(1024, 1 << 30))]
    #[arg(default_value_t = proxy::ProxyLimits::default().header_bytes)]
    max_header_bytes: usize,
    /// Streams on one HTTP/2 connection
    #[arg(long, env = "HANGUP_MAX_HTTP2_STREAMS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(default_value_t = proxy::ProxyLimits::default().http2_streams)]
    max_http2_streams: u32,
    /// Streams that an HTTP/2 client may reset before we have read them; past it, its connection ends
    #[arg(long, env = "HANGUP_MAX_HTTP2_RESETS", value_name = "N", value_parser = count(1, MAX_COUNT))]
    #[arg(default_value_t = proxy::ProxyLimits::default().http2_resets)]
    max_http2_resets: usize,
}

#[derive(clap::Args)]
struct LogFlags {
    /// The form of the log on stderr
    #[arg(long, env = "HANGUP_LOG_FORMAT", default_value = "json")]
    log_format: log::LogFormat,
    /// error, warn, info or debug
    #[arg(long, env = "HANGUP_LOG_LEVEL", value_name = "LEVEL", default_value = "info", value_parser = log::level)]
    log_level: tracing::Level,
    /// A file to append audit lines to, `-` for stdout, or `off`
    #[arg(long, env = "HANGUP_AUDIT_LOG", value_name = "FILE", default_value = "-")]
    audit_log: PathBuf,
    /// Record command arguments in audit lines; they may hold secrets
    #[arg(long, env = "HANGUP_AUDIT_COMMANDS", value_parser = BoolishValueParser::new())]
    audit_commands: bool,
}

const MAX_COUNT: u64 = 1 << 28;

pub fn run(args: &ServeArgs) -> anyhow::Result<ExitCode> {
    daemon::run(&args.config()).map(|()| ExitCode::SUCCESS)
}

impl ServeArgs {
    fn config(&self) -> daemon::Config {
        daemon::Config {
            listen: self.listen,
            upstream: self.upstream,
            redirect: self.redirect,
            metrics_listen: self.metrics_listen,
            admin_socket: self.admin_socket.admin_socket.clone(),
            threads: self.threads,
            drain_timeout: unless_zero(self.drain_timeout),
            certificates: self.certificates.sources(),
            trust: match self.auto_trust.is_on() {
                true => TrustMode::Auto { vouched: self.auto_trust.auto_trust_file.clone() },
                false if self.await_setup => TrustMode::AwaitSetup,
                false => TrustMode::Prepared,
            },
            tls: (self.tls_min_version.iter().chain(&self.tls_cipher_suites))
                .fold(Tls12Suites::default(), |offer, limit| offer.within(limit)),
            handshake_timeout: self.deadlines.handshake_timeout.0,
            settings: self.settings(),
            takeover: self.takeover == OnOff::On,
            pacing: match self.pacing {
                PacingFlag::Auto if !self.observe => Pacing::AsFallback,
                PacingFlag::On => Pacing::Always,
                PacingFlag::Auto | PacingFlag::Off => Pacing::Never,
            },
            policy_file: self.policy.clone(),
            proxy_limits: proxy::ProxyLimits {
                connections: self.limits.max_connections,
                requests: self.limits.max_requests,
                header_bytes: self.limits.max_header_bytes,
                http2_streams: self.limits.max_http2_streams,
                http2_resets: self.limits.max_http2_resets,
            },
            session_limits: session::Limits {
                sessions: self.limits.max_sessions,
                sessions_per_pod: self.limits.max_sessions_per_pod,
                buffered_bytes: self.limits.max_buffered_bytes,
            },
            log_format: self.logs.log_format,
            log_level: self.logs.log_level,
            audit_log: self.logs.audit_log.clone(),
            audit_commands: self.logs.audit_commands,
            backstop: self.node.backstop == OnOff::On,
            node: self.node.config(),
            node_audit_interval: unless_zero(self.node.node_audit_interval),
        }
    }

    fn settings(&self) -> Settings {
        let deadlines = &self.deadlines;
        let dead_peer = deadlines.dead_peer_timeout.0;
        let usual_keepalive =
            [dead_peer.map(|timeout| timeout / 4), Settings::default().keepalive].into_iter().flatten().min();
        Settings {
            upgrade: deadlines.upgrade_timeout.0,
            dead_peer,
            half_close: deadlines.half_close_timeout.0,
            blind_stall: deadlines.blind_stall_timeout.0,
            stall: deadlines.stall_timeout.0,
            idle: Idle {
                general: deadlines.idle_timeout.0,
                tty: deadlines.idle_timeout_tty,
                exec: deadlines.idle_timeout_exec,
                attach: deadlines.idle_timeout_attach,
                port_forward: deadlines.idle_timeout_port_forward,
            },
            keepalive: deadlines.keepalive_interval.or(usual_keepalive).and_then(unless_zero),
            observe: self.observe,
            translate: self.translate == OnOff::On,
            withhold_resets: self.forward_resets == ResetsFlag::Withhold,
            require_status: self.require_status == OnOff::On,
        }
    }
}

fn count(min: u64, max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min..=max)
}
