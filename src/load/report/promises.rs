//! The verdict: which promises a run found broken, and what that means for the cluster's users.

use crate::load::results::{Gauge, LoadRun, LoadVerdict, ScenarioResult};
use crate::load::scenario::Scenario;
use crate::model::labels;

labels! {
    Promise {
        NoLeak = "No kubelet leak",
        NoLostOutput = "No lost output",
        NoFalseSuccess = "No false success",
        IdleMeansIdle = "Idle means idle",
    }
}

labels! {
    PromiseStatus {
        Broken = "BROKEN",
        Kept = "kept",
        Inconclusive = "inconclusive",
        NotTried = "not tried",
    }
}

/// How one promise fared in one run.
pub struct PromiseResult {
    pub standing: PromiseStatus,
    /// What that means, or what would decide it.
    pub meaning: String,
}

impl Promise {
    pub fn judge(self, run: &LoadRun) -> PromiseResult {
        let finding = |standing, meaning: &str| PromiseResult { standing, meaning: meaning.into() };
        if run.scenarios.iter().any(|outcome| self.is_broken_by(outcome)) {
            return finding(PromiseStatus::Broken, self.when_broken());
        }
        let tests: Vec<_> = run.scenarios.iter().filter(|outcome| self.is_tested_by(outcome)).collect();
        let open = |outcome: &&&ScenarioResult| {
            matches!(
                outcome.verdict,
                LoadVerdict::Inconclusive | LoadVerdict::Failed | LoadVerdict::Interrupted
            )
        };
        match tests.iter().find(open) {
            Some(ScenarioResult { wait_longer: Some(flag), .. }) => {
                let what = match self {
                    Self::IdleMeansIdle => {
                        "Idle shells were still open, but the idle timeout had not run out"
                    }
                    _ => "Sockets were still open, but hangup's deadline had not run out",
                };
                finding(PromiseStatus::Inconclusive, &format!("{what}. To wait for it, add `{flag}`."))
            }
            Some(ScenarioResult { name, .. }) => {
                finding(PromiseStatus::Inconclusive, &format!("See {name} below."))
            }
            None if tests.is_empty() => finding(PromiseStatus::NotTried, self.when_not_tried()),
            // A failed cleanup ends a run in the user's pod.
            None if run.interrupted || (run.cleanup_error.is_some() && run.own_pod.is_none()) => {
                finding(PromiseStatus::Inconclusive, "It held as far as the run got.")
            }
            None => finding(PromiseStatus::Kept, self.when_kept()),
        }
    }

    fn is_broken_by(self, outcome: &ScenarioResult) -> bool {
        match self {
            Self::NoLeak => outcome.verdict == LoadVerdict::Leak,
            Self::NoLostOutput => outcome.counts.damaged > 0,
            Self::NoFalseSuccess => outcome.counts.hidden_cuts > 0,
            Self::IdleMeansIdle => outcome.verdict == LoadVerdict::NoIdleTimeout,
        }
    }

    /// Healthy work keeps every promise on any cluster, so only a scenario with the fault counts for one.
    fn is_tested_by(self, outcome: &ScenarioResult) -> bool {
        let Some(scenario) =
            Scenario::named(&outcome.name).filter(|_| outcome.verdict != LoadVerdict::Skipped)
        else {
            return false;
        };
        match self {
            Self::NoLeak => outcome.fds.is_some() && (scenario.only_finds_leaks() || scenario.strands()),
            Self::NoLostOutput => scenario == Scenario::SlowDownload,
            Self::NoFalseSuccess => outcome.counts.reported_cuts > 0,
            Self::IdleMeansIdle => scenario == Scenario::IdlePings,
        }
    }

    fn when_broken(self) -> &'static str {
        match self {
            Self::NoLeak => {
                "A client that is killed or stalls can leave sockets open in the kubelet. \
                 They add up, and every pod on the node depends on that kubelet."
            }
            Self::NoLostOutput => {
                "kubectl exec and kubectl cp can lose the end of a download when the reader is slow."
            }
            Self::NoFalseSuccess => {
                "kubectl exec can exit 0 after its session was cut, so a script carries on with half a result."
            }
            Self::IdleMeansIdle => {
                "A forgotten shell stays open past the idle timeout, for whoever finds the keyboard."
            }
        }
    }

    fn when_kept(self) -> &'static str {
        match self {
            Self::NoLeak => {
                "The kubelet was left holding nothing for the clients that were killed or stalled."
            }
            Self::NoLostOutput => "Slow readers got every byte.",
            Self::NoFalseSuccess => "Sessions that were cut got an exit code that says so.",
            Self::IdleMeansIdle => "Forgotten shells were closed on time.",
        }
    }

    fn when_not_tried(self) -> &'static str {
        match self {
            Self::NoLeak => "This needs a scenario such as blocked-stdin, and the kubelet's metrics.",
            Self::NoLostOutput => "This needs the scenario slow-download.",
            Self::NoFalseSuccess => {
                "This needs a session that the node cuts, and a client cannot make it do that."
            }
            Self::IdleMeansIdle => "This needs the scenario idle-pings, and an idle timeout to wait for.",
        }
    }
}

/// The verdict in one sentence. Among several runs it begins with the run's label.
pub fn headline(run: &LoadRun, among: &[LoadRun]) -> String {
    let count =
        |standing| Promise::ALL.iter().filter(|promise| promise.judge(run).standing == standing).count();
    let all = Promise::ALL.len();
    let place = if run.target.starts_with("default/simulated/") { "simulated kubelet" } else { "cluster" };
    let subject =
        if among.len() > 1 { format!("{}: the {place}", run.label) } else { format!("This {place}") };
    match (count(PromiseStatus::Broken), count(PromiseStatus::Kept)) {
        (0, kept) if kept == all => format!("{subject} keeps all {all} promises."),
        (0, 0) => format!("{subject} gets no verdict: no promise was shown broken or kept."),
        (0, kept) => format!("{subject} broke no promise, and was shown to keep {kept} of {all}."),
        (broken, _) => format!("{subject} breaks {broken} of {all} promises."),
    }
}

/// What else went wrong in the run, if anything did.
pub fn caveats(run: &LoadRun) -> Option<String> {
    let failed = run.scenarios.iter().filter(|outcome| outcome.verdict == LoadVerdict::Failed);
    let failed: Vec<_> = failed.map(|outcome| &*outcome.name).collect();
    let left = run.own_pod.as_ref().and_then(|pod| pod.fds).filter(Gauge::leaked);
    let caveats = [
        (!failed.is_empty()).then(|| format!("Sessions failed in {}.", failed.join(", "))),
        run.interrupted.then(|| "The run was interrupted.".into()),
        left.map(|fds| {
            format!(
                "With the pod deleted, the kubelet holds {} more fds than before; \
                 `hangup node audit` on the node shows whether they are stranded.",
                fds.growth()
            )
        }),
        run.cleanup_error.as_ref().map(|error| format!("Cleanup failed: {error}")),
    ];
    caveats.into_iter().flatten().reduce(|all, next| format!("{all} {next}"))
}
