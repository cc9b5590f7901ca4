//! The operator's rules: which sessions get other deadlines, and whose commands are hung up.

mod follow;
mod parse;
mod reach;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use glob::Pattern;

use crate::model::{Kind, Target, labels};
pub use follow::Follower;

/// The rules of one file, in its order.
#[derive(Debug, Default, PartialEq)]
pub struct Rules(Vec<Arc<Rule>>);

/// What a rule leaves out comes from the flags. A duration of zero turns a deadline off.
#[derive(Debug, Default, PartialEq)]
pub struct Rule {
    /// As the file names it, or else its position, from 1.
    pub name: String,
    pub selector: Selector,
    pub idle_timeout: Option<Duration>,
    pub idle_counts: IdleCounts,
    pub stall_timeout: Option<Duration>,
    pub max_age: Option<Duration>,
    pub abandoned: Abandoned,
}

/// An empty list matches anything.
#[derive(Debug, Default, PartialEq)]
pub struct Selector {
    namespaces: Vec<Pattern>,
    pods: Vec<Pattern>,
    kinds: Vec<Kind>,
    tty: Option<bool>,
}

labels! {
    /// Which payload shows that a session is in use.
    #[derive(Default)]
    IdleCounts {
        #[default]
        Any = "any",
        Input = "input",
    }
}

labels! {
    /// What happens to a command whose session has ended.
    #[derive(Default)]
    Abandoned {
        #[default]
        Keep = "keep",
        HangUp = "hangUp",
    }
}

impl Rules {
    fn parse(bytes: &[u8], path: &Path) -> anyhow::Result<Self> {
        let rules = parse::rules(bytes).with_context(|| path.display().to_string())?;
        Ok(Self(rules.into_iter().map(Arc::new).collect()))
    }

    /// Reads a policy file or the chart's values, and refuses more than `serve` does: a rule that can never match,
    /// and one that the chart would not take.
    pub fn check(bytes: &[u8]) -> anyhow::Result<Self> {
        Ok(Self(parse::checked_rules(bytes)?.into_iter().map(Arc::new).collect()))
    }

    pub fn all(&self) -> &[Arc<Rule>] {
        &self.0
    }

    /// The first rule that matches.
    pub fn of(&self, target: &Target) -> Option<Arc<Rule>> {
        self.0.iter().find(|rule| rule.selector.matches(target)).cloned()
    }

    /// The rule that makes the answer for `target` depend on its pod, if there is one.
    pub fn first_that_asks_for_pod(&self, target: &Target) -> Option<&Arc<Rule>> {
        let first = self.0.iter().find(|rule| rule.selector.matches_apart_from_pod(target));
        first.filter(|rule| !rule.selector.pods.is_empty())
    }
}

impl Selector {
    fn matches(&self, target: &Target) -> bool {
        self.matches_apart_from_pod(target) && fits(&self.pods, &target.pod)
    }

    fn matches_apart_from_pod(&self, target: &Target) -> bool {
        // Nothing is known of an upgrade on a strange path, so no rule can be meant for it.
        target.kind != Kind::Other
            && fits(&self.namespaces, &target.namespace)
            && self.takes(target.kind, target.tty)
    }

    fn takes(&self, kind: Kind, tty: bool) -> bool {
        (self.kinds.is_empty() || self.kinds.contains(&kind)) && self.tty.is_none_or(|wanted| wanted == tty)
    }
}

fn fits(patterns: &[Pattern], name: &str) -> bool {
    patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_in_every_respect_wins() {
        let text = "version: 1\nrules:
          - {name: shells, namespaces: [prod-*, live], tty: true}
          - {namespaces: [prod-*], pods: ['db-[0-9]'], kinds: [exec, port-forward]}
          - {name: rest, namespaces: ['?']}";
        let rules = Rules::parse(text.as_bytes(), "f".as_ref()).unwrap();
        for (path, query, expected) in [
            ("/exec/prod-a/db-1/c", "tty=1", Some("shells")),
            ("/attach/live/web/c", "tty=1", Some("shells")),
            ("/exec/prod-a/db-1/c", "", Some("2")),
            ("/portForward/prod-/db-2", "", Some("2")),
            ("/attach/prod-a/db-1/c", "", None),
            ("/exec/prod-a/db-10/c", "", None),
            ("/exec/preprod-a/web/c", "tty=1", None),
            ("/exec/liver/web/c", "tty=1", None),
            ("/exec/x/web/c", "", Some("rest")),
        ] {
            let rule = rules.of(&Target::parse(path, query));
            assert_eq!(rule.as_ref().map(|rule| &*rule.name), expected, "{path}?{query}");
        }
    }

    #[test]
    fn a_rule_that_names_nothing_takes_every_known_kind() {
        let rules = Rules::parse(b"version: 1\nrules: [{maxAge: 1h}]", "f".as_ref()).unwrap();
        assert!(rules.of(&Target::parse("/portForward/a/b", "")).is_some());
        assert!(rules.of(&Target::parse("/strange", "")).is_none());
    }
}
