//! Checks that the kubelet's traffic reaches hangup, and that no firewall rule is slipped past.

use std::net::SocketAddr;
use std::path::Path;

use super::finding::{Check, Finding};
use crate::admin::protocol::Process;
use crate::admin::{client, socket};
use crate::setup::firewall::{self, Rule};

const PROXY: Check = Check("proxy");
const REDIRECT: Check = Check("redirect");
const FIREWALL: Check = Check("firewall");
const PACING: Check = Check("pacing");
/// From this release, the kubelet answers the pings of WebSocket sessions itself.
const FIRST_UNPACED_MINOR: u32 = 36;

pub fn check(admin_socket: Option<&Path>, upstream: SocketAddr) -> Vec<Finding> {
    let start = "start the DaemonSet or `systemctl start hangup`; if it is running, see its log";
    let mut findings = Vec::new();
    match socket::path(admin_socket).and_then(|path| client::processes(&path)) {
        Err(error) => findings.push(PROXY.fail(format!("{error:#}"), start)),
        Ok(answers) => {
            let hung = |error| PROXY.fail(format!("{error:#}"), "restart that process");
            findings.extend(answers.failures.iter().map(hung));
            let serving: Vec<_> = answers.found.iter().filter(|process| !process.draining).collect();
            if serving.is_empty() {
                findings.push(PROXY.fail("every process that answers is draining", start));
            }
            findings.extend(serving.into_iter().flat_map(|process| [readiness(process), placement(process)]));
        }
    }
    let port = upstream.port();
    match firewall::rules_naming(port) {
        Some(rules) => findings.extend(rules_about(port, &rules)),
        None => findings.push(
            FIREWALL
                .warn("cannot list the rules", "run this as root, with `nft` or `iptables-save` installed"),
        ),
    }
    findings
}

pub fn pacing(minor: Option<u32>) -> Finding {
    let fix = "keep --backstop on, which frees such a kubelet afterwards, or set the feature gate \
               ExtendWebSocketsToKubelet=false";
    match minor {
        Some(minor) if minor < FIRST_UNPACED_MINOR => {
            PACING.ok(format!("it guards every protocol on Kubernetes 1.{minor}"))
        }
        Some(minor) => PACING.warn(
            format!("on Kubernetes 1.{minor} it cannot keep WebSocket sessions from blocking the kubelet"),
            fix,
        ),
        None => PACING.warn(
            "no running kubelet tells its version; from 1.36, pacing cannot guard WebSocket sessions",
            fix,
        ),
    }
}

fn readiness(process: &Process) -> Finding {
    let listen = process.addresses.listen;
    match &process.not_ready {
        None => PROXY.ok(format!("ready on {listen}")),
        Some(why) => PROXY.fail(
            format!("not ready on {listen}: {why}"),
            "fix the failures above; it becomes ready by itself",
        ),
    }
}

fn placement(process: &Process) -> Finding {
    let (own, kubelet) = (process.addresses.listen.port(), process.addresses.upstream.port());
    match process.redirect_active {
        Some(true) => REDIRECT.ok(format!("new connections to port {kubelet} come to hangup{}", exception())),
        Some(false) => REDIRECT.fail(
            "off, so new connections go straight to the kubelet",
            "it comes on when the proxy is ready",
        ),
        None if own == kubelet => REDIRECT.ok(format!("not needed: hangup itself listens on port {own}")),
        None => REDIRECT.warn(
            format!("hangup does not steer port {kubelet} to its port {own}"),
            "add --redirect, unless a rule of your own does that",
        ),
    }
}

/// Bridge netfilter runs our rule before the point where the kernel forgets which socket it chose.
fn exception() -> &'static str {
    let filtered = std::fs::read("/proc/sys/net/bridge/bridge-nf-call-iptables")
        .is_ok_and(|value| value.starts_with(b"1"));
    if filtered { ", but for those of this node's own pods, if they are on a bridge" } else { "" }
}

fn rules_about(port: u16, rules: &[Rule]) -> Vec<Finding> {
    if rules.is_empty() {
        return vec![FIREWALL.ok(format!("no rule names port {port}"))];
    }
    let finding = |rule: &Rule| match rule.translates {
        true => FIREWALL.warn(
            format!(
                "this rule rewrites traffic for port {port}, which then slips past filters on that port: {}",
                rule.text
            ),
            "if it leads to hangup, remove it and use --redirect, which keeps the port",
        ),
        false => FIREWALL
            .ok(format!("this rule names port {port}, and --redirect leaves it in force: {}", rule.text)),
    };
    rules.iter().map(finding).collect()
}

#[cfg(test)]
mod tests {
    use super::super::Verdict;
    use super::*;

    #[test]
    fn warns_about_pacing_from_1_36() {
        assert_eq!(
            [Some(35), Some(36), None].map(|minor| pacing(minor).verdict),
            [Verdict::Ok, Verdict::Warn, Verdict::Warn]
        );
    }
}
