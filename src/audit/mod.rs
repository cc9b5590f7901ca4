//! Leaks outside the proxy: stranded sockets, address leases, dead sandboxes and pod directories.
//!
//! Each check reads the node, hands plain facts to a pure judge, and gets back findings that carry
//! their own remedy. A check that cannot read all that it needs is unknown, and finds nothing.

pub mod backstop;
mod cni;
mod finding;
mod network;
pub mod periodic;
mod pods;
mod remedy;
mod sockets;

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;

use crate::host::cri::{Runtime, RuntimeConfig};
use crate::host::files;

pub use finding::{Check, Finding, FindingKind, ReclaimOutcome};
pub use network::AddressPool;
pub use remedy::Remedy;

pub use sockets::OpenSession;

/// A finding counts only if a second look shows it unchanged. The longer pause outlasts one round of
/// the kubelet's own housekeeping.
const SECOND_LOOK: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(3));

/// How long one `reclaim` waits for another.
const TURN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct AuditConfig {
    pub checks: Vec<Check>,
    pub min_age: Duration,
    /// After this long without moving a byte, a socket is destroyed even if its client is connected.
    pub stall_timeout: Option<Duration>,
    pub runtime: RuntimeConfig,
    pub cni_dir: PathBuf,
    pub cni_bin_dirs: Vec<PathBuf>,
    pub kubelet_dir: PathBuf,
    pub kubeconfig: Option<PathBuf>,
    pub node_name: Option<String>,
}

#[derive(Debug, Default)]
pub struct AuditReport {
    pub findings: Vec<Finding>,
    pub pools: Vec<AddressPool>,
    /// The checks that could not decide, and why.
    pub unknown: Vec<(Check, String)>,
    /// What a check that did decide saw, and could neither clear nor call a leak.
    pub unjudged: Vec<(Check, String)>,
}

impl AuditReport {
    /// Whether nothing would be left to doubt if the findings were gone.
    pub fn is_complete(&self) -> bool {
        self.unknown.is_empty() && self.unjudged.is_empty()
    }
}

/// Lists the sessions of this node's `hangup serve`, or none if that cannot be asked.
pub type Sessions<'a> = &'a dyn Fn() -> Vec<OpenSession>;

/// Whether the apiserver may answer from its cache, which is cheap but may lag.
#[derive(Clone, Copy, PartialEq)]
enum Freshness {
    Cached,
    Latest,
}

/// Reads the node and changes nothing.
pub fn audit(config: &AuditConfig, sessions: Sessions<'_>) -> AuditReport {
    let look = || {
        let mut report = survey(config, &config.checks, Freshness::Cached, sessions);
        report.findings.retain(|finding| finding.age >= config.min_age);
        report
    };
    let mut first = look();
    if first.findings.is_empty() {
        return first;
    }
    std::thread::sleep(config.min_age.clamp(SECOND_LOOK.0, SECOND_LOOK.1));
    let mut second = look();
    second.findings.retain(|finding| first.findings.iter().any(|earlier| earlier.is_same(finding)));
    first.unknown.retain(|(check, _)| second.unknown.iter().all(|(other, _)| other != check));
    second.unknown.extend(first.unknown);
    second
}

/// The right to change this node, which one process holds at a time.
pub struct Reclaimer<'a> {
    config: &'a AuditConfig,
    _turn: Vec<File>,
}

impl<'a> Reclaimer<'a> {
    pub fn new(config: &'a AuditConfig) -> anyhow::Result<Self> {
        // Locking the directories themselves leaves no file behind, and ends with the process.
        let mut dirs: Vec<_> =
            [&config.cni_dir, &config.kubelet_dir].iter().filter_map(|dir| dir.canonicalize().ok()).collect();
        dirs.dedup();
        let turn = dirs.iter().map(|dir| files::lock(dir, TURN_TIMEOUT)).collect::<Result<_, _>>();
        Ok(Self { config, _turn: turn.context("cannot make sure that no other reclaim is running")? })
    }

    /// Looks once more, and applies the remedy if nothing has changed.
    pub fn reclaim(&self, finding: &Finding) -> ReclaimOutcome {
        if let Remedy::Leave(why) = &finding.remedy {
            return ReclaimOutcome::Left(why.clone());
        }
        let fresh = survey(self.config, &[finding.kind.check()], Freshness::Latest, &Vec::new);
        if let Some((_, why)) = fresh.unknown.first() {
            return ReclaimOutcome::Left(format!("it could not be checked again: {why}"));
        }
        match fresh.findings.iter().find(|other| other.subject == finding.subject) {
            None => ReclaimOutcome::Gone,
            Some(Finding { remedy: Remedy::Leave(why), .. }) => ReclaimOutcome::Left(why.clone()),
            Some(now)
                if now.is_same(finding) && now.remedy == finding.remedy && now.age >= self.config.min_age =>
            {
                self.apply(&now.remedy).unwrap_or_else(|error| ReclaimOutcome::Failed(format!("{error:#}")))
            }
            Some(_) => ReclaimOutcome::Left("it changed since the audit; run again".into()),
        }
    }

    fn apply(&self, remedy: &Remedy) -> anyhow::Result<ReclaimOutcome> {
        match remedy {
            Remedy::Leave(why) => Ok(ReclaimOutcome::Left(why.clone())),
            Remedy::DestroySocket(socket) => sockets::reclaim(socket),
            Remedy::TearDownNetwork(teardown) => network::reclaim(self.config, teardown),
            Remedy::RemoveVolumes(removal) => pods::reclaim(removal),
        }
    }
}

fn survey(
    config: &AuditConfig,
    checks: &[Check],
    freshness: Freshness,
    sessions: Sessions<'_>,
) -> AuditReport {
    let mut report = AuditReport::default();
    let runtime = Runtime::connect(&config.runtime);
    for &check in Check::ALL.iter().filter(|check| checks.contains(check)) {
        let findings = match (&runtime, check) {
            (Err(error), _) => Err(anyhow::anyhow!("{error:#}")),
            (Ok(runtime), Check::Sockets) => {
                sockets::survey(config, runtime, sessions).map(|(findings, unjudged)| {
                    report.unjudged.extend(unjudged.into_iter().map(|what| (check, what)));
                    findings
                })
            }
            (Ok(runtime), Check::Network) => network::survey(config, runtime).map(|(findings, pools)| {
                report.pools = pools;
                findings
            }),
            (Ok(runtime), Check::Pods) => pods::survey(config, runtime, freshness),
        };
        match findings {
            Ok(found) => report.findings.extend(found),
            Err(error) => report.unknown.push((check, format!("{error:#}"))),
        }
    }
    report
}
