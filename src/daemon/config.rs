//! The flags of `hangup serve`. Each is also a `HANGUP_*` variable.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;

use crate::admin::socket::AdminSocket;
use crate::identity::Tls12Suites;
use crate::model::duration;
use crate::model::flag_values::{OnOff, Timeout, address, count, unless_zero};
use crate::proxy;
use crate::session::{self, Idle, Settings};
use crate::setup::Sources;
use crate::takeover::Pacing;
use crate::telemetry::log;
use crate::trust::AutoTrust;

#[derive(clap::Args)]
pub struct Config {
    /// Where to accept the kubelet's traffic
    #[arg(long, env = "HANGUP_LISTEN", value_name = "ADDR", default_value = "0.0.0.0:10260", value_parser = address)]
    pub listen: SocketAddr,
    /// The kubelet [default: as `hangup setup` or --auto-trust found it, else 127.0.0.1:10250]
    #[arg(long, env = "HANGUP_UPSTREAM", value_name = "ADDR", value_parser = address)]
    pub upstream: Option<SocketAddr>,
    /// While ready, steer the kubelet's new connections to --listen, and refuse direct ones (needs CAP_NET_ADMIN)
    #[arg(long, env = "HANGUP_REDIRECT", value_parser = BoolishValueParser::new())]
    pub redirect: bool,
    /// Where to serve /metrics, /healthz, /readyz and /rolloutz [default: 127.0.0.1:10261]
    #[arg(long, env = "HANGUP_METRICS_LISTEN", value_name = "ADDR", value_parser = address)]
    pub metrics_listen: Option<SocketAddr>,
    /// Serve those routes on this Unix socket too, for `hangup probe`. Unlike the port, no other process shares it
    #[arg(long, env = "HANGUP_PROBE_SOCKET", value_name = "FILE")]
    pub probe_socket: Option<PathBuf>,
    #[command(flatten)]
    pub admin_socket: AdminSocket,
    /// Threads that move bytes
    #[arg(long, env = "HANGUP_THREADS", value_name = "N", default_value_t = 1, value_parser = count(1, 256))]
    pub threads: usize,
    /// After SIGTERM, how long sessions may go on before they are failed with a reason (0: no limit)
    #[arg(long, env = "HANGUP_DRAIN_TIMEOUT", value_name = "D", default_value = "24h")]
    pub drain_timeout: Timeout,
    /// Once the kubelet has let a session in, carry it straight to the runtime (needs CAP_NET_ADMIN)
    #[arg(long, env = "HANGUP_TAKEOVER", default_value = "on")]
    pub takeover: OnOff,
    /// In sessions that are not taken over, hold input back so that the kubelet never blocks on it; auto: only on a
    /// node where the takeover cannot work, and not under --observe
    #[arg(long, env = "HANGUP_PACING", default_value = "auto")]
    pacing: PacingFlag,
    /// End WebSocket v5 and the port-forward tunnel here, and speak SPDY onwards
    #[arg(long, env = "HANGUP_TRANSLATE", default_value = "on")]
    translate: OnOff,
    /// When the kubelet restarts, go on with each followed log where it stopped
    #[arg(long, env = "HANGUP_RESUME_LOGS", default_value = "on")]
    pub resume_logs: OnOff,
    /// A runtime's report that the pod reset one connection, on which kubectl ends the whole port-forward
    #[arg(long, env = "HANGUP_FORWARD_RESETS", default_value = "withhold")]
    forward_resets: ResetsFlag,
    /// Make kubectl fail when an exec loses its status, even to a crash of hangup
    #[arg(long, env = "HANGUP_REQUIRE_STATUS", default_value = "on")]
    require_status: OnOff,
    /// Rules that set idle timeouts, a maximum age and the fate of abandoned commands by namespace; re-read when it changes
    #[arg(long, env = "HANGUP_POLICY", value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Log and count idle and stall deadlines and every rule of --policy, but end nothing for them
    #[arg(long, env = "HANGUP_OBSERVE", value_parser = BoolishValueParser::new())]
    pub observe: bool,
    /// As the kubelet's flag. Without it hangup offers the versions that it finds the kubelet to accept
    #[arg(long, env = "HANGUP_TLS_MIN_VERSION", value_name = "VERSION", value_parser = Tls12Suites::of_min_version)]
    tls_min_version: Option<Tls12Suites>,
    /// As the kubelet's flag. Without it hangup offers the suites that it finds the kubelet to accept
    #[arg(long, env = "HANGUP_TLS_CIPHER_SUITES", value_name = "LIST", value_parser = Tls12Suites::of_suites)]
    tls_cipher_suites: Option<Tls12Suites>,

