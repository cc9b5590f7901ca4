//! Decides what a run does, and how long it waits for the kubelet to close its sockets.

use std::time::Duration;

use super::client::ClientStyle;
use super::results::{ClusterVersions, KubectlPath};
use super::scenario::{Scenario, ScenarioPlan, Sizes};
use crate::model::deadlines::AnnouncedDeadlines;
use crate::model::duration;

/// The longest deadline that a run in its own pod waits for unasked, so that `faults` takes under three minutes.
const QUICK_DEADLINE: Duration = Duration::from_secs(30);
/// How long a run in its own pod waits where no deadline is about to end the sessions.
pub const QUICK_SETTLE: Duration = Duration::from_secs(15);
/// Short execs are slow on a busy node, and this many show a leak as well as more would.
const QUICK_EXECS: u64 = 30;
/// How long a runtime waits for the first stream, after which a healthy kubelet would let go.
const STREAM_CREATION: Duration = Duration::from_secs(30);
/// How long after its deadline hangup may take to free the kubelet: more where it must destroy a socket.
const GRACE: Duration = Duration::from_secs(10);
const STRANDED_GRACE: Duration = Duration::from_secs(30);
/// The longest announced idle timeout that a run in the user's pod waits for unasked.
const THOROUGH_IDLE: Duration = Duration::from_secs(300);

/// What the user has asked for.
pub struct RunOptions {
    pub scenarios: Vec<Scenario>,
    pub sizes: Sizes,
    pub style: ClientStyle,
    /// The user has chosen no protocol, so kubectl's replaces that of `style` once it is known.
    pub follows_kubectl: bool,
    /// Whether to read the kubelet's metrics.
    pub metrics: bool,
    /// Whether the run makes its own pod. It then keeps its waits short.
    pub own_pod: bool,
    pub label: Option<String>,
}

/// What the node has said about itself.
#[derive(Default)]
pub struct Survey {
    pub versions: ClusterVersions,
    pub kubectl: Option<KubectlPath>,
    /// `None` if no hangup stands in front of the kubelet.
    pub hangup: Option<AnnouncedDeadlines>,
    pub kubelet_idle: Option<Duration>,
    /// The run's own pod has failed to open the port that is never read.
    pub deaf_port_closed: bool,
}

impl Survey {
    /// The idle timeout that a terminal should meet.
    pub fn idle_timeout(&self) -> Option<Duration> {
        self.hangup.map_or(self.kubelet_idle, |hangup| hangup.idle).filter(|limit| !limit.is_zero())
    }
}

/// The stages, which run one after another.
pub struct Agenda(pub Vec<AgendaStage>);

pub enum AgendaStage {
    NotTried(Scenario, &'static str),
    /// Scenarios that run at once. The kubelet's gauges judge the first, and the others' clients judge those.
    Together(Vec<AgendaStep>),
}

pub struct AgendaStep {
    pub plan: ScenarioPlan,
    /// Set where descriptors that are still open after the wait prove no leak.
    pub settle_outlasted: Option<PendingDeadline>,
    /// Set where a terminal that is still open after the wait has outlived no timeout.
    pub idle_outlasted: Option<PendingDeadline>,
}

/// A deadline that runs out later than the run waits.
#[derive(Debug, PartialEq, Eq)]
pub struct PendingDeadline {
    pub waited: Duration,
    pub deadline: Duration,
    /// Whose deadline it is, and for what.
    pub name: &'static str,
    /// The flag that waits long enough.
    pub wait_longer: String,
}

impl RunOptions {
    pub fn style_for(&self, survey: &Survey) -> ClientStyle {
        let kubectl = survey.kubectl.filter(|_| self.follows_kubectl);
        ClientStyle { protocol: kubectl.map_or(self.style.protocol, KubectlPath::protocol), ..self.style }
    }

    pub fn agenda(&self, survey: &Survey) -> Agenda {
        let mut stages = Vec::new();
        for &scenario in &self.scenarios {
            match (self.step(scenario, survey), stages.last_mut()) {
                (Err(why), _) => stages.push(AgendaStage::NotTried(scenario, why)),
                (Ok(step), Some(AgendaStage::Together(steps))) if self.may_join(scenario, steps) => {
                    steps.push(step)
                }
                (Ok(step), _) => stages.push(AgendaStage::Together(vec![step])),
            }
        }
        Agenda(stages)
    }

