//! Processes, as `/proc` shows them. Any of them may end while we look.

use std::collections::HashSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fmt, fs, io};

use rustix::fs::makedev;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// `/proc` counts time in hundredths of a second, whatever the kernel's own tick.
pub const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(pub u32);

/// A pid and a start time. The kernel reuses a pid, but not within one tick. Older processes sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId {
    /// Since boot.
    pub started: Duration,
    pub pid: u32,
}

/// A process at one moment.
#[derive(Clone, Debug)]
pub struct Stat {
    pub id: ProcessId,
    pub name: String,
    /// The process is a zombie.
    pub has_ended: bool,
    pub parent: u32,
    /// The session id, as `setsid` sets it.
    pub session: u32,
    /// The device number of its controlling terminal, or 0.
    pub terminal: u64,
}

impl Process {
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Self)
    }

    pub fn ours() -> Self {
        Self(std::process::id())
    }

    /// Whether the real, effective, saved and file system user ids are all 0.
    pub fn is_roots(self) -> bool {
        let status = self.start_of("status");
        let uids = status.lines().find_map(|line| line.strip_prefix("Uid:"));
        uids.is_some_and(|uids| uids.split_whitespace().eq(["0"; 4]))
    }

    /// The path by which we reach the file that this process calls `path`.
    pub fn sees(self, path: &Path) -> PathBuf {
        path.strip_prefix("/")
            .map_or_else(|_| self.path("cwd").join(path), |path| self.path("root").join(path))
    }

    pub fn path(self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.0).into()
    }

    pub fn name(self) -> String {
        self.start_of("comm").trim_end().into()
    }

    pub fn parent(self) -> Option<Self> {
        Some(Self(self.stat()?.parent))
    }

    pub fn started(self) -> Option<SystemTime> {
        SystemTime::now().checked_sub(uptime().saturating_sub(self.stat()?.id.started))
    }

    /// The start of the command line, with spaces between the words.
    pub fn command_line(self) -> String {
        self.start_of("cmdline").replace('\0', " ")
    }

    pub fn arguments(self) -> Vec<String> {
        self.strings("cmdline")
    }

    /// Equal for two processes that share the namespace of this kind.
    pub fn namespace(self, kind: &str) -> io::Result<PathBuf> {
        fs::read_link(self.path("ns").join(kind))
    }

    /// The bytes read from any file by the process and by the children that it has reaped.
    pub fn bytes_read(self) -> u64 {
        let counters = self.start_of("io");
        counters.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok()).unwrap_or(0)
    }

    pub fn variable(self, name: &str) -> Option<String> {
        let prefix = format!("{name}=");
        self.strings("environ").iter().find_map(|entry| entry.strip_prefix(&prefix)).map(Into::into)
    }

    /// The inodes of its open sockets.
    pub fn sockets(self) -> io::Result<HashSet<u32>> {
        let inode =
            |target: &Path| target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok();
        Ok(self.descriptors()?.iter().filter_map(|(_, target)| inode(target)).collect())
    }

    /// The paths that it keeps busy. They are read as names, since `stat` can hang on a dead mount.
    pub fn open_paths(self) -> Vec<PathBuf> {
        let mut paths = Vec::from_iter(self.descriptors().into_iter().flatten().map(|(_, target)| target));
        paths.extend(["cwd", "root", "exe"].iter().filter_map(|link| fs::read_link(self.path(link)).ok()));
        paths
    }

    /// Each descriptor's number, and the name of what it leads to.
    pub fn descriptors(self) -> io::Result<Vec<(u32, PathBuf)>> {
        let links = fs::read_dir(self.path("fd"))?.map(|entry| {
            let entry = entry?;
            let number = entry.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
            fs::read_link(entry.path()).map(|target| (number, target))
        });
        links.filter_map(|link| super::files::unless_missing(link).transpose()).collect()
    }

    /// The first 4 KiB of a file whose length the process's owner chooses.
    fn start_of(self, file: &str) -> String {
        let mut bytes = Vec::new();
        _ = fs::File::open(self.path(file)).and_then(|file| file.take(4 << 10).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn strings(self, file: &str) -> Vec<String> {
        let bytes = fs::read(self.path(file)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).split_terminator('\0').map(Into::into).collect()
    }

    pub fn stat(self) -> Option<Stat> {
        Stat::parse(self.0, &String::from_utf8_lossy(&fs::read(self.path("stat")).ok()?))
    }
}

impl Stat {
    pub fn all() -> Vec<Self> {
        Process::all().filter_map(Process::stat).collect()
    }

    /// Fields are numbered as in proc(5). The second is a name that may hold anything.
    fn parse(pid: u32, line: &str) -> Option<Self> {
        let (name, rest) = line.split_once(" (")?.1.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').collect();
        let number = |field: usize| fields.get(field - 3)?.parse::<i64>().ok();
        let terminal = number(7)? as u32;
        Some(Self {
            id: ProcessId {
                started: Duration::from_millis(number(22)? as u64 * TICK.as_millis() as u64),
                pid,
            },
            name: name.into(),
            // A first thread can end before the others.
            has_ended: matches!(fields[0], "Z" | "X") && number(20)? <= 1,
            parent: number(4)? as u32,
            session: number(6)? as u32,
            terminal: makedev(terminal >> 8 & 0xfff, terminal & 0xff | terminal >> 12 & 0xf_ff00),
        })
    }
}

impl ProcessId {
    /// `None` once the process has ended.
    pub fn stat(self) -> Option<Stat> {
        Process(self.pid).stat().filter(|stat| stat.id == self && !stat.has_ended)
    }

    /// Does nothing if the process has ended. A pidfd pins the process that is checked, so a later one with
    /// its pid cannot get the signal.
    pub fn signal(self, signal: Signal) -> io::Result<()> {
        let Some(pid) = i32::try_from(self.pid).ok().and_then(Pid::from_raw) else { return Ok(()) };
        let result = pidfd_open(pid, PidfdFlags::empty())
            .and_then(|pinned| self.stat().map_or(Ok(()), |_| pidfd_send_signal(pinned, signal)));
        result.or_else(|error| if self.stat().is_none() { Ok(()) } else { Err(error.into()) })
    }
}

/// On the clock of [`ProcessId::started`].
pub fn uptime() -> Duration {
    Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).unwrap_or_default()
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "pid {} ({})", self.0, self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let line = "7 (a) S 1 1 1) R 2 3 4 1083436 0 0 0 0 0 0 0 0 0 0 20 0 1 0 250 0";
        let stat = Stat::parse(7, line).unwrap();
        assert_eq!((stat.parent, stat.session, stat.terminal), (2, 4, makedev(136, 300)));
        assert_eq!((&*stat.name, stat.id.started), ("a) S 1 1 1", Duration::from_millis(2500)));
    }

    #[test]
    fn a_signal_does_not_reach_another_process_with_the_same_pid() {
        use std::os::unix::process::ExitStatusExt;
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let id = Process(child.id()).stat().unwrap().id;
        ProcessId { started: id.started - TICK, ..id }.signal(Signal::KILL).unwrap();
        id.signal(Signal::TERM).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
    }

    #[test]
    fn knows_our_own_parent_and_start() {
        assert_eq!(Process::ours().parent(), Some(Process(std::os::unix::process::parent_id())));
        assert!(Process::ours().started().unwrap() <= SystemTime::now());
    }
}
