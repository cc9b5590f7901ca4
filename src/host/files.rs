//! Reading, locking and removing files that other programs own and may change at any moment.

use std::ffi::OsStr;
use std::fs::{self, DirEntry, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail};
use rustix::fs::{AtFlags, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use crate::file::read_opened;
use crate::model::duration;

/// Far deeper than any volume that the kubelet writes.
const MAX_DEPTH: usize = 128;
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// The entries in order of name. A missing directory has none.
pub fn list(dir: &Path) -> anyhow::Result<Vec<DirEntry>> {
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = unless_missing(entries)
        .with_context(|| format!("cannot list {}", dir.display()))?
        .unwrap_or_default();
    entries.sort_by_cached_key(DirEntry::file_name);
    Ok(entries)
}

/// As [`list`], keeping only real directories: no links to them.
pub fn subdirs(dir: &Path) -> anyhow::Result<Vec<DirEntry>> {
    let mut entries = list(dir)?;
    entries.retain(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(entries)
}

pub fn name(entry: &DirEntry) -> String {
    entry.file_name().to_string_lossy().into_owned()
}

pub fn modified(path: &Path) -> io::Result<SystemTime> {
    fs::symlink_metadata(path)?.modified()
}

/// Reads a regular file of bounded size. It follows no link, and does not wait on a pipe.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    read_opened(file)
}

pub fn remove(path: &Path) -> anyhow::Result<()> {
    unless_missing(fs::remove_file(path)).with_context(|| format!("cannot remove {}", path.display()))?;
    Ok(())
}

pub fn unless_missing<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Takes `flock` on an existing file or directory, until the result is dropped.
pub fn lock(path: &Path, timeout: Duration) -> anyhow::Result<File> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if started.elapsed() < timeout => std::thread::sleep(LOCK_RETRY),
            Err(TryLockError::WouldBlock) => {
                bail!("{} was locked for {}", path.display(), duration::format(timeout))
            }
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
    }
}

/// An open directory. The kernel refuses any step below it that follows a link or enters a mount.
pub struct Confined(OwnedFd);

impl Confined {
    const FLAGS: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

    pub fn open(root: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(root, Self::FLAGS, Mode::empty())?))
    }

    pub fn enter(&self, path: &Path) -> io::Result<Self> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        match rustix::fs::openat2(&self.0, path, Self::FLAGS, Mode::empty(), resolve) {
            Ok(fd) => Ok(Self(fd)),
            Err(Errno::XDEV) => Err(io::Error::other(format!("{} is behind a mount point", path.display()))),
            Err(Errno::LOOP) => Err(io::Error::other(format!("{} is behind a link", path.display()))),
            Err(Errno::NOSYS) => Err(io::Error::other("removing directories safely needs Linux 5.6")),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Unmounts the top mount on an entry, never lazily: a busy mount is an error.
    pub fn unmount(&self, name: &OsStr) -> io::Result<()> {
        let path = Path::new("/proc/self/fd").join(self.0.as_raw_fd().to_string()).join(name);
        match rustix::mount::unmount(path, UnmountFlags::NOFOLLOW) {
            // Another process has unmounted the entry. If it were still mounted, its removal would fail.
            Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Removes an entry and all below it.
    pub fn remove_tree(&self, name: &OsStr) -> io::Result<()> {
        unless_missing(self.remove_below(name, MAX_DEPTH)).map(drop)
    }

    fn remove_below(&self, name: &OsStr, depth: usize) -> io::Result<()> {
        match rustix::fs::unlinkat(&self.0, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {}
            done => return Ok(done?),
        }
        let depth = depth.checked_sub(1).ok_or_else(|| io::Error::other("it is nested too deeply"))?;
        let dir = self.enter(Path::new(name))?;
        for entry in Dir::read_from(dir.0.as_fd())? {
            let entry = entry?;
            let child = OsStr::from_bytes(entry.file_name().to_bytes());
            if child != "." && child != ".." {
                unless_missing(dir.remove_below(child, depth))?;
            }
        }
        Ok(rustix::fs::unlinkat(&self.0, name, AtFlags::REMOVEDIR)?)
    }
}

/// A temporary directory that holds these files.
#[cfg(test)]
pub fn tree(files: &[(&str, impl AsRef<[u8]>)]) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    dir
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn removes_links_and_not_what_they_point_to() {
        let (root, outside) = (tree(&[("volume/nested/file", "")]), tree(&[("data", "precious")]));
        symlink(outside.path(), root.path().join("volume/nested/link")).unwrap();
        symlink(outside.path(), root.path().join("link")).unwrap();

        let confined = Confined::open(root.path()).unwrap();
        assert!(confined.enter(Path::new("link")).is_err());
        assert!(confined.enter(Path::new("..")).is_err());
        for name in ["volume", "link", "missing"] {
            confined.remove_tree(OsStr::new(name)).unwrap();
        }
        assert!(list(root.path()).unwrap().is_empty());
        assert!(outside.path().join("data").exists());
    }

    #[test]
    fn does_not_enter_a_mount() {
        let error = Confined::open(Path::new("/")).unwrap().enter(Path::new("proc")).err().unwrap();
        assert!(error.to_string().contains("mount point"), "{error}");
    }

    #[test]
    fn a_held_lock_is_an_error_after_the_timeout() {
        let dir = tempfile::tempdir().unwrap();
        let _held = lock(dir.path(), Duration::ZERO).unwrap();
        assert!(lock(dir.path(), Duration::ZERO).unwrap_err().to_string().contains("was locked"));
    }
}
