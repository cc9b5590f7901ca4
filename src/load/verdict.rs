//! Turns a scenario's numbers into a verdict and one line of detail.

use super::record::{Counts, Gauge, Outcome, Verdict};
use super::size;

/// The kubelet holds a socket to the client and one to the runtime.
const FDS_PER_SESSION: u64 = 2;

/// The gauge at rest: its highest reading, with room for `floor` and for the swing that it showed.
pub fn at_rest(readings: impl Iterator<Item = u64> + Clone, floor: u64) -> Option<Gauge> {
    let (low, high) = (readings.clone().min()?, readings.max()?);
    Some(Gauge { before: high, peak: high, after: high, allowance: floor + (high - low).min(floor) })
}

pub fn judge(outcome: &Outcome) -> (Verdict, String) {
    let Counts { sessions, failed, damaged, overstayed, bytes, lost_bytes } = outcome.counts;
    let mut findings = Vec::new();
    if overstayed > 0 {
        findings
            .push((Verdict::NoIdleTimeout, format!("{overstayed} of {sessions} outlived the idle timeout")));
    } else if let Some(fds) = outcome.fds.filter(Gauge::leaked) {
        findings.push((Verdict::Leak, format!("{} fds stayed open after {sessions} sessions", fds.growth())));
    } else if let Some(goroutines) = outcome.goroutines.filter(Gauge::leaked) {
        findings.push((
            Verdict::Leak,
            format!("{} goroutines stayed after {sessions} sessions", goroutines.growth()),
        ));
    }
    if damaged > 0 {
        let lost = size::format(lost_bytes);
        findings.push((
            Verdict::LostOutput,
            format!("{damaged} of {sessions} cut short or altered, {lost} lost"),
        ));
    }
    if failed > 0 {
        let error = outcome.first_error.as_deref().unwrap_or("no reason given");
        findings.push((Verdict::Failed, format!("{failed} of {sessions} failed: {error}")));
    }
    if let Some((verdict, _)) = findings.first() {
        return (*verdict, findings.iter().map(|(_, detail)| &**detail).collect::<Vec<_>>().join("; "));
    }
    let mut detail = format!("{sessions} session{}", if sessions == 1 { "" } else { "s" });
    if bytes > 0 {
        let rate = (bytes as f64 / outcome.work_s) as u64;
        detail += &format!(", {} whole at {}/s", size::format(bytes), size::format(rate));
    }
    (Verdict::Ok, detail)
}

/// Says so if a leak of every session would still pass for noise.
pub fn too_few(sessions: u64, fds: Gauge) -> Option<String> {
    let needed = fds.allowance / FDS_PER_SESSION + 1;
    (sessions < needed).then(|| format!("a leak would hide in the noise; use --sessions {needed} or more"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gauge(after: u64) -> Option<Gauge> {
        at_rest([20, 22, 21].into_iter(), 4).map(|rest| Gauge { after, ..rest })
    }

    #[test]
    fn allows_for_noise_and_no_more() {
        for (after, verdict) in [(10, Verdict::Ok), (28, Verdict::Ok), (29, Verdict::Leak)] {
            assert_eq!(judge(&Outcome { fds: gauge(after), ..Outcome::default() }).0, verdict);
            assert_eq!(
                judge(&Outcome { fds: gauge(22), goroutines: gauge(after), ..Outcome::default() }).0,
                verdict
            );
        }
    }

    #[test]
    fn a_wild_swing_does_not_excuse_a_leak() {
        assert_eq!(at_rest([20, 500].into_iter(), 4).unwrap().allowance, 8);
    }

    #[test]
    fn reports_every_finding() {
        let counts = Counts { sessions: 9, failed: 1, damaged: 2, lost_bytes: 3, ..Counts::default() };
        let (verdict, detail) =
            judge(&Outcome { counts, first_error: Some("refused".into()), ..Outcome::default() });
        assert_eq!(verdict, Verdict::LostOutput);
        assert_eq!(detail, "2 of 9 cut short or altered, 3 B lost; 1 of 9 failed: refused");
    }

    #[test]
    fn knows_when_it_cannot_tell() {
        assert!(too_few(3, gauge(22).unwrap()).is_some_and(|why| why.contains("--sessions 4")));
        assert_eq!(too_few(4, gauge(22).unwrap()), None);
    }
}
