//! Imitates the harness's programs, and the pipe to their stdin.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::load::program::{BLOCK, GREETING, Numbers, PodProgram};
use crate::load::stream::{CHUNK, ChannelLink, ZEROS};

/// The real runtime queues this many frames for a stream before it stops reading the connection.
const QUEUED_FRAMES: usize = 50;
/// How much output is queued before the process blocks.
const OUTPUT_AHEAD: usize = 4 * CHUNK;
const LONGEST_SLEEP: Duration = Duration::from_secs(48 * 3600);

pub struct SimProcess {
    state: ProgramState,
    stdout: u8,
    unread_frames: usize,
}

enum ProgramState {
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

impl SimProcess {
    /// `sweep` kills the run's other processes and counts them.
    pub fn start(program: PodProgram, stdout: u8, sweep: impl FnOnce() -> usize) -> Self {
        let state = match program {
            PodProgram::MissingTools | PodProgram::Listeners { .. } | PodProgram::Probe => {
                ProgramState::Print(String::new())
            }
            PodProgram::Greet => ProgramState::Print(GREETING.into()),
            PodProgram::Sweep => ProgramState::Print(format!("{}\n", sweep())),
            PodProgram::Sleep { seconds } => {
                ProgramState::Sleep(Instant::now() + Duration::from_secs(seconds).min(LONGEST_SLEEP))
            }
            PodProgram::Cat | PodProgram::Terminal => ProgramState::Cat,
            PodProgram::Zeros { blocks } => {
                ProgramState::Zeros { chunks: blocks.saturating_mul(BLOCK / CHUNK as u64) }
            }
            PodProgram::Numbers { lines } => ProgramState::Numbers(Numbers::new(lines)),
            PodProgram::Count { bytes } => ProgramState::Count { seen: 0, wanted: bytes },
        };
        Self { state, stdout, unread_frames: 0 }
    }

    /// Queues what output fits, and says whether the process still runs.
    pub fn advance(&mut self, link: &mut ChannelLink) -> bool {
        if let ProgramState::Sleep(until) = self.state {
            return Instant::now() < until;
        }
        while link.backlog() < OUTPUT_AHEAD {
            match &mut self.state {
                ProgramState::Print(text) => {
                    link.codec.data(self.stdout, text.as_bytes());
                    return false;
                }
                ProgramState::Zeros { chunks: 0 } => return false,
                ProgramState::Zeros { chunks } => {
                    *chunks -= 1;
                    link.codec.data(self.stdout, &ZEROS);
                }
                ProgramState::Numbers(numbers) => match numbers.next() {
                    Some(chunk) => link.codec.data(self.stdout, chunk.as_bytes()),
                    None => return false,
                },
                ProgramState::Count { seen, wanted } if *seen >= *wanted => {
                    self.state = ProgramState::Print(format!("{wanted}\n"))
                }
                ProgramState::Count { .. } | ProgramState::Cat | ProgramState::Sleep(_) => break,
            }
        }
        true
    }

    pub fn takes_input(&self, link: &ChannelLink) -> bool {
        self.unread_frames < QUEUED_FRAMES && link.backlog() < 2 * OUTPUT_AHEAD
    }

    pub fn input(&mut self, bytes: &[u8], link: &mut ChannelLink) {
        match &mut self.state {
            ProgramState::Cat => link.codec.data(self.stdout, bytes),
            ProgramState::Count { seen, .. } => *seen += bytes.len() as u64,
            ProgramState::Print(_)
            | ProgramState::Sleep(_)
            | ProgramState::Zeros { .. }
            | ProgramState::Numbers(_) => self.unread_frames += 1,
        }
    }

    /// Completes when the process's `sleep` is over, and never for another program.
    pub async fn alarm(&self) {
        match self.state {
            ProgramState::Sleep(until) => sleep_until(until).await,
            _ => std::future::pending().await,
        }
    }
}
