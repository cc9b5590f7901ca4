//! Runs scenarios one after another: baseline, clients, wait, verdict, cleanup.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::{Instant, sleep};

use super::client::{Pod, Style};
use super::gauges::Gauges;
pub use super::gauges::Noise;
use super::program::{MARK, Program};
use super::progress::Progress;
use super::record::{Outcome, Run, VERSION, Verdict};
use super::scenario::{Choices, Plan, Scenario, Trial, strike};
use super::verdict;
use crate::model::{duration, text};

/// The longest announced idle timeout that we wait for unasked.
const MAX_ANNOUNCED_IDLE: Duration = Duration::from_secs(300);
/// How long an exec that was cut short by Ctrl-C may still take to start.
const LATE_START: Duration = Duration::from_secs(1);
const MAX_SWEEPS: usize = 10;
/// How long the kubelet gets after a sweep, so that the next baseline is its true rest.
const RECOVERY: Duration = Duration::from_secs(3);

pub struct Runner {
    pub pod: Pod,
    pub style: Style,
    /// `None` leaves the kubelet's metrics unread.
    pub noise: Option<Noise>,
    pub progress: Progress,
}

pub type Agenda = Vec<(Scenario, Result<Plan, &'static str>)>;

impl Runner {
    /// Decides and announces what will be done. It starts nothing in the pod.
    pub async fn agenda(&self, scenarios: &[Scenario], mut choices: Choices) -> Agenda {
        if choices.idle_timeout.is_none() && scenarios.contains(&Scenario::IdlePings) {
            let announced = self.pod.idle_timeout().await.ok();
            choices.idle_timeout = announced.filter(|limit| !limit.is_zero() && *limit <= MAX_ANNOUNCED_IDLE);
        }
        let plan = |scenario: Scenario| match self.noise {
            None if scenario.only_finds_leaks() => Err("it has nothing to show with --no-metrics"),
            _ => scenario.plan(self.style.protocol, choices),
        };
        let agenda: Agenda = scenarios.iter().map(|scenario| (*scenario, plan(*scenario))).collect();
        self.progress.note(&format!("Target: {}, over {}", self.pod.describe(), self.style.protocol.label()));
        for (scenario, plan) in &agenda {
            let intent = match plan {
                Ok(plan) if self.noise.is_some() => {
                    format!("{}; allow {} to settle", plan.describe(), duration::format(plan.settle))
                }
                Ok(plan) => plan.describe(),
                Err(why) => format!("skipped: {why}"),
            };
            self.progress.note(&format!("  {:<16} {intent}", scenario.name()));
        }
        self.progress
            .note(&format!("Its processes carry {MARK}={} and are killed afterwards.", self.pod.run));
        let strands = |plan: &Plan| {
            matches!(plan.scenario, Scenario::BlockedStdin | Scenario::BlockedForward | Scenario::Soak)
        };
        if agenda.iter().any(|(_, plan)| plan.as_ref().is_ok_and(strands)) {
            self.progress
                .note("Sockets that blocked input strands in the kubelet may stay until the pod is deleted.");
        }
        agenda
    }

    /// Fails only before the first scenario. Once `interrupt` is ready, it cleans up and returns.
    pub async fn run(
        &self,
        agenda: Agenda,
        label: String,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Run> {
        let (start, mut interrupt) = (Instant::now(), pin!(interrupt));
        let mut gauges = self.noise.map(|noise| Gauges::new(&self.pod, noise, start));
        let mut run = Run {
            version: VERSION,
            hangup_version: env!("CARGO_PKG_VERSION").into(),
            label,
            started: jiff::Timestamp::now(),
            target: self.pod.describe(),
            interrupted: false,
            cleanup_error: None,
            scenarios: Vec::new(),
            samples: Vec::new(),
        };
        tokio::select! {
            checked = self.preflight(&mut gauges) => checked?,
            () = &mut interrupt => bail!("interrupted before the first scenario"),
        }
        let clock = || start.elapsed().as_millis() as f64 / 1e3;
        for (scenario, plan) in agenda {
            let mut outcome = Outcome { name: scenario.name(), from_s: clock(), ..Outcome::default() };
            outcome.protocol = plan.map_or(self.style.protocol, |plan| plan.protocol).label().into();
            match plan {
                Err(why) => outcome.detail = why.into(),
                Ok(plan) => {
                    run.interrupted = self.attempt(plan, &mut gauges, &mut outcome, &mut interrupt).await?;
                    run.cleanup_error = self.sweep(run.interrupted).await.err().map(|error| {
                        text::escaped(&format!(
                            "processes with {MARK}={} may remain: {error:#}",
                            self.pod.run
                        ))
                    });
                    if let Some(gauges) =
                        gauges.as_mut().filter(|_| !run.interrupted && outcome.verdict.fails())
                    {
                        // The verdict is in; the next baseline reports a kubelet that does not answer.
                        let _ = gauges.settle(RECOVERY.min(plan.settle), &Progress::SILENT).await;
                    }
                }
            }
            outcome.to_s = clock();
            self.progress.note(&format!("{}: {}", outcome.name, outcome.verdict.label()));
            run.scenarios.push(outcome);
            if run.interrupted || run.cleanup_error.is_some() {
                break;
            }
        }
        self.progress.clear();
        run.samples = gauges.map(|gauges| gauges.samples).unwrap_or_default();
        Ok(run)
    }

    async fn preflight(&self, gauges: &mut Option<Gauges<'_>>) -> Result<()> {
        let missing =
            self.output(Program::MissingTools).await.context("running `env` and `sh` in the pod")?;
        let missing = missing.split_whitespace().collect::<Vec<_>>().join(", ");
        ensure!(missing.is_empty(), "the pod lacks {}; use a busybox pod", text::printable(&missing));
        if let Some(gauges) = gauges {
            gauges.sample().await.context("leaks cannot be judged (--no-metrics runs without that)")?;
        }
        Ok(())
    }

    /// Fills in `outcome`, and says whether it was interrupted. No client outlives it.
    async fn attempt(
        &self,
        plan: Plan,
        gauges: &mut Option<Gauges<'_>>,
        outcome: &mut Outcome,
        interrupt: impl Future<Output = ()>,
    ) -> Result<bool> {
        let trial = Trial::new(&self.pod, plan, self.style.ping_interval, &self.progress)?;
        if let Some(gauges) = gauges {
            (gauges.fds, gauges.goroutines) = (None, None);
        }
        let measured = tokio::select! {
            biased;
            () = interrupt => None,
            measured = self.measure(&trial, gauges, &mut outcome.work_s) => Some(measured),
        };
        outcome.counts = trial.counts.take();
        outcome.first_error = trial.first_error.take();
        outcome.latency = trial.latency();
        if let Some(gauges) = gauges {
            (outcome.fds, outcome.goroutines) = (gauges.fds, gauges.goroutines);
        }
        let unsure = outcome.fds.filter(|_| plan.scenario.only_finds_leaks());
        let unsure = unsure.and_then(|fds| verdict::too_few(plan.sessions, fds));
        (outcome.verdict, outcome.detail) = match (&measured, verdict::judge(outcome), unsure) {
            (None, ..) => (Verdict::Interrupted, "stopped before its verdict".into()),
            (Some(Err(error)), ..) => (Verdict::Failed, text::printable(&format!("{error:#}"))),
            (Some(Ok(())), (Verdict::Ok, _), Some(why)) => (Verdict::Inconclusive, why),
            (Some(Ok(())), judged, _) => judged,
        };
        Ok(measured.is_none())
    }

    async fn measure(
        &self,
        trial: &Trial<'_>,
        gauges: &mut Option<Gauges<'_>>,
        work_s: &mut f64,
    ) -> Result<()> {
        self.progress
            .begin(trial.plan.scenario.name(), trial.plan.sessions * trial.plan.steps().unwrap_or(1));
        let work = async {
            let start = Instant::now();
            strike(trial).await;
            *work_s = start.elapsed().as_secs_f64();
        };
        let Some(gauges) = gauges else {
            work.await;
            return Ok(());
        };
        gauges.take_baseline().await?;
        tokio::select! {
            () = work => {}
            never = gauges.watch(&self.progress) => match never {},
        }
        // Sessions that outlived their timeout are the verdict, and nothing will end them.
        let overstayed = trial.counts.borrow().overstayed > 0;
        gauges.settle(if overstayed { Duration::ZERO } else { trial.plan.settle }, &self.progress).await
    }

    /// Kills our processes until none is found.
    async fn sweep(&self, interrupted: bool) -> Result<()> {
        self.progress.begin("cleaning up".into(), 1);
        if interrupted {
            self.progress.note("Interrupted: removing this run's processes from the pod.");
            sleep(LATE_START).await;
        }
        for _ in 0..MAX_SWEEPS {
            if self.output(Program::Sweep).await?.trim() == "0" {
                return Ok(());
            }
        }
        bail!("some were still there after {MAX_SWEEPS} rounds of SIGKILL")
    }

    async fn output(&self, program: Program) -> Result<String> {
        self.pod.exec(self.style, program).await?.output().await
    }
}
