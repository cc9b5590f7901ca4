//! Any bytes as a series of choices, so that proptest and libFuzzer can both drive a session.

const MAX_STEPS: usize = 100;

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

    pub fn steps(&self) -> usize {
        (self.0.len() / 3).min(MAX_STEPS)
    }
}
