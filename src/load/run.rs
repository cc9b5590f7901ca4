//! Works through an agenda. Each stage has a baseline, the clients, a wait, the verdicts and a cleanup.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::agenda::{Agenda, AgendaStage, AgendaStep, QUICK_SETTLE, RunOptions, Survey};
use super::client::{ClientStyle, TargetPod};
use super::gauges::Gauges;
pub use super::gauges::Noise;
use super::interrupt::Interrupt;
use super::program::{MARK, PodProgram};
use super::progress::LoadProgress;
use super::report;
use super::results::{Gauge, KubectlPath, LoadRun, LoadVerdict, NotTried, ScenarioResult, VERSION};
use super::scenario::{Scenario, Trial, UNREACHABLE_FAULTS, run_clients};
use super::survey;
use super::verdict::{self, FDS_PER_SESSION};
use crate::model::{duration, text};

/// How long an exec that was cut short by Ctrl-C may still take to start.
const LATE_START: Duration = Duration::from_secs(1);
const MAX_SWEEPS: usize = 10;
/// How long the kubelet gets after a sweep, so that the next baseline is its true rest.
const RECOVERY: Duration = Duration::from_secs(3);

pub struct Runner<'a> {
    pub pod: TargetPod,
    pub request: &'a RunOptions,
    pub noise: Noise,
    pub progress: &'a LoadProgress,
}

