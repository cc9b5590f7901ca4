//! The files of the history, which several processes share.
//!
//! Each file has one writer, and is named for the time at which it began. The writer holds a lock on it, and
//! makes it read-only when done, which works on a full disk too. So a file that is writable and not locked
//! is what a crash has left.

use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

const EXTENSION: &str = "jsonl";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileStanding {
    BeingWritten,
    Finished,
    Crashed,
}

pub fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// The file is locked for as long as it is open.
pub fn create(folder: &Path, micros: i64) -> io::Result<(File, PathBuf)> {
    let path = folder.join(format!("{micros:017}.{EXTENSION}"));
    let file = File::options().append(true).create_new(true).mode(0o600).open(&path)?;
    file.lock()?;
    Ok((file, path))
}

pub fn finish(file: &File) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(0o400))
}

/// Oldest first. Whatever else is in the folder is not ours, and is neither read nor removed.
pub fn list(folder: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let is_ours = |path: &Path| {
        let stem = path.file_stem().unwrap_or_default().as_encoded_bytes();
        stem.len() == 17
            && stem.iter().all(u8::is_ascii_digit)
            && path.extension() == Some(EXTENSION.as_ref())
    };
    let entries = fs::read_dir(folder)?.flatten().filter_map(|it| Some((it.path(), it.metadata().ok()?)));
    let mut files = Vec::from_iter(entries.filter(|(path, found)| found.is_file() && is_ours(path)));
    files.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(files)
}

pub fn is_finished(found: &Metadata) -> bool {
    found.permissions().readonly()
}

pub fn standing(file: &File) -> io::Result<FileStanding> {
    match file.try_lock_shared() {
        Ok(()) => file.unlock()?,
        Err(TryLockError::WouldBlock) => return Ok(FileStanding::BeingWritten),
        Err(TryLockError::Error(error)) => return Err(error),
    }
    Ok(if is_finished(&file.metadata()?) { FileStanding::Finished } else { FileStanding::Crashed })
}
