//! The verdict: which promises a run found broken, and what that means for the cluster's users.

use crate::load::results::{Gauge, KubectlPath, LoadRun, LoadVerdict, ScenarioResult};
use crate::load::scenario::Scenario;
use crate::load::size;
use crate::model::labels;

/// What the report says where [`needs_cure`] holds, and the settings that follow it.
pub const CURE: &str = "The apiserver translates kubectl's WebSocket, and can drop the end of a download \
                        after hangup has delivered it. Either setting cures that.";
pub const CURES: [(&str, &str); 2] = [
    (
        "For every user, start the apiserver with",
        "--feature-gates=TranslateStreamCloseWebsocketRequests=false,PortForwardWebsockets=false",
    ),
    ("For one user, run kubectl with", "KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false"),
];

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
        /// It held in some cases, and a harder one either failed or was not tried.
        Partly = "partly kept",
        /// It rests on a deadline that the run did not wait for.
        Configured = "configured",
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
        let (standing, meaning) = self.standing(run);
        let mut sentences = match self {
            Self::NoLostOutput => Vec::from_iter(run.scenarios.iter().filter_map(tally)),
            Self::NoFalseSuccess => Vec::from_iter(exit_codes(run)),
            Self::NoLeak | Self::IdleMeansIdle => Vec::new(),
        };
        sentences.push(meaning);
        PromiseResult { standing, meaning: sentences.join(" ") }
    }

    fn standing(self, run: &LoadRun) -> (PromiseStatus, String) {
        if run.scenarios.iter().any(|outcome| self.is_broken_by(outcome)) {
            return if self == Self::NoLostOutput && only_the_slowest_lost(run) {
                (PromiseStatus::Partly, "hangup cannot prevent that on this path; the cure is below.".into())
            } else {
                (PromiseStatus::Broken, self.when_broken().into())
            };
        }
        let tests: Vec<_> = run.scenarios.iter().filter(|outcome| self.is_tested_by(outcome)).collect();
        let open = |outcome: &&&ScenarioResult| {
            let verdicts = [LoadVerdict::Inconclusive, LoadVerdict::Failed, LoadVerdict::Interrupted];
            verdicts.contains(&outcome.verdict) && outcome.configured().is_none()
        };
        if let Some(ScenarioResult { name, .. }) = tests.iter().find(open) {
            return (PromiseStatus::Inconclusive, format!("See {name} below."));
        }
        if let Some(meaning) = tests.iter().find_map(|outcome| self.when_configured(run, outcome)) {
            return (PromiseStatus::Configured, meaning);
        }
        if tests.is_empty() {
            return (PromiseStatus::NotTried, self.when_not_tried().into());
        }
        // A failed cleanup ends a run in the user's pod.
        if run.interrupted || (run.cleanup_error.is_some() && run.own_pod.is_none()) {
            return (PromiseStatus::Inconclusive, "It held as far as the run got.".into());
        }
        match self.harder_case(run) {
            Some(but) => (PromiseStatus::Partly, format!("{} {but}", self.when_kept())),
            None => (PromiseStatus::Kept, self.when_kept().into()),
        }
    }

    /// Why a promise that held in the run may still not hold for the cluster's users.
    fn harder_case(self, run: &LoadRun) -> Option<&'static str> {
        if took_a_detour(run) {
            Some("But kubectl takes another path. To try that one, leave out `--protocol` and `--kubelet`.")
        } else if self != Self::NoLostOutput {
            None
        } else if run.kubectl_path == Some(KubectlPath::Translated) {
            Some("But Kubernetes' translator can still lose the output of a reader that is slower or pauses.")
        } else {
            (!was_ok(run, Scenario::SlowerDownload))
                .then_some("But slower-download, which is harder, did not run.")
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
        let skipped = outcome.verdict == LoadVerdict::Skipped && outcome.configured().is_none();
        let Some(scenario) = Scenario::named(&outcome.name).filter(|_| !skipped) else { return false };
        match self {
            Self::NoLeak => outcome.fds.is_some() && (scenario.only_finds_leaks() || scenario.strands()),
            Self::NoLostOutput => scenario.reads_slowly(),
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

    fn when_configured(self, run: &LoadRun, outcome: &ScenarioResult) -> Option<String> {
        let (deadline, flag) = (outcome.configured()?, outcome.wait_longer.as_ref()?);
        let setting = match self {
            Self::IdleMeansIdle if run.hangup_deadlines.is_none() => {
                format!(
                    "The kubelet's idle timeout is {deadline}, but kubectl's pings keep a stock node's shells open"
                )
            }
            Self::IdleMeansIdle => format!("hangup is set to close an idle shell after {deadline}"),
            _ => format!("hangup is set to free the kubelet's sockets after {deadline}"),
        };
        Some(format!("{setting}. The run did not wait that long; `{flag}` does."))
    }

    /// The promise's part of the headline.
    fn gist(self, run: &LoadRun) -> Option<&'static str> {
        let standing = self.standing(run).0;
        let (broken, held) = match self {
            Self::NoLeak => ("the kubelet leaks", "the kubelet leaks nothing"),
            Self::NoLostOutput if standing != PromiseStatus::Partly => {
                ("output is lost", "no output is lost")
            }
            Self::NoLostOutput if only_the_slowest_lost(run) => {
                return Some("only very slow readers lose output");
            }
            Self::NoLostOutput => return Some("the downloads that were tried arrived whole"),
            Self::NoFalseSuccess => ("a cut session can exit 0", "a cut session says so"),
            Self::IdleMeansIdle => ("idle shells stay open", "idle shells close on time"),
        };
        match standing {
            PromiseStatus::Broken => Some(broken),
            PromiseStatus::Kept | PromiseStatus::Partly => Some(held),
            PromiseStatus::Configured | PromiseStatus::Inconclusive | PromiseStatus::NotTried => None,
        }
    }

    fn when_not_tried(self) -> &'static str {
        match self {
            Self::NoLeak => "This needs a scenario such as blocked-stdin, and the kubelet's metrics.",
            Self::NoLostOutput => "This needs the scenario slow-download.",
            Self::NoFalseSuccess => {
                "The real test is a session that the node cuts, and a client cannot make it do that."
            }
            Self::IdleMeansIdle => "This needs the scenario idle-pings, and an idle timeout to wait for.",
        }
    }
}