impl Runner<'_> {
    /// Says what would be done. It starts nothing in the pod, and so does not learn of a hangup.
    pub async fn dry_run(&self) {
        let kubelet_idle = survey::kubelet_idle(&self.pod, self.request).await;
        let survey = Survey { kubelet_idle, ..Survey::default() };
        self.announce(&self.request.agenda(&survey), &survey);
    }

    /// Fails only before the first scenario. After an interrupt, it cleans up and returns.
    pub async fn run(&self, interrupt: &mut Interrupt) -> Result<LoadRun> {
        let (start, started) = (Instant::now(), jiff::Timestamp::now());
        let mut gauges = self.request.metrics.then(|| Gauges::new(&self.pod, self.noise, start));
        let survey = interrupt.race(self.survey(&mut gauges)).await;
        let survey = survey.context("interrupted before the first scenario")??;
        let agenda = self.request.agenda(&survey);
        self.announce(&agenda, &survey);

        let (style, idle_timeout) = (self.request.style_for(&survey), survey.idle_timeout());
        let all_faults = Scenario::FAULTS.iter().all(|fault| self.request.scenarios.contains(fault));
        let unreachable = UNREACHABLE_FAULTS.iter().filter(|_| all_faults);
        let presence = if survey.hangup.is_some() { "with hangup" } else { "without hangup" };
        let mut run = LoadRun {
            version: VERSION,
            hangup_version: env!("CARGO_PKG_VERSION").into(),
            label: self.request.label.clone().unwrap_or(presence.into()),
            started,
            target: self.pod.describe(),
            versions: survey.versions,
            kubectl_path: survey.kubectl,
            detour: survey.kubectl.map(KubectlPath::protocol) != Some(style.protocol),
            hangup_deadlines: survey.hangup.map(|deadlines| deadlines.to_string()),
            interrupted: false,
            cleanup_error: None,
            own_pod: None,
            scenarios: Vec::new(),
            not_tried: Vec::from_iter(
                unreachable.map(|&(fault, reason)| NotTried { fault: fault.into(), reason: reason.into() }),
            ),
            samples: Vec::new(),
        };
        let clock = || start.elapsed().as_millis() as f64 / 1e3;
        for stage in agenda.0 {
            let from_s = clock();
            let outcomes = match stage {
                AgendaStage::NotTried(scenario, why) => {
                    let deadline =
                        idle_timeout.filter(|_| scenario == Scenario::IdlePings).map(duration::format);
                    vec![ScenarioResult {
                        name: scenario.name(),
                        protocol: style.protocol.label().into(),
                        detail: why.into(),
                        wait_longer: deadline.as_ref().map(|limit| format!("--idle-timeout {limit}")),
                        deadline,
                        ..ScenarioResult::default()
                    }]
                }
                AgendaStage::Together(steps) => {
                    let outcomes = self.attempt(&steps, &mut gauges, interrupt).await?;
                    run.interrupted = outcomes[0].verdict == LoadVerdict::Interrupted;
                    let recovery = outcomes[0].verdict.fails().then(|| RECOVERY.min(steps[0].plan.settle));
                    self.tidy(&mut run, style, gauges.as_mut().zip(recovery), interrupt).await;
                    outcomes
                }
            };
            let to_s = clock();
            for outcome in outcomes {
                let (number, total) = (run.scenarios.len() + 1, self.request.scenarios.len());
                self.progress.note(&format!("[{number}/{total}] {}: {}", outcome.name, outcome.label()));
                run.scenarios.push(ScenarioResult { from_s, to_s, ..outcome });
            }
            if run.interrupted || run.cleanup_error.is_some() {
                break;
            }
        }
        self.progress.clear();
        run.samples = gauges.map(|gauges| gauges.samples).unwrap_or_default();
        Ok(run)
    }

    /// The kubelet's descriptors now, beside those before the run's first scenario.
    pub async fn fds_since(&self, run: &LoadRun) -> Option<Gauge> {
        let mut gauges = Gauges::new(&self.pod, self.noise, Instant::now());
        gauges.fds = Some(run.scenarios.iter().find_map(|outcome| outcome.fds)?);
        gauges.settle(QUICK_SETTLE, &LoadProgress::SILENT).await.ok()?;
        let peak = run.samples.iter().map(|sample| sample.fds).max()?;
        gauges.fds.map(|fds| Gauge { peak, ..fds })
    }

    /// Checks that the scenarios can run, and asks the node for its deadlines.
    async fn survey(&self, gauges: &mut Option<Gauges<'_>>) -> Result<Survey> {
        let survey = survey::take(&self.pod, self.request).await?;
        if let Some(gauges) = gauges {
            gauges.sample().await.context("leaks cannot be judged (--no-metrics runs without that)")?;
        }
        Ok(survey)
    }

    fn announce(&self, agenda: &Agenda, survey: &Survey) {
        let note = |line: &str| self.progress.note(line);
        note(&format!("Target: {}", self.pod.describe()));
        let setup = report::setup(&survey.versions, survey.kubectl, survey.hangup);
        setup.iter().for_each(|line| note(line));
        agenda.describe(self.request.metrics).iter().for_each(|line| note(line));
        if !self.request.own_pod {
            note(&format!("Its processes carry {MARK}={} and are killed afterwards.", self.pod.run));
        }
        // The kubelet holds nothing for a session that hangup takes over.
        let taken_over = survey.hangup.is_some_and(|hangup| hangup.taken_over);
        warning(agenda, self.request).filter(|_| !taken_over).iter().for_each(|line| note(line));
    }

    /// Runs one stage, and returns a result for each step. Every client is closed when this returns.
    async fn attempt(
        &self,
        steps: &[AgendaStep],
        gauges: &mut Option<Gauges<'_>>,
        interrupt: &mut Interrupt,
    ) -> Result<Vec<ScenarioResult>> {
        // The bar follows one scenario: the first that counts bytes or keys, or else the first.
        let shown = steps.iter().position(|step| step.plan.units().is_some()).unwrap_or(0);
        let trial = |(index, step): (usize, &AgendaStep)| {
            let progress = if index == shown { self.progress } else { &LoadProgress::SILENT };
            Trial::new(&self.pod, step.plan, self.request.style, progress)
        };
        let trials = steps.iter().enumerate().map(trial).collect::<Result<Vec<_>>>()?;
        let plan = steps[shown].plan;
        self.progress.begin(plan.scenario.name(), plan.sessions * plan.units().unwrap_or(1));
        if let Some(gauges) = gauges {
            (gauges.fds, gauges.goroutines) = (None, None);
        }
        let measured = interrupt.race(self.measure(&trials, gauges)).await;

        let mut gauges = gauges.as_ref();
        let conclude = |(step, trial): (&AgendaStep, &Trial)| {
            let gauges = gauges.take();
            let mut outcome = ScenarioResult {
                name: step.plan.scenario.name(),
                protocol: step.plan.protocol.label().into(),
                work_s: trial.worked.get().as_secs_f64(),
                counts: trial.counts.take(),
                first_error: trial.first_error.take(),
                fds: gauges.and_then(|gauges| gauges.fds),
                goroutines: gauges.and_then(|gauges| gauges.goroutines),
                latency: trial.latency(),
                read_rate: step.plan.scenario.reads_slowly().then_some(step.plan.read_rate),
                ..ScenarioResult::default()
            };
            (outcome.verdict, outcome.detail) = match &measured {
                None => (LoadVerdict::Interrupted, "stopped before its verdict".into()),
                Some(Err(error)) => (LoadVerdict::Failed, text::printable(&format!("{error:#}"))),
                Some(Ok(())) => return verdict::judge(outcome, step),
            };
            outcome
        };
        Ok(steps.iter().zip(&trials).map(conclude).collect())
    }

    /// Runs the trials at once, notes how long each took, and waits for the kubelet to let go.
    async fn measure(&self, trials: &[Trial<'_>], gauges: &mut Option<Gauges<'_>>) -> Result<()> {
        let work = join_all(trials.iter().map(async |trial| {
            let start = Instant::now();
            run_clients(trial).await;
            trial.worked.set(start.elapsed());
        }));
        let Some(gauges) = gauges else {
            work.await;
            return Ok(());
        };
        gauges.take_baseline().await?;
        let start = Instant::now();
        tokio::select! {
            _ = work => {}
            never = gauges.watch(self.progress) => match never {},
        }
        let (judged, others) = (&trials[0], &trials[1..]);
        others.iter().for_each(Trial::disconnect);
        let patience = if judged.counts.borrow().overstayed > 0 {
            // Sessions that outlived their timeout are the verdict, and nothing will end them.
            Duration::ZERO
        } else {
            // The wait began while the others worked, but their sessions too need time to close.
            let left = (judged.plan.settle + judged.worked.get()).saturating_sub(start.elapsed());
            left.max(QUICK_SETTLE.min(judged.plan.settle))
        };
        gauges.settle(patience, self.progress).await
    }

    /// Removes a stage's processes, and gives the kubelet the time in `recovery` to come to rest.
    async fn tidy(
        &self,
        run: &mut LoadRun,
        style: ClientStyle,
        recovery: Option<(&mut Gauges<'_>, Duration)>,
        interrupt: &mut Interrupt,
    ) {
        let recovery = recovery.filter(|_| !run.interrupted);
        let work = async {
            let swept = self.sweep(style).await;
            if let Some((gauges, patience)) = recovery {
                // The verdict is in; the next baseline reports a kubelet that does not answer.
                let _ = gauges.settle(patience, &LoadProgress::SILENT).await;
            }
            swept
        };
        if self.request.own_pod {
            // Any process that the sweep misses ends when the pod is deleted.
            run.interrupted = run.interrupted || interrupt.race(work).await.is_none();
            return;
        }
        if run.interrupted {
            self.progress.note("Interrupted: removing this run's processes from the pod.");
            sleep(LATE_START).await;
        }
        let complaint = |error| format!("processes with {MARK}={} may remain: {error:#}", self.pod.run);
        run.cleanup_error = work.await.err().map(|error| text::escaped(&complaint(error)));
    }

    /// Kills our processes until none is found.
    async fn sweep(&self, style: ClientStyle) -> Result<()> {
        self.progress.begin("cleaning up".into(), 1);
        for _ in 0..MAX_SWEEPS {
            if self.pod.output(style, PodProgram::Sweep).await?.trim() == "0" {
                return Ok(());
            }
        }
        bail!("some were still there after {MAX_SWEEPS} rounds of SIGKILL")
    }
}

/// What the user must know before the agenda strands anything.
pub fn warning(agenda: &Agenda, request: &RunOptions) -> Option<String> {
    let fds = agenda.stranded_sessions() * FDS_PER_SESSION;
    let remedy = if request.own_pod {
        "The run frees them by deleting its pod, at the end or on Ctrl-C."
    } else {
        "They may stay until you delete the pod, and those of a port-forward until the kubelet restarts."
    };
    (fds > 0).then(|| {
        format!("Warning: this can strand about {fds} file descriptors in the node's kubelet.\n{remedy}")
    })
}
