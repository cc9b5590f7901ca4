//! The result of a run, which is also its JSON form.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::stream::Protocol;
use crate::model::labels;

/// Raised only when a field changes its meaning or goes away.
pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct LoadRun {
    pub version: u32,
    /// The release that made the run. The node's is in `versions`.
    pub hangup_version: String,
    pub label: String,
    pub started: jiff::Timestamp,
    pub target: String,
    #[serde(default)]
    pub versions: ClusterVersions,
    /// `None` for a run that did not go through an apiserver.
    pub kubectl_path: Option<KubectlPath>,
    /// The clients went another way than kubectl would, which may have been an easier one.
    #[serde(default)]
    pub detour: bool,
    /// The deadlines of the hangup that the run found in front of the kubelet.
    pub hangup_deadlines: Option<String>,
    pub interrupted: bool,
    /// Why our processes, or our own pod, may remain.
    pub cleanup_error: Option<String>,
    pub own_pod: Option<OwnPod>,
    pub scenarios: Vec<ScenarioResult>,
    #[serde(default)]
    pub not_tried: Vec<NotTried>,
    pub samples: Vec<Sample>,
}

/// `None` is a version that the run could not learn, or a node without hangup.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ClusterVersions {
    pub apiserver: Option<String>,
    pub kubelet: Option<String>,
    pub runtime: Option<String>,
    pub hangup: Option<String>,
}

labels! {
    /// What `kubectl exec` speaks on a cluster.
    #[derive(Serialize, Deserialize)]
    #[serde(rename_all = "lowercase")]
    KubectlPath {
        Spdy = "SPDY",
        Translated = "WebSocket, which Kubernetes translates",
        WebSocket = "WebSocket, which reaches hangup",
    }
}

/// The pod that the run made.
#[derive(Debug, Serialize, Deserialize)]
pub struct OwnPod {
    pub name: String,
    /// The kubelet's descriptors, from before the first scenario until after the pod had gone.
    pub fds: Option<Gauge>,
}

/// A fault for which there is no scenario.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NotTried {
    pub fault: String,
    pub reason: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ScenarioResult {
    pub name: String,
    pub protocol: String,
    pub verdict: LoadVerdict,
    pub detail: String,
    /// The flag that waits long enough, where the wait ended before the node's deadline did.
    pub wait_longer: Option<String>,
    /// That deadline, as the node announces it.
    pub deadline: Option<String>,
    /// The bytes a second at which slow readers read.
    pub read_rate: Option<u64>,
    /// Seconds into the run.
    pub from_s: f64,
    pub to_s: f64,
    /// How long the clients worked, without the wait for the kubelet to let go.
    pub work_s: f64,
    #[serde(flatten)]
    pub counts: TrialCounts,
    pub first_error: Option<String>,
    pub fds: Option<Gauge>,
    pub goroutines: Option<Gauge>,
    pub latency: Option<Latency>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TrialCounts {
    pub sessions: u64,
    pub failed: u64,
    /// Transfers that ended early, altered, or without their exit status.
    pub damaged: u64,
    /// Idle sessions that outlived the idle timeout.
    pub overstayed: u64,
    pub bytes: u64,
    pub lost_bytes: u64,
    /// Sessions that were cut short, and after which kubectl would exit 0.
    #[serde(default)]
    pub hidden_cuts: u64,
    /// Sessions that were cut short, and got an exit code that says so.
    #[serde(default)]
    pub reported_cuts: u64,
}

labels! {
    #[derive(Default, Serialize, Deserialize)]
    #[serde(rename_all = "snake_case")]
    LoadVerdict {
        Ok = "ok",
        Leak = "LEAK",
        LostOutput = "LOST OUTPUT",
        NoIdleTimeout = "NO IDLE TIMEOUT",
        Failed = "FAILED",
        /// Too few sessions for a leak to stand out from the noise, or too short a wait.
        Inconclusive = "inconclusive",
        Interrupted = "interrupted",
        #[default]
        Skipped = "not tried",
    }
}

/// One of the kubelet's gauges around a scenario.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gauge {
    pub before: u64,
    pub peak: u64,
    pub after: u64,
    /// How far `after` may exceed `before` by noise alone.
    pub allowance: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Latency {
    pub count: u64,
    pub p50_ms: f64,
    pub p75_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
    pub max_ms: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub at_s: f64,
    pub fds: u64,
    pub goroutines: Option<u64>,
}

impl LoadRun {
    pub fn from_json(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct SavedVersion {
            version: u32,
        }
        const FOREIGN: &str = "this is not a run saved by `hangup load --json`";
        let json = crate::file::without_bom(json);
        let SavedVersion { version } = serde_json::from_slice(json).context(FOREIGN)?;
        ensure!(
            version == VERSION,
            "its format is version {version}, and this hangup reads version {VERSION}"
        );
        serde_json::from_slice(json).context(FOREIGN)
    }

    /// A run in which no scenario was ok has shown nothing, and does not pass.
    pub fn passed(&self) -> bool {
        // A run in its own pod cuts long waits short, which is no fault of the cluster's.
        let excused = |outcome: &ScenarioResult| {
            self.own_pod.is_some()
                && outcome.verdict == LoadVerdict::Inconclusive
                && outcome.wait_longer.is_some()
        };
        let clean = self.scenarios.iter().all(|outcome| !outcome.verdict.fails() || excused(outcome));
        let shown = self.scenarios.iter().any(|outcome| outcome.verdict == LoadVerdict::Ok);
        clean && shown && !self.interrupted && self.cleanup_error.is_none()
    }
}

impl KubectlPath {
    pub fn protocol(self) -> Protocol {
        match self {
            Self::Spdy => Protocol::Spdy,
            Self::Translated | Self::WebSocket => Protocol::WebSocket,
        }
    }
}

impl ScenarioResult {
    /// The deadline that the run did not wait for, if the scenario found nothing else.
    pub fn configured(&self) -> Option<&str> {
        let open = matches!(self.verdict, LoadVerdict::Inconclusive | LoadVerdict::Skipped);
        self.deadline.as_deref().filter(|_| open)
    }

    /// The verdict as people read it.
    pub fn label(&self) -> &'static str {
        if self.configured().is_some() { "configured" } else { self.verdict.label() }
    }
}

impl LoadVerdict {
    pub fn fails(self) -> bool {
        !matches!(self, Self::Ok | Self::Skipped)
    }
}

impl Gauge {
    pub fn growth(&self) -> u64 {
        self.after.saturating_sub(self.before)
    }

    pub fn leaked(&self) -> bool {
        self.growth() > self.allowance
    }
}

impl Latency {
    pub const NAMES: [&str; 6] = ["p50", "p75", "p90", "p99", "p99.9", "max"];

    pub fn points(&self) -> [f64; 6] {
        [self.p50_ms, self.p75_ms, self.p90_ms, self.p99_ms, self.p999_ms, self.max_ms]
    }
}
