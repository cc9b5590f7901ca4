//! Keeps the open sessions in step with `--policy`.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Context;

use crate::policy::{Follower, Rules};
use crate::session::Registry;
use crate::telemetry::catalog;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

pub struct PolicyFile(Option<(Follower, Rules)>);

impl PolicyFile {
    pub fn load(path: Option<&Path>) -> anyhow::Result<Self> {
        path.map(Follower::start).transpose().map(Self).context("--policy")
    }

    /// Puts the rules in force, and from then on every good version of the file.
    pub fn follow(self, registry: Arc<Registry>) -> anyhow::Result<()> {
        let Some((mut follower, rules)) = self.0 else { return Ok(()) };
        apply(&registry, rules);
        let follow = move || {
            loop {
                thread::sleep(LOOK_INTERVAL);
                match follower.look() {
                    Some(Ok(rules)) => apply(&registry, rules),
                    Some(Err(error)) => {
                        catalog::POLICY_RELOAD_FAILING.gauge([]).set(1);
                        tracing::warn!(error = format!("{error:#}"), "the last good policy stays in force");
                    }
                    None => {}
                }
            }
        };
        // A read can hang on a dead mount, so it has a thread to itself.
        thread::Builder::new().name("policy".into()).spawn(follow).map(drop).context("cannot follow --policy")
    }
}

fn apply(registry: &Registry, rules: Rules) {
    let count = rules.all().len();
    registry.set_rules(rules);
    catalog::POLICY_RULES.gauge([]).set(count as f64);
    catalog::POLICY_RELOAD_FAILING.gauge([]).set(0);
    tracing::info!(rules = count, "the policy is in force");
}
