//! How long one session may be idle, stalled and open. Its policy rule decides that, and otherwise the flags do.

use std::sync::Arc;
use std::time::Duration;

use super::settings::Settings;
use crate::model::deadlines::AnnouncedDeadlines;
use crate::model::{Reason, Target};
use crate::policy::{IdleCounts, Rule};

pub struct Timeouts {
    /// The idle timeout that the flags give the session, and the flag that says so.
    flag: (Option<Duration>, &'static str),
    stall_flag: Option<Duration>,
    pub rule: Option<Arc<Rule>>,
}

impl Settings {
    /// The deadlines that would end a session with `target` under `rule`.
    pub fn deadlines(&self, target: &Target, rule: Option<Arc<Rule>>) -> AnnouncedDeadlines {
        AnnouncedDeadlines {
            upgrade: self.upgrade,
            half_close: self.half_close,
            blind_stall: self.blind_stall.filter(|_| !self.observe),
            idle: Timeouts::new(self, target, rule).idle().filter(|_| !self.observe),
            taken_over: false,
        }
    }
}

impl Timeouts {
    pub fn new(settings: &Settings, target: &Target, rule: Option<Arc<Rule>>) -> Self {
        Self { flag: settings.idle.of(target), stall_flag: settings.stall, rule }
    }

    pub fn idle(&self) -> Option<Duration> {
        let ruled = self.rule.as_ref().and_then(|rule| rule.idle_timeout);
        ruled.or(self.flag.0).filter(|timeout| !timeout.is_zero())
    }

    pub fn stall(&self) -> Option<Duration> {
        let ruled = self.rule.as_ref().and_then(|rule| rule.stall_timeout);
        ruled.or(self.stall_flag).filter(|timeout| !timeout.is_zero())
    }

    pub fn idle_counts(&self) -> IdleCounts {
        self.rule.as_ref().map_or(IdleCounts::Any, |rule| rule.idle_counts)
    }

    pub fn max_age(&self) -> Option<Duration> {
        self.rule.as_ref()?.max_age.filter(|age| !age.is_zero())
    }

    /// The rule, if it has a part in the deadline behind `reason`.
    pub fn rule_behind(&self, reason: Reason) -> Option<&Rule> {
        self.rule.as_deref().filter(|rule| match reason {
            Reason::IdleTimeout => rule.idle_timeout.is_some() || rule.idle_counts != IdleCounts::Any,
            Reason::StallTimeout => rule.stall_timeout.is_some(),
            other => other == Reason::MaxAge,
        })
    }

    /// Ends `text` with the setting behind `reason`, so that the user knows what to ask the operator for.
    pub fn cite(&self, text: &str, reason: Reason) -> String {
        match (self.rule_behind(reason), reason) {
            (Some(rule), _) => format!("{text} (policy rule {})", rule.name),
            (None, Reason::IdleTimeout) => format!("{text} ({})", self.flag.1),
            (None, Reason::StallTimeout) => format!("{text} (--stall-timeout)"),
            (None, _) => text.into(),
        }
    }
}
