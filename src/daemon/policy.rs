//! Keeps the open sessions in step with `--policy`.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::spawn_thread;
use crate::policy::{Follower, Rules};
use crate::session::Registry;
use crate::telemetry::catalog;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Puts `rules` in force, and from then on every good version of the file.
pub fn follow(mut follower: Follower, rules: Rules, registry: Arc<Registry>) -> anyhow::Result<()> {
    apply(&registry, rules);
    // A read can hang on a dead mount, so the file is read on a thread of its own.
    spawn_thread("policy", move || {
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
    })
}

fn apply(registry: &Registry, rules: Rules) {
    let count = rules.all().len();
    registry.set_rules(rules);
    catalog::POLICY_RULES.gauge([]).set(count as f64);
    catalog::POLICY_RELOAD_FAILING.gauge([]).set(0);
    tracing::info!(rules = count, "the policy is in force");
}
