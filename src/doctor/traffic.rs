//! Checks that the kubelet's traffic reaches hangup, and that no firewall rule is slipped past.

use super::diagnosis::{Diagnosis, DoctorCheck};
use super::place::Place;
use crate::admin::client::Answers;
use crate::admin::protocol::{Handling, ProcessStatus};
use crate::model::GuardLabel;
use crate::redirect::STOOD_DOWN;
use crate::setup::firewall::{self, FirewallRule};

const PROXY: DoctorCheck = DoctorCheck("proxy");
const REDIRECT: DoctorCheck = DoctorCheck("redirect");
const FIREWALL: DoctorCheck = DoctorCheck("firewall");
const PACING: DoctorCheck = DoctorCheck("pacing");
const BACKSTOP: DoctorCheck = DoctorCheck("backstop");
const TRANSLATION: DoctorCheck = DoctorCheck("translation");
/// From this release kubectl speaks WebSocket, which the apiserver translates,
const FIRST_WEBSOCKET_MINOR: u32 = 30;
/// and from this one the kubelet does.
const FIRST_TRANSLATING_MINOR: u32 = 36;

pub struct NodeFacts {
    pub place: Place,
    pub kubelet_port: u16,
    /// The 34 of the kubelet's 1.34.
    pub minor: Option<u32>,
    /// Whether an earlier check has failed, and so may explain a process that is not ready.
    pub has_failures: bool,
}

pub fn check(answers: &anyhow::Result<Answers<ProcessStatus>>, node: &NodeFacts) -> Vec<Diagnosis> {
    let start = "start the DaemonSet or `systemctl start hangup`; if it is running, see its log";
    let mut findings = Vec::new();
    match answers {
        Err(error) => findings.push(PROXY.fail(format!("{error:#}"), start)),
        Ok(answers) => {
            let hung = |error| PROXY.fail(format!("{error:#}"), "restart that process");
            findings.extend(answers.failures.iter().map(hung));
            let serving: Vec<_> = answers.found.iter().filter(|process| !process.draining).collect();
            if serving.is_empty() {
                findings.push(PROXY.fail("every process that answers is draining", start));
            }
            for process in serving {
                findings.extend([readiness(process, node), placement(process)]);
                if let Some(handling) = &process.handling {
                    findings.extend([guard(handling), translation(handling.translates, node.minor)]);
                    findings.extend(handling.backstop_obstacle.as_deref().map(backstop));
                }
            }
        }
    }
    if !findings.iter().any(|finding| finding.check == PACING.0) {
        findings.push(PACING.warn("no serving process tells how it guards sessions", start));
    }
    let port = node.kubelet_port;
    match firewall::rules_naming(port) {
        Some(rules) => findings.extend(rules_about(port, &rules)),
        None => {
            let fix = "run this as root, with `nft` or `iptables-save` installed";
            findings.push(node.place.unchecked(FIREWALL, "cannot list the rules", fix));
        }
    }
    findings
}

/// Which guard keeps a session from leaving the kubelet blocked.
fn guard(handling: &Handling) -> Diagnosis {
    let guard_is = |label: GuardLabel| handling.guard == label.label();
    let fix = "the takeover needs --takeover on, NET_ADMIN, the host's network, and no TLS to the runtime";
    match &handling.guard_obstacle {
        None if guard_is(GuardLabel::Takeover) => PACING.ok("not needed: sessions are taken over"),
        None => PACING.ok("not in use; the takeover is unproven until the first session has been taken over"),
        Some(why) if guard_is(GuardLabel::Pacer) => PACING.warn(
            format!(
                "sessions are paced, which can stall a port-forward and time out a WebSocket upload: {why}"
            ),
            fix,
        ),
        Some(why) => PACING.warn(format!("sessions have no guard, so the kubelet can leak: {why}"), fix),
    }
}

