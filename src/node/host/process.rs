//! Processes, as `/proc` shows them. Any of them may end while we look.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fmt, fs, io};

/// `/proc` counts time in hundredths of a second, whatever the kernel's own tick.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(pub u32);

impl Process {
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Self)
    }

    pub fn ours() -> Self {
        Self(std::process::id())
    }

    /// The process that holds one of these listening sockets. A hangup may share the kubelet's port
    /// on another address, and k3s and its like run the kubelet under their own name.
    pub fn kubelet(listeners: &[u32]) -> Option<Self> {
        if listeners.is_empty() {
            return None;
        }
        let ours = Self::ours().name();
        let mut candidates: Vec<_> = Self::all().map(|process| (process.name(), process)).collect();
        candidates.retain(|(name, _)| *name != ours);
        candidates.sort_by_key(|(name, _)| name != "kubelet");
        candidates.into_iter().map(|(_, process)| process).find(|process| {
            process.sockets().is_ok_and(|held| listeners.iter().any(|inode| held.contains(inode)))
        })
    }

    pub fn path(self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.0).into()
    }

    pub fn name(self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("comm")).unwrap_or_default()).trim_end().into()
    }

    pub fn parent(self) -> Option<Self> {
        Some(Self(self.stat(4)?.try_into().ok()?))
    }

    pub fn started(self) -> Option<SystemTime> {
        let uptime = fs::read_to_string("/proc/uptime").ok()?;
        let uptime = Duration::try_from_secs_f64(uptime.split(' ').next()?.parse().ok()?).ok()?;
        let since_boot = Duration::try_from_secs_f64(self.stat(22)? as f64 * TICK.as_secs_f64()).ok()?;
        SystemTime::now().checked_sub(uptime.saturating_sub(since_boot))
    }

    /// The value of `--name` on its command line.
    pub fn flag(self, name: &str) -> Option<String> {
        flag(&self.strings("cmdline"), name)
    }

    pub fn variable(self, name: &str) -> Option<String> {
        let prefix = format!("{name}=");
        self.strings("environ").iter().find_map(|entry| entry.strip_prefix(&prefix)).map(Into::into)
    }

    /// The inodes of its open sockets.
    pub fn sockets(self) -> io::Result<HashSet<u32>> {
        let inode =
            |target: &Path| target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok();
        Ok(self.descriptors()?.iter().filter_map(|target| inode(target)).collect())
    }

    /// The paths that it keeps busy. They are read as names, since `stat` can hang on a dead mount.
    pub fn open_paths(self) -> Vec<PathBuf> {
        let mut paths = self.descriptors().unwrap_or_default();
        paths.extend(["cwd", "root", "exe"].iter().filter_map(|link| fs::read_link(self.path(link)).ok()));
        paths
    }

    fn descriptors(self) -> io::Result<Vec<PathBuf>> {
        let links = fs::read_dir(self.path("fd"))?.map(|entry| fs::read_link(entry?.path()));
        links.filter_map(|link| super::files::unless_missing(link).transpose()).collect()
    }

    fn strings(self, file: &str) -> Vec<String> {
        let bytes = fs::read(self.path(file)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).split_terminator('\0').map(Into::into).collect()
    }

    /// A numeric field of `stat`, numbered as in proc(5). The second is a name that may hold anything.
    fn stat(self, field: usize) -> Option<u64> {
        let stat = fs::read(self.path("stat")).ok()?;
        String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(field - 3)?.parse().ok()
    }
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "pid {} ({})", self.0, self.name())
    }
}

/// As in Go, the last mention wins.
fn flag(arguments: &[String], name: &str) -> Option<String> {
    arguments.iter().enumerate().rev().find_map(|(index, argument)| {
        match argument.strip_prefix("--")?.strip_prefix(name)? {
            "" => arguments.get(index + 1).cloned(),
            rest => rest.strip_prefix('=').map(Into::into),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_both_spellings_of_a_flag() {
        let arguments = ["kubelet", "--a=0", "--a", "1", "--b=2", "--bc=3", "--d"].map(String::from);
        let values = ["a", "b", "c", "d"].map(|name| flag(&arguments, name));
        assert_eq!(values, [Some("1".into()), Some("2".into()), None, None]);
    }

    #[test]
    fn knows_our_own_parent_and_start() {
        assert_eq!(Process::ours().parent(), Some(Process(std::os::unix::process::parent_id())));
        assert!(Process::ours().started().unwrap() <= SystemTime::now());
    }
}
