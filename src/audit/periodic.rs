//! The audit that `serve` repeats, and its gauges.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use metrics::gauge;

use super::{AddressPool, AuditConfig, AuditReport, Check, FindingKind, Sessions};
use crate::host::age;
use crate::model::text;
use crate::telemetry::catalog::{
    self, NODE_CHECK_UP, NODE_FINDINGS, NODE_LAST_AUDIT, NODE_POOL_ADDRESSES, NODE_POOL_LEASES, NODE_UNJUDGED,
};

/// Pools are named by the node's files, so their labels need a bound of their own.
const MAX_POOLS: usize = 32;

pub fn run(config: &AuditConfig, interval: Duration, sessions: Sessions<'_>) -> ! {
    let mut metrics = AuditMetrics::new(&config.checks);
    let mut unknown_before = Vec::new();
    loop {
        let report = super::audit(config, sessions);
        metrics.record(&report);
        for (check, why) in report.unknown.iter().filter(|(check, _)| !unknown_before.contains(check)) {
            tracing::warn!(check = check.label(), why = text::escaped(why), "the node audit cannot decide");
        }
        unknown_before = report.unknown.iter().map(|(check, _)| *check).collect();
        std::thread::sleep(interval);
    }
}

struct AuditMetrics {
    checks: Vec<Check>,
    /// The network and subnet of every pool that has a series.
    pools: BTreeSet<(String, String)>,
}

impl AuditMetrics {
    fn new(checks: &[Check]) -> Self {
        // A check that does not run must have no series, so those with labels do not start at zero.
        catalog::NODE_AUDIT.iter().for_each(|family| family.describe());
        NODE_UNJUDGED.0.register();
        NODE_LAST_AUDIT.0.register();
        Self { checks: checks.into(), pools: BTreeSet::new() }
    }

    /// An unknown check keeps its last figures: a runtime that is down has not cured anything.
    fn record(&mut self, report: &AuditReport) {
        for check in self.checks.clone() {
            let up = report.unknown.iter().all(|(unknown, _)| *unknown != check);
            NODE_CHECK_UP.gauge([check.label()]).set(u8::from(up));
            for kind in FindingKind::ALL.iter().filter(|kind| kind.check() == check) {
                let series = NODE_FINDINGS.gauge([kind.label()]);
                let found = report.findings.iter().filter(|finding| finding.kind == *kind);
                if up {
                    series.set(found.map(|finding| finding.count).sum::<usize>() as f64);
                }
            }
            if up && check == Check::Network {
                self.record_pools(report);
            }
        }
        NODE_UNJUDGED.gauge([]).set(report.unjudged.len() as f64);
        NODE_LAST_AUDIT.gauge([]).set(age(SystemTime::now(), SystemTime::UNIX_EPOCH));
    }

    fn record_pools(&mut self, report: &AuditReport) {
        let name_of = |pool: &AddressPool| (text::printable(&pool.network), pool.subnet.clone());
        for pool in &report.pools {
            if self.pools.len() < MAX_POOLS {
                self.pools.insert(name_of(pool));
            }
        }
        for name in &self.pools {
            let pool = report.pools.iter().find(|pool| name_of(pool) == *name);
            let labels = [("network", name.0.clone()), ("subnet", name.1.clone())];
            gauge!(NODE_POOL_LEASES.0.name, &labels).set(pool.map_or(0, |pool| pool.leases) as f64);
            gauge!(NODE_POOL_ADDRESSES.0.name, &labels).set(pool.map_or(0, |pool| pool.addresses) as f64);
        }
    }
}

#[cfg(test)]
mod tests {
    use metrics_exporter_prometheus::PrometheusBuilder;

    use super::super::Finding;
    use super::*;

    fn scrape_after(reports: &[AuditReport]) -> String {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, || {
            let mut metrics = AuditMetrics::new(&[Check::Network]);
            reports.iter().for_each(|report| metrics.record(report));
        });
        recorder.handle().render()
    }

    fn report(pools: usize) -> AuditReport {
        let pool = |number: usize| AddressPool {
            network: format!("n{number}"),
            subnet: "s".into(),
            leases: 4,
            addresses: 5,
        };
        let findings = vec![Finding::unreadable("f".as_ref(), Duration::ZERO, "")];
        AuditReport { findings, pools: (0..pools).map(pool).collect(), ..AuditReport::default() }
    }

    #[test]
    fn an_unknown_check_keeps_its_figures_and_a_clean_one_clears_them() {
        let down = AuditReport { unknown: vec![(Check::Network, String::new())], ..Default::default() };
        for (second, up, found, leases) in [(down, 0, 1, 4), (AuditReport::default(), 1, 0, 0)] {
            let text = scrape_after(&[report(1), second]);
            for line in [
                format!("hangup_node_check_up{{check=\"network\"}} {up}\n"),
                format!("hangup_node_findings{{kind=\"unreadable_file\"}} {found}\n"),
                format!("hangup_node_pool_leases{{network=\"n0\",subnet=\"s\"}} {leases}\n"),
            ] {
                assert!(text.contains(&line), "{text}");
            }
        }
    }

    #[test]
    fn the_catalog_lists_every_check_and_kind() {
        assert_eq!((catalog::AUDIT_CHECKS, catalog::FINDING_KINDS), (Check::LABELS, FindingKind::LABELS));
    }

    #[test]
    fn pools_have_a_bound() {
        assert_eq!(
            scrape_after(&[report(100)])
                .lines()
                .filter(|line| line.starts_with(NODE_POOL_LEASES.0.name))
                .count(),
            MAX_POOLS
        );
    }
}
