//! Reads from `/proc` how containerd's shim feeds a pod's commands.
//!
//! For each command with input and no terminal, the shim copies from a FIFO that bears the exec's id into a pipe.
//! Nothing shows which FIFO feeds which pipe.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::stdio;
use crate::host::process::{Process, ProcessId};

/// A full pipe holds more than this. The one with which Go wakes its own poller holds a byte at most.
const BACKED_UP: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InputPipe {
    /// The name that `/proc` gives it in every process, which holds its inode.
    pub name: PathBuf,
    /// One of the shim's descriptors for it.
    pub number: u32,
}

#[derive(Default)]
pub struct ShimInputs {
    /// Execs whose process has exited, and whose input the shim still has open.
    pub exited: usize,
    /// Left empty while no exec has exited.
    pub backed_up: HashSet<InputPipe>,
}

pub fn inputs(shim: ProcessId) -> ShimInputs {
    let process = Process(shim.pid);
    let descriptors = shim.stat().and_then(|_| process.descriptors().ok()).unwrap_or_default();
    let mut by_name: HashMap<PathBuf, Vec<u32>> = HashMap::new();
    descriptors.into_iter().for_each(|(number, name)| by_name.entry(name).or_default().push(number));
    let execs = by_name.keys().filter_map(|fifo| exec_behind(process, fifo));
    let exited = execs.filter(|exec| matches!(exec.path("").try_exists(), Ok(false))).count();
    // Of a pipe for output, the shim keeps only one end.
    let both_ends = by_name.into_iter().filter(|(_, numbers)| exited > 0 && numbers.len() == 2);
    let pipes = both_ends.map(|(name, numbers)| InputPipe { name, number: numbers[0] });
    let is_backed_up = |pipe: &InputPipe| {
        stdio::bytes_in_pipe(process, pipe.number, &pipe.name).is_some_and(|it| it > BACKED_UP)
    };
    ShimInputs { exited, backed_up: pipes.filter(is_backed_up).collect() }
}

/// The process of the exec whose input comes through `CONTAINER/io/RANDOM/EXEC-stdin`. The shim works in its
/// sandbox's bundle, which lies beside those of the containers.
fn exec_behind(shim: Process, fifo: &Path) -> Option<Process> {
    let exec = fifo.file_name()?.to_str()?.strip_suffix("-stdin")?;
    let container = fifo.ancestors().nth(3)?.file_name()?;
    let pid = fs::read_to_string(shim.path("cwd/..").join(container).join(format!("{exec}.pid"))).ok()?;
    pid.trim().parse().ok().map(Process)
}

/// Removes the pipes that any process but `shim` has open. Fails if a process cannot be asked.
pub fn keep_unheld(shim: ProcessId, pipes: &mut HashSet<InputPipe>) -> io::Result<()> {
    for process in Process::all().filter(|process| process.0 != shim.pid) {
        if pipes.is_empty() {
            break;
        }
        match open_files(process) {
            Ok(names) => pipes.retain(|pipe| !names.contains(&pipe.name)),
            Err(_) if !process.path("").try_exists()? => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// A process shows no descriptor once its first thread has ended, but its other threads still do.
fn open_files(process: Process) -> io::Result<HashSet<PathBuf>> {
    let mut descriptors = process.descriptors()?;
    if descriptors.is_empty() {
        for thread in fs::read_dir(process.path("task"))? {
            let id = thread?.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
            descriptors.extend(Process(id).descriptors()?);
        }
    }
    Ok(descriptors.into_iter().map(|(_, name)| name).collect())
}
