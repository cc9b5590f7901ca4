//! Any bytes as a series of choices, so that proptest and libFuzzer can both drive a session.

use std::sync::Arc;
use std::time::Duration;

use super::super::{Control, Search};
use crate::model::{Tag, WindowSize};
use crate::policy::{IdleCounts, Rule};

const MAX_STEPS: usize = 100;
/// Deadlines, in seconds, that no script reaches.
pub const FAR_OFF: &[u64] = &[0, 100_000];

pub struct Script<'a>(pub &'a [u8]);

impl Script<'_> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    pub fn bytes(&mut self) -> Vec<u8> {
        (0..self.byte() % 32).map(|_| self.byte()).collect()
    }

    /// A new rule with deadlines from among `seconds`, a tag, or news of the search for the command.
    pub fn control(&mut self, seconds: &[u64]) -> Control {
        match self.byte() % 3 {
            0 => {
                let mut limit = || self.pick(&[false, true]).then(|| Duration::from_secs(self.pick(seconds)));
                let (idle_timeout, max_age) = (limit(), limit());
                let idle_counts = self.pick(&[IdleCounts::Any, IdleCounts::Input]);
                Control::Rule(Some(Arc::new(Rule { idle_timeout, max_age, idle_counts, ..Rule::default() })))
            }
            1 => Control::Tag(self.pick(&[Tag::Set(WindowSize { columns: 200, rows: 100 }), Tag::Remove])),
            _ => Control::Search(self.pick(&[
                Search::NotWanted,
                Search::Pending,
                Search::Found,
                Search::Failed,
            ])),
        }
    }

    pub fn steps(&self) -> usize {
        (self.0.len() / 3).min(MAX_STEPS)
    }
}