    /// Longer than any run should take, as far as its sizes tell.
    pub fn longest(&self) -> Duration {
        let plans =
            self.scenarios.iter().filter_map(|scenario| scenario.plan(self.style.protocol, self.sizes).ok());
        let seconds = plans.map(|plan| {
            let paced = plan.size as f64 / plan.read_rate as f64 + plan.keystrokes as f64 / plan.rate;
            (plan.settle + plan.duration).as_secs_f64() + paced
        });
        Duration::from_secs(3600 + 2 * seconds.sum::<f64>() as u64)
    }

    /// `silent-upgrade` does nothing but wait, and those that may join it need no gauge to find their fault.
    fn may_join(&self, scenario: Scenario, steps: &[AgendaStep]) -> bool {
        let has = |scenario| steps.iter().any(|step| step.plan.scenario == scenario);
        let judges_itself = scenario.reads_slowly() || scenario == Scenario::IdlePings;
        self.own_pod && judges_itself && has(Scenario::SilentUpgrade) && !has(scenario)
    }

    fn step(&self, scenario: Scenario, survey: &Survey) -> Result<AgendaStep, &'static str> {
        if !self.metrics && scenario.only_finds_leaks() {
            return Err("it has nothing to show with --no-metrics");
        }
        if scenario == Scenario::BlockedForward && survey.deaf_port_closed {
            return Err("the image has no `nc` that can listen; choose a busybox image with --image");
        }
        let (mut sizes, mut idle_outlasted) = (self.sizes, None);
        if scenario == Scenario::IdlePings && sizes.idle_timeout.is_none() {
            let (name, limit) = match survey.hangup {
                Some(hangup) => ("hangup's idle timeout", hangup.idle.ok_or("hangup's idle timeout is off")?),
                None => ("the kubelet's idle timeout", survey.kubelet_idle.unwrap_or_default()),
            };
            let usable = !limit.is_zero() && (self.own_pod || limit <= THOROUGH_IDLE);
            sizes.idle_timeout = usable.then_some(limit);
            idle_outlasted = (self.own_pod && limit > QUICK_DEADLINE).then(|| PendingDeadline {
                waited: QUICK_DEADLINE,
                deadline: limit,
                name,
                wait_longer: format!("--idle-timeout {}", duration::format(limit)),
            });
        }
        if self.own_pod && scenario == Scenario::ExecLoop {
            sizes.sessions.get_or_insert(QUICK_EXECS);
        }
        let mut plan = scenario.plan(self.style_for(survey).protocol, sizes)?;
        plan.idle_wait = idle_outlasted.as_ref().map_or(plan.idle_wait, |pending| pending.waited);

        let cure = survey.hangup.and_then(|hangup| cure(scenario, hangup));
        if self.own_pod && sizes.settle.is_none() {
            plan.settle = match cure {
                Some((deadline, grace)) if deadline <= QUICK_DEADLINE => deadline + grace,
                _ if scenario == Scenario::SilentUpgrade => STREAM_CREATION + GRACE,
                _ => QUICK_SETTLE,
            };
        }
        let settle_outlasted =
            cure.filter(|(deadline, grace)| plan.settle < *deadline + *grace).map(|(deadline, grace)| {
                PendingDeadline {
                    waited: plan.settle,
                    deadline,
                    name: "hangup's deadline for them",
                    wait_longer: format!("--settle {}m", (deadline + grace).as_secs().div_ceil(60)),
                }
            });
        Ok(AgendaStep { plan, settle_outlasted, idle_outlasted })
    }
}

/// The deadline by which hangup frees the kubelet of the scenario's sessions, and the grace that follows it.
fn cure(scenario: Scenario, hangup: AnnouncedDeadlines) -> Option<(Duration, Duration)> {
    Some(match scenario {
        _ if hangup.taken_over => return None,
        _ if scenario.strands() => (hangup.blind_stall?, STRANDED_GRACE),
        Scenario::SilentUpgrade => (hangup.upgrade?, GRACE),
        _ => (hangup.half_close?, GRACE),
    })
}

