//! Everything that the harness runs in a pod. The simulated runtime imitates them.

use std::fmt::Write;

use crate::wire::dialect::channel::{ERROR, RESIZE, STDERR, STDIN, STDOUT};

/// Marks our processes and their children, so that the sweep kills those and no others.
pub const MARK: &str = "HANGUP_LOAD_RUN";
pub const BLOCK: u64 = 64 << 10;
pub const GREETING: &str = "hello\n";

const TOOLS: &str = "cat dd echo grep head seq sleep wc";
const FIRST_NUMBER: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodProgram {
    /// Prints the names of the tools that the pod lacks.
    MissingTools,
    /// Prints the sockets that listen on a port.
    Listeners {
        port: u16,
    },
    /// Exits at once, on a TTY.
    Probe,
    Greet,
    /// Neither reads nor writes.
    Sleep {
        seconds: u64,
    },
    Cat,
    /// A `cat` on a TTY.
    Terminal,
    Zeros {
        blocks: u64,
    },
    /// Prints what [`Numbers`] yields.
    Numbers {
        lines: u64,
    },
    /// Reads that many bytes and prints how many came.
    Count {
        bytes: u64,
    },
    /// Kills the run's processes and prints how many there were.
    Sweep,
}

impl PodProgram {
    /// In the order in which client-go opens them.
    pub fn channels(self) -> &'static [u8] {
        match self {
            Self::Terminal => &[ERROR, STDIN, STDOUT, RESIZE],
            Self::Probe => &[ERROR, STDOUT, RESIZE],
            Self::Sleep { .. } | Self::Cat | Self::Count { .. } => &[ERROR, STDIN, STDOUT, STDERR],
            Self::MissingTools
            | Self::Listeners { .. }
            | Self::Greet
            | Self::Zeros { .. }
            | Self::Numbers { .. }
            | Self::Sweep => &[ERROR, STDOUT, STDERR],
        }
    }

    pub fn command(self, run: &str) -> Vec<String> {
        let script = match self {
            Self::MissingTools => format!("for t in {TOOLS}; do command -v $t >/dev/null || echo $t; done"),
            Self::Listeners { port } => format!("grep -hs ':{port:04X} 0*:0000 0A' /proc/net/tcp*; true"),
            Self::Probe => "true".into(),
            Self::Greet => format!("echo {}", GREETING.trim()),
            Self::Sleep { seconds } => format!("exec sleep {seconds}"),
            Self::Cat => "exec cat".into(),
            Self::Terminal => "exec cat -".into(),
            Self::Zeros { blocks } => format!("exec dd 2>/dev/null if=/dev/zero bs={BLOCK} count={blocks}"),
            Self::Numbers { lines } => format!("exec seq {FIRST_NUMBER} {}", FIRST_NUMBER + lines - 1),
            Self::Count { bytes } => format!("head -c {bytes} | wc -c"),
            Self::Sweep => format!(
                "n=0; for f in $(grep -ls {MARK}={run} /proc/[0-9]*/environ); do \
                 f=${{f#/proc/}}; kill -9 ${{f%/*}} 2>/dev/null && n=$((n+1)); done; echo $n"
            ),
        };
        // The sweep must not find itself.
        let variable = if self == Self::Sweep { "HANGUP_LOAD_SWEEP" } else { MARK };
        vec!["env".into(), format!("{variable}={run}"), "sh".into(), "-c".into(), script]
    }

    /// The program and the run that `command` was made from.
    pub fn recognise(command: &[String]) -> Option<(Self, &str)> {
        let (_, run) = command.get(1)?.split_once('=')?;
        let number =
            command.last()?.rsplit([' ', '=']).find_map(|word| word.parse::<u64>().ok()).unwrap_or(0);
        [
            Self::Probe,
            Self::Greet,
            Self::Cat,
            Self::Terminal,
            Self::Sleep { seconds: number },
            Self::Zeros { blocks: number },
            Self::Numbers { lines: number.saturating_sub(FIRST_NUMBER - 1).min(Numbers::MAX_LINES) },
            Self::Count { bytes: number },
            Self::MissingTools,
            Self::Sweep,
        ]
        .into_iter()
        .find(|program| program.command(run) == command)
        .map(|program| (program, run))
    }
}

/// Numbered lines of equal length, in which any lost, repeated or swapped piece shows.
pub struct Numbers(std::ops::Range<u64>);

impl Numbers {
    pub const LINE: u64 = 11;
    pub const MAX_LINES: u64 = 9 * FIRST_NUMBER;

    pub fn new(lines: u64) -> Self {
        Self(FIRST_NUMBER..FIRST_NUMBER + lines)
    }
}

impl Iterator for Numbers {
    type Item = String;

    /// Just under 32 KiB at a time.
    fn next(&mut self) -> Option<String> {
        let mut chunk = String::new();
        for number in self.0.by_ref().take((BLOCK / 2 / Self::LINE) as usize) {
            let _ = writeln!(chunk, "{number}");
        }
        (!chunk.is_empty()).then_some(chunk)
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    fn shell(program: PodProgram, run: &str) -> Command {
        let words = program.command(run);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
    }

    #[test]
    fn recognises_its_own_commands_and_no_others() {
        for program in [
            PodProgram::MissingTools,
            PodProgram::Probe,
            PodProgram::Greet,
            PodProgram::Sleep { seconds: 9 },
            PodProgram::Cat,
            PodProgram::Terminal,
            PodProgram::Zeros { blocks: 3 },
            PodProgram::Numbers { lines: 1 },
            PodProgram::Count { bytes: 70_000 },
            PodProgram::Sweep,
        ] {
            assert_eq!(PodProgram::recognise(&program.command("r1")), Some((program, "r1")));
        }
        assert_eq!(PodProgram::recognise(&["env", "A=b", "id"].map(String::from)), None);
    }

    #[test]
    fn numbers_are_what_a_real_shell_prints() {
        let printed = shell(PodProgram::Numbers { lines: 7000 }, "r2").output().unwrap().stdout;
        assert_eq!(printed.len() as u64, 7000 * Numbers::LINE);
        assert_eq!(printed, Numbers::new(7000).collect::<String>().into_bytes());
    }

    #[test]
    fn the_sweep_kills_its_own_run_only() {
        let [ours, theirs] = ["a", "b"].map(|prefix| format!("{prefix}{:010}", std::process::id()));
        let start = |run| shell(PodProgram::Cat, run).stdin(Stdio::piped()).spawn().unwrap();
        let (mut victim, mut bystander) = (start(&ours), start(&theirs));
        // The mark appears only once `env` has run.
        assert!((0..1000).any(|_| shell(PodProgram::Sweep, &ours).output().unwrap().stdout == b"1\n"));
        assert_eq!(victim.wait().unwrap().code(), None);
        assert_eq!(bystander.wait().unwrap().code(), Some(0));
    }
}
