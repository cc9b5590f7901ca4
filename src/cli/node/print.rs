//! A node's report, for people and for programs.

use std::time::Duration;

use comfy_table::{Table, presets};
use serde_json::json;

use crate::audit::{AuditReport, Check, Finding, ReclaimOutcome};
use crate::model::duration;
use crate::model::text::escaped;

const JSON_VERSION: u32 = 1;

pub fn table(report: &AuditReport, min_age: Duration) -> String {
    let pools = report.pools.iter().map(|pool| {
        let percent = (pool.leases * 100).checked_div(pool.addresses).unwrap_or(100);
        [
            escaped(&pool.network),
            pool.subnet.clone(),
            format!("{} of {} ({percent}%)", pool.leases, pool.addresses),
        ]
    });
    let findings = report.findings.iter().map(|finding| {
        let plan = finding
            .remedy
            .plan()
            .map_or_else(|why| format!("leave: {why}"), |action| format!("reclaim: {action}"));
        let evidence = finding.evidence.iter().map(|line| format!("  {line}"));
        let lines = [finding.subject.clone()].into_iter().chain(evidence).chain([format!("  -> {plan}")]);
        [
            finding.kind.label().into(),
            escaped(finding.pod.as_deref().unwrap_or("-")),
            duration::format(finding.age),
            lines.map(|line| escaped(&line)).collect::<Vec<_>>().join("\n"),
        ]
    });
    let mut text = columns(["NETWORK", "SUBNET", "LEASED"], pools)
        + &columns(["KIND", "POD", "AGE", "FINDING"], findings);
    for (check, why) in &report.unknown {
        text += &format!("unknown: {}: {}\n", check.label(), escaped(why));
    }
    for (check, what) in &report.unjudged {
        text += &format!("not judged: {}: {}\n", check.label(), escaped(what));
    }
    if report.findings.is_empty() && report.is_complete() {
        text += &format!("No leak is older than {}.\n", duration::format(min_age));
    }
    text
}

pub fn outcome(finding: &Finding, outcome: &ReclaimOutcome) -> String {
    let reason = outcome.reason().map(|why| format!(": {why}")).unwrap_or_default();
    escaped(&format!("{}: {}{reason}", outcome.label(), finding.subject)) + "\n"
}

/// `outcomes` follows the findings, and is empty unless the plan was carried out.
pub fn json(report: &AuditReport, outcomes: &[ReclaimOutcome]) -> String {
    let findings = report.findings.iter().enumerate().map(|(index, finding)| {
        let (plan, outcome) = (finding.remedy.plan(), outcomes.get(index));
        json!({
            "kind": finding.kind.label(),
            "subject": escaped(&finding.subject),
            "pod": finding.pod.as_deref().map(escaped),
            "age_seconds": finding.age.as_secs(),
            "count": finding.count,
            "evidence": finding.evidence.iter().map(|line| escaped(line)).collect::<Vec<_>>(),
            "action": plan.as_deref().ok().map(escaped),
            "outcome": outcome.map(ReclaimOutcome::label),
            "reason": outcome.map_or(plan.err(), ReclaimOutcome::reason).map(escaped),
        })
    });
    let pools = report.pools.iter().map(|pool| {
        json!({"network": escaped(&pool.network), "subnet": pool.subnet, "leases": pool.leases, "addresses": pool.addresses})
    });
    let doubt = |(check, why): &(Check, String)| json!({"check": check.label(), "reason": escaped(why)});
    let mut json = json!({
        "version": JSON_VERSION,
        "findings": findings.collect::<Vec<_>>(),
        "pools": pools.collect::<Vec<_>>(),
        "unknown": report.unknown.iter().map(doubt).collect::<Vec<_>>(),
    });
    if !report.unjudged.is_empty() {
        json["unjudged"] = report.unjudged.iter().map(doubt).collect();
    }
    format!("{json:#}\n")
}

fn columns<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    if table.is_empty() { String::new() } else { table.trim_fmt() + "\n\n" }
}