impl Agenda {
    /// A line for each scenario.
    pub fn describe(&self, metrics: bool) -> Vec<String> {
        let line = |scenario: Scenario, intent: String| format!("  {:<16} {intent}", scenario.name());
        let step = |(index, AgendaStep { plan, .. }): (usize, &AgendaStep)| {
            let intent = match index {
                0 if metrics => {
                    format!("{}; allow {} to settle", plan.describe(), duration::format(plan.settle))
                }
                0 => plan.describe(),
                _ => format!("meanwhile, {}", plan.describe()),
            };
            line(plan.scenario, intent)
        };
        let stage = |stage: &AgendaStage| match stage {
            AgendaStage::NotTried(scenario, why) => vec![line(*scenario, format!("not tried: {why}"))],
            AgendaStage::Together(steps) => steps.iter().enumerate().map(step).collect(),
        };
        self.0.iter().flat_map(stage).collect()
    }

    /// How many sessions a kubelet may be left holding.
    pub fn stranded_sessions(&self) -> u64 {
        self.steps().map(|step| step.plan.stranded_sessions()).sum()
    }

    fn steps(&self) -> impl Iterator<Item = &AgendaStep> {
        self.0.iter().flat_map(|stage| match stage {
            AgendaStage::NotTried(..) => &[][..],
            AgendaStage::Together(steps) => steps,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::stream::Protocol;

    const HOURS: Option<Duration> = Some(Duration::from_secs(4 * 3600));

    fn faults(own_pod: bool) -> RunOptions {
        RunOptions {
            scenarios: Scenario::FAULTS.into(),
            sizes: Sizes { deaf_port: Some(9), ..Sizes::default() },
            style: ClientStyle {
                protocol: Protocol::Spdy,
                ping_interval: Duration::from_secs(5),
                always_v5: false,
            },
            follows_kubectl: true,
            metrics: true,
            own_pod,
            label: None,
        }
    }

    fn behind(deadlines: &str) -> Survey {
        let hangup =
            AnnouncedDeadlines::parse(&format!("version=1 upgrade=30s half-close=30s {deadlines}")).unwrap();
        Survey { hangup: Some(hangup), kubelet_idle: Some(Duration::from_secs(20)), ..Survey::default() }
    }

    fn advice(request: &RunOptions, survey: &Survey) -> Vec<String> {
        let agenda = request.agenda(survey);
        let pending =
            agenda.steps().flat_map(|step| step.settle_outlasted.iter().chain(&step.idle_outlasted));
        pending.map(|pending| pending.wait_longer.clone()).collect()
    }

    #[test]
    fn knows_which_waits_are_too_short_to_call_a_fault() {
        let (mut request, stock) = (faults(true), Survey { kubelet_idle: HOURS, ..Survey::default() });
        let defaults = behind("blind-stall=5m idle=4h");
        assert_eq!(advice(&request, &stock), ["--idle-timeout 4h"]);
        assert_eq!(advice(&request, &defaults), ["--settle 6m", "--settle 6m", "--idle-timeout 4h"]);
        for decided in
            ["blind-stall=20s idle=30s", "blind-stall=0 idle=0", "blind-stall=5m idle=30s guard=takeover"]
        {
            assert!(advice(&request, &behind(decided)).is_empty(), "{decided}");
        }
        request.sizes.settle = Some(Duration::from_secs(360));
        request.sizes.idle_timeout = HOURS;
        assert!(advice(&request, &defaults).is_empty(), "the advice was followed");
    }

    #[test]
    fn in_the_users_pod_scenarios_run_alone_and_outlast_the_default_deadlines() {
        let (request, defaults) = (faults(false), behind("blind-stall=5m idle=4h"));
        assert!(advice(&request, &defaults).is_empty());
        let stages = request.agenda(&defaults).0;
        assert!(matches!(
            stages[..],
            [_, _, _, _, _, _, _, _, AgendaStage::NotTried(Scenario::IdlePings, _)]
        ));
        assert!(
            matches!(&faults(true).agenda(&defaults).0[5..], [AgendaStage::Together(steps)] if steps.len() == 4)
        );
    }
}
