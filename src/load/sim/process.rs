//! Imitates the harness's programs, and the pipe to their stdin.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::load::program::{BLOCK, GREETING, Numbers, Program};
use crate::load::stream::{CHUNK, Link, ZEROS};

/// The real runtime queues this many frames for a stream before it stops reading the connection.
const QUEUED_FRAMES: usize = 50;
/// How much output is queued before the process blocks.
const OUTPUT_AHEAD: usize = 4 * CHUNK;
const LONGEST_SLEEP: Duration = Duration::from_secs(48 * 3600);

pub struct Process {
    state: State,
    stdout: u8,
    unread_frames: usize,
}

enum State {
    /// Prints this and exits.
    Print(String),
    Sleep(Instant),
    Cat,
    Zeros {
        chunks: u64,
    },
    Numbers(Numbers),
    Count {
        seen: u64,
        wanted: u64,
    },
}

impl Process {
    /// `sweep` kills the run's other processes and counts them.
    pub fn start(program: Program, stdout: u8, sweep: impl FnOnce() -> usize) -> Self {
        let state = match program {
            Program::MissingTools | Program::Listeners { .. } | Program::Probe => State::Print(String::new()),
            Program::Greet => State::Print(GREETING.into()),
            Program::Sweep => State::Print(format!("{}\n", sweep())),
            Program::Sleep { seconds } => {
                State::Sleep(Instant::now() + Duration::from_secs(seconds).min(LONGEST_SLEEP))
            }
            Program::Cat | Program::Terminal => State::Cat,
            Program::Zeros { blocks } => State::Zeros { chunks: blocks.saturating_mul(BLOCK / CHUNK as u64) },
            Program::Numbers { lines } => State::Numbers(Numbers::new(lines)),
            Program::Count { bytes } => State::Count { seen: 0, wanted: bytes },
        };
        Self { state, stdout, unread_frames: 0 }
    }

    /// Queues what output fits, and says whether the process still runs.
    pub fn advance(&mut self, link: &mut Link) -> bool {
        if let State::Sleep(until) = self.state {
            return Instant::now() < until;
        }
        while link.backlog() < OUTPUT_AHEAD {
            match &mut self.state {
                State::Print(text) => {
                    link.codec.data(self.stdout, text.as_bytes());
                    return false;
                }
                State::Zeros { chunks: 0 } => return false,
                State::Zeros { chunks } => {
                    *chunks -= 1;
                    link.codec.data(self.stdout, &ZEROS);
                }
                State::Numbers(numbers) => match numbers.next() {
                    Some(chunk) => link.codec.data(self.stdout, chunk.as_bytes()),
                    None => return false,
                },
                State::Count { seen, wanted } if *seen >= *wanted => {
                    self.state = State::Print(format!("{wanted}\n"))
                }
                State::Count { .. } | State::Cat | State::Sleep(_) => break,
            }
        }
        true
    }

    pub fn takes_input(&self, link: &Link) -> bool {
        self.unread_frames < QUEUED_FRAMES && link.backlog() < 2 * OUTPUT_AHEAD
    }

    pub fn input(&mut self, bytes: &[u8], link: &mut Link) {
        match &mut self.state {
            State::Cat => link.codec.data(self.stdout, bytes),
            State::Count { seen, .. } => *seen += bytes.len() as u64,
            State::Print(_) | State::Sleep(_) | State::Zeros { .. } | State::Numbers(_) => {
                self.unread_frames += 1
            }
        }
    }

    /// Ends when a sleep does.
    pub async fn alarm(&self) {
        match self.state {
            State::Sleep(until) => sleep_until(until).await,
            _ => std::future::pending().await,
        }
    }
}
