//! The scenarios, and the numbers that size them.

use std::time::Duration;

use clap::ValueEnum;

use super::Sizes;
use crate::load::size;
use crate::load::stream::Protocol;
use crate::model::duration;

/// How late an idle timeout may be, besides a quarter of itself.
const IDLE_GRACE: Duration = Duration::from_secs(3);
/// By default this makes 200 kB/s, at which an apiserver's send buffer outlasts hangup's wait for it.
const SLOWER_BY: u64 = 5;

/// The faults that no client can provoke, and why.
pub const UNREACHABLE_FAULTS: [(&str, &str); 2] = [
    (
        "The kubelet or the runtime dies in mid-command",
        "That takes root on the node, and would cut everyone's sessions there.",
    ),
    (
        "The apiserver freezes, or loses its link to the node",
        "That takes control of the cluster's hosts or network, and would affect every user.",
    ),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// Short execs whose client waits for the server to close, as old apiservers did
    ExecLoop,
    /// Clients killed while their stdin is blocked
    BlockedStdin,
    /// Port-forwards killed while their upload is blocked; with --pod it needs --deaf-port
    BlockedForward,
    /// Clients that send a FIN and keep their socket
    HalfClose,
    /// Clients that stop reading; half are then killed and half read on
    FrozenClient,
    /// SPDY upgrades that never open a stream
    SilentUpgrade,
    /// Slow readers that check a SHA-256
    SlowDownload,
    /// The same at a fifth of the speed
    SlowerDownload,
    /// Terminals that carry nothing but pings
    IdlePings,
    /// Short execs at a set rate, timed from when each was due
    Churn,
    /// Bulk output
    Download,
    /// Bulk input
    Upload,
    /// Single keystrokes and their echo
    Echo,
    /// Many sessions that move data once and stay open
    Hold,
    /// Churn, transfers and faults together
    Soak,
}

/// One scenario with every number decided.
#[derive(Clone, Copy)]
pub struct ScenarioPlan {
    pub scenario: Scenario,
    pub protocol: Protocol,
    pub sessions: u64,
    pub size: u64,
    /// Sessions or keystrokes a second; infinite for one after the other.
    pub rate: f64,
    /// How long to churn, hold, freeze or idle.
    pub duration: Duration,
    /// How long to watch an idle terminal for its end.
    pub idle_wait: Duration,
    /// How long the kubelet may take to let go.
    pub settle: Duration,
    pub keystrokes: u64,
    pub read_rate: u64,
    pub port: u16,
}