/// What became of one scenario's slow readers.
fn tally(outcome: &ScenarioResult) -> Option<String> {
    let (rate, counts) = (size::format(outcome.read_rate?), outcome.counts);
    match counts.damaged {
        0 if outcome.verdict != LoadVerdict::Ok => None,
        0 => Some(format!("At {rate}/s, {0} of {0} downloads arrived whole.", counts.sessions)),
        damaged => Some(format!("At {rate}/s, {damaged} of {} were cut short.", counts.sessions)),
    }
}

/// What kubectl would make of the downloads that were cut short. Older runs did not always count that.
fn exit_codes(run: &LoadRun) -> Option<String> {
    let counts = run.scenarios.iter().map(|outcome| outcome.counts).filter(|counts| counts.damaged > 0);
    let (short, hidden) = counts
        .map(|counts| (counts.damaged, counts.hidden_cuts))
        .reduce(|all, next| (all.0.saturating_add(next.0), all.1.saturating_add(next.1)))?;
    let hidden = if hidden == 0 { "none".into() } else { hidden.to_string() };
    run.kubectl_path.map(|_| format!("Of {short} short downloads, {hidden} looked like a success."))
}

fn was_ok(run: &LoadRun, scenario: Scenario) -> bool {
    run.scenarios.iter().any(|outcome| outcome.name == scenario.name() && outcome.verdict == LoadVerdict::Ok)
}

fn is_simulated(run: &LoadRun) -> bool {
    run.target.starts_with("default/simulated/")
}

/// No kubectl leads to the simulated kubelet.
fn took_a_detour(run: &LoadRun) -> bool {
    run.detour && !is_simulated(run)
}

fn behind_a_translator(run: &LoadRun) -> bool {
    run.kubectl_path == Some(KubectlPath::Translated) && run.hangup_deadlines.is_some()
}

/// Whether the run lost output only where hangup is known not to help.
fn only_the_slowest_lost(run: &LoadRun) -> bool {
    let lost = Vec::from_iter(run.scenarios.iter().filter(|outcome| outcome.counts.damaged > 0));
    let slowest =
        !lost.is_empty() && lost.iter().all(|outcome| outcome.name == Scenario::SlowerDownload.name());
    slowest && behind_a_translator(run) && !run.detour && was_ok(run, Scenario::SlowDownload)
}

/// Whether hangup is on the node, and the apiserver's translator keeps it from saving all output.
pub fn needs_cure(run: &LoadRun) -> bool {
    let standing = Promise::NoLostOutput.standing(run).0;
    behind_a_translator(run) && matches!(standing, PromiseStatus::Broken | PromiseStatus::Partly)
}

/// The verdict in one sentence. Among several runs it begins with the run's label.
pub fn headline(run: &LoadRun, among: &[LoadRun]) -> String {
    let opening = match (among.len() > 1, is_simulated(run)) {
        (true, true) => format!("{}: on the simulated kubelet,", run.label),
        (true, false) => format!("{}:", run.label),
        (false, true) => "On this simulated kubelet,".into(),
        (false, false) => "On this cluster,".into(),
    };
    let findings = match &Vec::from_iter(Promise::ALL.iter().filter_map(|promise| promise.gist(run)))[..] {
        [] => return format!("{opening} no promise was shown broken or kept."),
        [only] => only.to_string(),
        [first @ .., last] => format!("{}, and {last}", first.join(", ")),
    };
    let detour = if took_a_detour(run) { " (not on kubectl's path)" } else { "" };
    format!("{opening} {findings}{detour}.")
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