fn backstop(obstacle: &str) -> Diagnosis {
    BACKSTOP.warn(
        format!("a socket that a session strands in the kubelet stays there: {obstacle}"),
        "give hangup what it lacks, or use --backstop off and free such sockets with `hangup node reclaim`",
    )
}

/// Where kubectl's WebSocket ends.
fn translation(translates: bool, minor: Option<u32>) -> Diagnosis {
    let gates = "TranslateStreamCloseWebsocketRequests=false,PortForwardWebsockets=false";
    match minor {
        Some(minor @ FIRST_WEBSOCKET_MINOR..FIRST_TRANSLATING_MINOR) if translates => TRANSLATION.ok(format!(
            "hangup ends the WebSockets that reach it; on 1.{minor} kubectl's do only with the apiserver's \
             --feature-gates={gates}, without which a slow download can lose its end"
        )),
        _ if translates => TRANSLATION.ok("hangup ends WebSocket v5 and the port-forward tunnel"),
        Some(..FIRST_TRANSLATING_MINOR) => TRANSLATION.ok("off; this kubelet translates nothing either"),
        Some(_) | None => TRANSLATION.warn(
            "off; from 1.36 the kubelet then translates WebSocket, and can leak, lose output and invent a success",
            "use --translate on",
        ),
    }
}

fn readiness(process: &ProcessStatus, node: &NodeFacts) -> Diagnosis {
    let listen = process.addresses.listen;
    match &process.not_ready {
        None if process.observing => {
            PROXY.ok(format!("ready on {listen}; with --observe, no idle or stall deadline ends a session"))
        }
        None => PROXY.ok(format!("ready on {listen}")),
        Some(why) => {
            let fix = match &process.refused {
                _ if why.starts_with(STOOD_DOWN) => {
                    "look in `nft list ruleset`, `iptables-save` and `ip rule` for a rule that matches sockets, \
                     their owners or marks, and exempt the kubelet's port from it; the redirect comes back by \
                     itself, or at once when hangup restarts"
                }
                _ if node.has_failures => "fix the failures above; it becomes ready by itself",
                Some(refused) => &refused.fix,
                None => {
                    "it becomes ready once that is mended; if it is untrue of the node, then the process has \
                     other flags or mounts than this command, or must be restarted"
                }
            };
            PROXY.fail(format!("not ready on {listen}: {why}"), fix)
        }
    }
}

fn placement(process: &ProcessStatus) -> Diagnosis {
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

fn rules_about(port: u16, rules: &[FirewallRule]) -> Vec<Diagnosis> {
    if rules.is_empty() {
        return vec![FIREWALL.ok(format!("no rule names port {port}"))];
    }
    let finding = |rule: &FirewallRule| match rule.translates {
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
    use super::super::Severity;
    use super::*;

    #[test]
    fn warns_where_the_kubelet_may_translate_instead_of_us() {
        let verdicts =
            |translates| [Some(35), Some(36), None].map(|minor| translation(translates, minor).verdict);
        assert_eq!(verdicts(false), [Severity::Ok, Severity::Warn, Severity::Warn]);
        assert_eq!(verdicts(true), [Severity::Ok; 3]);
    }

    #[test]
    fn warns_of_pacing_and_names_its_cause() {
        let check = |name: &str, obstacle: Option<&str>| {
            guard(&Handling {
                guard: name.into(),
                guard_obstacle: obstacle.map(Into::into),
                backstop_obstacle: None,
                translates: true,
            })
        };
        assert_eq!(check("takeover", None).verdict, Severity::Ok);
        assert!(check("unproven", None).detail.contains("unproven"));
        for (name, says) in [("pacer", "are paced"), ("none", "no guard")] {
            let finding = check(name, Some("it needs NET_ADMIN"));
            assert!(finding.verdict == Severity::Warn && finding.detail.contains("NET_ADMIN"));
            assert!(finding.detail.contains(says));
        }
    }
}
