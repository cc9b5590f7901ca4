//! Turns a scenario's numbers into a verdict and one line of detail.

use super::agenda::{AgendaStep, PendingDeadline};
use super::results::{Gauge, LoadVerdict, ScenarioResult, TrialCounts};
use super::size;
use crate::model::duration;

/// The kubelet holds a socket to the client and one to the runtime.
pub const FDS_PER_SESSION: u64 = 2;

/// The gauge at rest: its highest reading, with room for `floor` and for the swing that it showed.
pub fn at_rest(readings: impl Iterator<Item = u64> + Clone, floor: u64) -> Option<Gauge> {
    let (low, high) = (readings.clone().min()?, readings.max()?);
    Some(Gauge { before: high, peak: high, after: high, allowance: floor + (high - low).min(floor) })
}

/// Fills in the verdict and the detail.
pub fn judge(mut outcome: ScenarioResult, step: &AgendaStep) -> ScenarioResult {
    let TrialCounts { sessions, failed, damaged, overstayed, bytes, lost_bytes, hidden_cuts, .. } =
        outcome.counts;
    let (mut findings, mut pending) = (Vec::new(), None);
    let leaked = [(outcome.fds, "fds", "stayed open"), (outcome.goroutines, "goroutines", "stayed")]
        .into_iter()
        .find_map(|(gauge, unit, verb)| Some((gauge.filter(Gauge::leaked)?.growth(), unit, verb)));
    if overstayed > 0 {
        if let Some(deadline) = &step.idle_outlasted {
            outcome.counts.overstayed = 0;
            pending = Some((format!("{overstayed} of {sessions} were not ended"), deadline));
        } else {
            findings.push((
                LoadVerdict::NoIdleTimeout,
                format!("{overstayed} of {sessions} outlived the idle timeout"),
            ));
        }
    } else if let Some((count, unit, verb)) = leaked {
        match &step.settle_outlasted {
            Some(deadline) => pending = Some((format!("{count} {unit} were not freed"), deadline)),
            None => {
                findings.push((LoadVerdict::Leak, format!("{count} {unit} {verb} after {sessions} sessions")))
            }
        }
    }
    if damaged > 0 {
        let mut detail =
            format!("{damaged} of {sessions} cut short or altered, {} lost", size::format(lost_bytes));
        if hidden_cuts > 0 {
            detail += &format!("; kubectl would exit 0 for {hidden_cuts}");
        }
        findings.push((LoadVerdict::LostOutput, detail));
    }
    if failed > 0 {
        let error = outcome.first_error.as_deref().unwrap_or("no reason given");
        findings.push((LoadVerdict::Failed, format!("{failed} of {sessions} failed: {error}")));
    }
    if let Some((what, PendingDeadline { waited, deadline, name, wait_longer })) = pending {
        let [waited, deadline] = [*waited, *deadline].map(duration::format);
        let detail = format!("{name} is {deadline}; {what} in the {waited} that the run waited");
        outcome.deadline = Some(deadline);
        findings.push((LoadVerdict::Inconclusive, detail));
        outcome.wait_longer = Some(wait_longer.clone());
    }
    if findings.is_empty() && step.plan.scenario.only_finds_leaks() {
        findings.extend(
            outcome.fds.and_then(|fds| too_few(sessions, fds)).map(|why| (LoadVerdict::Inconclusive, why)),
        );
    }
    if let Some((verdict, _)) = findings.first() {
        let detail = findings.iter().map(|(_, detail)| &**detail).collect::<Vec<_>>().join("; ");
        return ScenarioResult { verdict: *verdict, detail, ..outcome };
    }
    let mut detail = format!("{sessions} session{}", if sessions == 1 { "" } else { "s" });
    if outcome.read_rate.is_some() {
        detail += &format!(", {} whole", size::format(bytes));
    } else if bytes > 0 {
        let rate = (bytes as f64 / outcome.work_s) as u64;
        detail += &format!(", {} whole at {}/s", size::format(bytes), size::format(rate));
    }
    ScenarioResult { verdict: LoadVerdict::Ok, detail, ..outcome }
}

/// Says so if a leak of every session would still pass for noise.
fn too_few(sessions: u64, fds: Gauge) -> Option<String> {
    let needed = fds.allowance / FDS_PER_SESSION + 1;
    (sessions < needed).then(|| format!("a leak would hide in the noise; use --sessions {needed} or more"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::load::scenario::{Scenario, Sizes};
    use crate::load::stream::Protocol;

    fn step() -> AgendaStep {
        let plan = Scenario::ExecLoop.plan(Protocol::Spdy, Sizes::default()).unwrap();
        AgendaStep { plan, settle_outlasted: None, idle_outlasted: None }
    }

    fn gauge(after: u64) -> Option<Gauge> {
        at_rest([20, 22, 21].into_iter(), 4).map(|rest| Gauge { after, ..rest })
    }

    #[test]
    fn allows_for_noise_and_no_more() {
        for (after, verdict) in [(10, LoadVerdict::Ok), (28, LoadVerdict::Ok), (29, LoadVerdict::Leak)] {
            for (fds, goroutines) in [(gauge(after), None), (gauge(22), gauge(after))] {
                assert_eq!(
                    judge(ScenarioResult { fds, goroutines, ..ScenarioResult::default() }, &step()).verdict,
                    verdict
                );
            }
        }
    }

    #[test]
    fn a_pending_deadline_excuses_open_fds_and_nothing_else() {
        let pending = PendingDeadline {
            waited: Duration::from_secs(15),
            deadline: Duration::from_secs(300),
            name: "the deadline",
            wait_longer: "--flag".into(),
        };
        let step = AgendaStep { settle_outlasted: Some(pending), ..step() };
        for (after, damaged, verdict) in
            [(22, 0, LoadVerdict::Ok), (42, 0, LoadVerdict::Inconclusive), (42, 1, LoadVerdict::LostOutput)]
        {
            let counts = TrialCounts { damaged, ..TrialCounts::default() };
            let outcome =
                judge(ScenarioResult { fds: gauge(after), counts, ..ScenarioResult::default() }, &step);
            assert_eq!((outcome.verdict, outcome.wait_longer.is_some()), (verdict, after == 42));
            assert_eq!(outcome.configured(), (verdict == LoadVerdict::Inconclusive).then_some("5m"));
        }
    }

    #[test]
    fn a_wild_swing_does_not_excuse_a_leak() {
        assert_eq!(at_rest([20, 500].into_iter(), 4).unwrap().allowance, 8);
    }

    #[test]
    fn reports_every_finding() {
        let counts =
            TrialCounts { sessions: 9, failed: 1, damaged: 2, lost_bytes: 3, ..TrialCounts::default() };
        let ScenarioResult { verdict, detail, .. } = judge(
            ScenarioResult { counts, first_error: Some("refused".into()), ..ScenarioResult::default() },
            &step(),
        );
        assert_eq!(verdict, LoadVerdict::LostOutput);
        assert_eq!(detail, "2 of 9 cut short or altered, 3 B lost; 1 of 9 failed: refused");
    }

    #[test]
    fn knows_when_it_cannot_tell() {
        assert!(too_few(3, gauge(22).unwrap()).is_some_and(|why| why.contains("--sessions 4")));
        assert_eq!(too_few(4, gauge(22).unwrap()), None);
    }
}
