//! Finds the host's firewall rules that name a port.

use std::process::Command;

use crate::nftables::TABLE_PREFIX;

/// `nft` does not show the legacy tables, and older ones cannot spell out what iptables wrote.
const LISTINGS: [&[&str]; 5] = [
    &["nft", "-nn", "list", "ruleset"],
    &["iptables-nft-save"],
    &["ip6tables-nft-save"],
    &["iptables-legacy-save"],
    &["ip6tables-legacy-save"],
];

#[derive(Debug, PartialEq, Eq)]
pub struct FirewallRule {
    pub text: String,
    /// The rule is DNAT or REDIRECT, after which rules about the port no longer match.
    pub translates: bool,
}

/// `None` if no tool could list any rules.
pub fn rules_naming(port: u16) -> Option<Vec<FirewallRule>> {
    let list = |command: &&[&str]| {
        // Listing a legacy table would load its module.
        let names = if command[0].starts_with("ip6") {
            "/proc/net/ip6_tables_names"
        } else {
            "/proc/net/ip_tables_names"
        };
        if command[0].contains("legacy") && std::fs::read(names).unwrap_or_default().is_empty() {
            return None;
        }
        let output = Command::new(command[0]).args(&command[1..]).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let listings: Vec<_> = LISTINGS.iter().filter_map(list).collect();
    (!listings.is_empty()).then(|| listings.iter().flat_map(|listing| find(listing, port)).collect())
}

fn find(listing: &str, port: u16) -> Vec<FirewallRule> {
    let mut ours = false;
    let mut rules = Vec::new();
    for line in listing.lines().map(str::trim) {
        if let Some(table) = line.strip_prefix("table ") {
            ours = table.split(' ').nth(1).is_some_and(|name| name.starts_with(TABLE_PREFIX));
        }
        if !ours && names(line, port) {
            let translates =
                line.split(' ').any(|word| ["redirect", "dnat", "REDIRECT", "DNAT"].contains(&word));
            rules.push(FirewallRule { text: line.into(), translates });
        }
    }
    rules
}

/// Reads what follows `dport`, `--dport` or `--dports`: a port, a range, or a list of them.
fn names(line: &str, port: u16) -> bool {
    let covers = |item: &str| {
        let (low, high) = item.split_once(['-', ':']).unwrap_or((item, item));
        low.parse().is_ok_and(|low: u16| low <= port) && high.parse().is_ok_and(|high: u16| port <= high)
    };
    line.split("dport").skip(1).any(|rest| {
        let mut ports =
            rest.split(|c: char| c.is_ascii_alphabetic()).skip(usize::from(rest.starts_with('s')));
        ports.next().unwrap_or_default().split([' ', ',', '{', '}']).any(covers)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_port_alone_in_lists_and_in_ranges() {
        for line in [
            "ip saddr != 10.0.0.0/8 tcp dport 10250 drop",
            "tcp dport { 22, 10250, 30000 } accept",
            "tcp dport 10248-10259 accept",
            "-A INPUT -p tcp -m tcp --dport 10250 -j DROP",
            "-A INPUT -p tcp -m multiport --dports 22,10000:11000 -j ACCEPT",
        ] {
            assert!(names(line, 10250), "{line}");
        }
        for line in ["tcp dport 22 counter packets 10250", "tcp sport 10250 accept", "--dport 1025 -j DROP"] {
            assert!(!names(line, 10250), "{line}");
        }
    }

    #[test]
    fn leaves_out_our_own_table() {
        let listing = "table inet hangup_4 {\n tcp dport 10250 accept\n}\ntable ip nat {\n tcp dport 10250 redirect to :1\n}";
        assert_eq!(
            find(listing, 10250),
            [FirewallRule { text: "tcp dport 10250 redirect to :1".into(), translates: true }]
        );
    }
}