    #[command(flatten)]
    pub certificates: Sources,
    #[command(flatten)]
    pub auto_trust: AutoTrust,
    /// Until `hangup setup` has run, leave the node stock and say so, instead of exiting
    #[arg(long, env = "HANGUP_AWAIT_SETUP", value_parser = BoolishValueParser::new())]
    pub await_setup: bool,
    #[command(flatten, next_help_heading = "Deadlines (0 turns one off)")]
    pub deadlines: DeadlineFlags,
    #[command(flatten, next_help_heading = "Limits")]
    pub session_limits: session::Limits,
    #[command(flatten)]
    pub proxy_limits: proxy::ProxyLimits,
    #[command(flatten, next_help_heading = "Logs")]
    pub logs: LogFlags,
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
pub struct DeadlineFlags {
    /// TLS and the request head are incomplete
    #[arg(long, env = "HANGUP_HANDSHAKE_TIMEOUT", value_name = "D", default_value_t = Timeout(Some(proxy::KUBELET_TIMEOUT)))]
    pub handshake_timeout: Timeout,
    /// The kubelet or the runtime has not answered, or an exec has opened no stream [default: no limit for an
    /// answer, and 30s for a stream]
    #[arg(long, env = "HANGUP_UPGRADE_TIMEOUT", value_name = "D")]
    upgrade_timeout: Option<Timeout>,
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
pub struct LogFlags {
    /// The form of the log on stderr
    #[arg(long, env = "HANGUP_LOG_FORMAT", default_value = "json")]
    pub log_format: log::LogFormat,
    /// error, warn, info or debug
    #[arg(long, env = "HANGUP_LOG_LEVEL", value_name = "LEVEL", default_value = "info", value_parser = log::level)]
    pub log_level: tracing::Level,
    /// A file to append audit lines to, `-` for stdout, or `off`
    #[arg(long, env = "HANGUP_AUDIT_LOG", value_name = "FILE", default_value = "-")]
    pub audit_log: PathBuf,
    /// Record command arguments in audit lines; they may hold secrets
    #[arg(long, env = "HANGUP_AUDIT_COMMANDS", value_parser = BoolishValueParser::new())]
    pub audit_commands: bool,
    /// Also keep the audit lines of sessions in this folder, for `hangup history`
    #[arg(long, env = "HANGUP_HISTORY_DIR", value_name = "DIR")]
    pub history_dir: Option<PathBuf>,
    /// The size of --history-dir, past which its oldest lines go
    #[arg(long, env = "HANGUP_HISTORY_MAX_BYTES", value_name = "N", default_value_t = 128 << 20, value_parser = count(1 << 20, 1 << 40))]
    pub history_max_bytes: usize,
    /// Report each abnormal end as an Event on its pod, with the service account of hangup's own pod
    #[arg(long, env = "HANGUP_EVENTS", default_value = "off")]
    pub events: OnOff,
}

impl Config {
    /// The TLS versions and cipher suites that callers may be offered.
    pub fn tls(&self) -> Tls12Suites {
        (self.tls_min_version.iter().chain(&self.tls_cipher_suites))
            .fold(Tls12Suites::default(), |offer, limit| offer.within(limit))
    }

    pub fn pacing(&self) -> Pacing {
        match self.pacing {
            PacingFlag::Auto if !self.observe => Pacing::AsFallback,
            PacingFlag::On => Pacing::Always,
            PacingFlag::Auto | PacingFlag::Off => Pacing::Never,
        }
    }

    pub fn settings(&self) -> Settings {
        let deadlines = &self.deadlines;
        let dead_peer = deadlines.dead_peer_timeout.0;
        let usual_keepalive =
            [dead_peer.map(|timeout| timeout / 4), Settings::default().keepalive].into_iter().flatten().min();
        Settings {
            upgrade: deadlines.upgrade_timeout.map_or(Settings::default().upgrade, |timeout| timeout.0),
            answer: deadlines.upgrade_timeout.and_then(|timeout| timeout.0),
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