impl Scenario {
    pub const FAULTS: [Self; 9] = [
        Self::ExecLoop,
        Self::BlockedStdin,
        Self::BlockedForward,
        Self::HalfClose,
        Self::FrozenClient,
        Self::SilentUpgrade,
        Self::SlowDownload,
        Self::SlowerDownload,
        Self::IdlePings,
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::from_str(name, false).ok()
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// Whether the kubelet's gauges are all that the scenario measures.
    pub fn only_finds_leaks(self) -> bool {
        matches!(self, Self::BlockedStdin | Self::BlockedForward | Self::HalfClose | Self::SilentUpgrade)
    }

    pub fn reads_slowly(self) -> bool {
        matches!(self, Self::SlowDownload | Self::SlowerDownload)
    }

    /// Whether the scenario leaves sessions that a stock kubelet keeps until their pod is deleted.
    pub fn strands(self) -> bool {
        matches!(self, Self::BlockedStdin | Self::BlockedForward | Self::Soak)
    }

    /// The error says why the scenario cannot run.
    pub fn plan(self, protocol: Protocol, sizes: Sizes) -> Result<ScenarioPlan, &'static str> {
        // The wait to settle outlasts the default deadline with which hangup ends such sessions.
        let (sessions, size, seconds, settle) = match self {
            Self::ExecLoop => (100, 0, 0, 60),
            Self::BlockedStdin | Self::BlockedForward => (10, 0, 0, 420),
            Self::HalfClose | Self::SilentUpgrade | Self::IdlePings => (10, 0, 0, 60),
            Self::FrozenClient => (10, 64 << 20, 10, 60),
            Self::SlowDownload => (10, 20_000_000, 0, 60),
            Self::SlowerDownload => (10, 6_000_000, 0, 60),
            Self::Churn => (0, 0, 30, 60),
            Self::Download | Self::Upload => (1, 256 << 20, 0, 60),
            Self::Echo => (1, 0, 0, 60),
            Self::Hold => (50, 256 << 10, 30, 60),
            Self::Soak => (0, 256 << 10, 300, 420),
        };
        let mut plan = ScenarioPlan {
            scenario: self,
            // WebSocket has no streams to leave unopened.
            protocol: if self == Self::SilentUpgrade { Protocol::Spdy } else { protocol },
            sessions: sizes.sessions.unwrap_or(sessions),
            size: sizes.size.unwrap_or(size),
            rate: sizes.rate.unwrap_or(if self == Self::Echo { f64::INFINITY } else { 5.0 }),
            duration: sizes.duration.unwrap_or(Duration::from_secs(seconds)),
            idle_wait: Duration::ZERO,
            settle: sizes.settle.unwrap_or(Duration::from_secs(settle)),
            keystrokes: sizes.keystrokes.unwrap_or(1000),
            read_rate: sizes.read_rate.unwrap_or(1_000_000),
            port: 0,
        };
        if matches!(self, Self::Churn | Self::Soak) {
            plan.sessions = (plan.rate * plan.duration.as_secs_f64()).ceil().max(1.0) as u64;
        } else if self == Self::IdlePings {
            plan.duration = sizes
                .idle_timeout
                .ok_or("the node announces no idle timeout short enough to wait for; give --idle-timeout")?;
            plan.idle_wait = plan.duration + plan.duration / 4 + IDLE_GRACE;
        } else if self == Self::SlowerDownload {
            plan.read_rate = plan.read_rate.div_ceil(SLOWER_BY);
        } else if self == Self::BlockedForward {
            plan.port =
                sizes.deaf_port.ok_or("it needs --deaf-port, a port of the pod that is never read")?;
        }
        Ok(plan)
    }
}

impl ScenarioPlan {
    /// The bytes or keys of one session, where they show progress better than sessions do.
    pub fn units(&self) -> Option<u64> {
        match self.scenario {
            Scenario::SlowDownload | Scenario::SlowerDownload | Scenario::Download | Scenario::Upload => {
                Some(self.size)
            }
            Scenario::Echo => Some(self.keystrokes),
            _ => None,
        }
    }

    pub fn stranded_sessions(&self) -> u64 {
        match self.scenario {
            Scenario::Soak => self.sessions.div_ceil(100),
            scenario if scenario.strands() => self.sessions,
            _ => 0,
        }
    }

    pub fn describe(&self) -> String {
        let Self { sessions: n, rate, keystrokes, port, .. } = *self;
        let (size, time) = (size::format(self.size), duration::format(self.duration));
        match self.scenario {
            Scenario::ExecLoop => format!("run `echo` {n} times"),
            Scenario::BlockedStdin => format!("flood the stdin of {n} `sleep`s until it blocks, then vanish"),
            Scenario::BlockedForward => {
                format!("flood port {port} over {n} forwards until they block, then vanish")
            }
            Scenario::HalfClose => format!("start {n} `sleep`s and half-close their connections"),
            Scenario::FrozenClient => format!("ask {n} times for {size} and stop reading for {time}"),
            Scenario::SilentUpgrade => format!("upgrade {n} connections and say nothing"),
            Scenario::SlowDownload | Scenario::SlowerDownload => {
                format!("read {size} at {}/s in {n} sessions", size::format(self.read_rate))
            }
            Scenario::IdlePings if self.idle_wait < self.duration => {
                format!("leave {n} terminals idle for {}", duration::format(self.idle_wait))
            }
            Scenario::IdlePings => format!("leave {n} terminals idle and expect their end after {time}"),
            Scenario::Churn => format!("run `echo` {rate} times a second for {time}"),
            Scenario::Download => format!("download {n} x {size}"),
            Scenario::Upload => format!("upload {n} x {size}"),
            Scenario::Echo => format!("type {n} x {keystrokes} keys at `cat`"),
            Scenario::Hold => format!("echo {size} through each of {n} `cat`s and hold them for {time}"),
            Scenario::Soak => format!("start {rate} sessions a second for {time}, 4 in 100 with a fault"),
        }
    }
}
