//! Writes this process's files, and keeps the folder within its size.
//!
//! Each file begins with the `open` lines of the sessions that are open by then. So a long session outlasts the
//! removal of old files, and a process's last file alone says which sessions a crash has ended.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use jiff::Timestamp;

use super::files;
use crate::model::lock;
use crate::telemetry::audit::OpenLines;

/// The history loses its oldest lines in this many steps.
const PARTS: u64 = 32;
/// How many parts a file's repeated `open` lines may take. By default that is about 30,000 sessions.
const REPEATED_PARTS: u64 = 4;
/// A smaller file counts as this much, which bounds the number of files.
const LEAST_SIZE: u64 = 16 << 10;

pub struct HistoryWriter {
    folder: PathBuf,
    max_bytes: u64,
    open: OpenLines,
    file: Option<File>,
    /// How much more the file takes.
    room: u64,
    /// The last write failed, so the file may end within a line and lack others.
    failing: bool,
    last_name: i64,
}

#[derive(Clone)]
pub struct SharedWriter(pub Arc<Mutex<HistoryWriter>>);

impl HistoryWriter {
    pub fn new(folder: &Path, max_bytes: u64, open: OpenLines) -> Self {
        Self { folder: folder.into(), max_bytes, open, file: None, room: 0, failing: false, last_name: 0 }
    }

    /// `lines` are whole. After a failure the next go to a new file, so none is joined to a torn one.
    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        let written = match &mut self.file {
            Some(file) if self.room > 0 && !self.failing => file.write_all(lines),
            Some(_) | None => self.begin_file(lines),
        };
        self.room = self.room.saturating_sub(lines.len() as u64);
        if let Err(error) = written.as_ref()
            && !self.failing
        {
            tracing::warn!(%error, folder = %self.folder.display(), "cannot write the history");
        }
        self.failing = written.is_err();
        written
    }

    /// The file's time says when this process was last alive. Also recovers from a failure, and from the file's removal.
    pub fn beat(&mut self) {
        let _ = files::create_folder(&self.folder);
        if let Some(file) = &self.file {
            let _ = file.set_modified(SystemTime::now());
            self.failing |= file.metadata().is_ok_and(|found| found.nlink() == 0);
        }
        // An empty file could be made on a full disk, so the newline is the test.
        if self.failing {
            let _ = self.append(b"\n");
        }
    }

    pub fn finish(&self) {
        self.file.iter().for_each(|file| _ = files::finish(file));
    }

    fn begin_file(&mut self, lines: &[u8]) -> io::Result<()> {
        let part = self.max_bytes / PARTS;
        // Traffic waits for this lock, so the lines are copied outside it.
        let open = Vec::from_iter(lock(&self.open).values().cloned());
        let mut repeated = Vec::new();
        for line in open {
            if (repeated.len() + line.len()) as u64 <= part * REPEATED_PARTS {
                repeated.extend_from_slice(&line);
            }
        }
        files::create_folder(&self.folder)?;
        // The names keep their order even if the clock steps back.
        self.last_name = Timestamp::now().as_microsecond().max(self.last_name + 1);
        let (mut file, path) = files::create(&self.folder, self.last_name)?;
        if let Err(error) = file.write_all(&repeated).and_then(|()| file.write_all(lines)) {
            let _ = fs::remove_file(path);
            return Err(error);
        }
        self.finish();
        (self.file, self.room) = (Some(file), part);
        // This leaves room for the files of two processes to grow, as they do during an upgrade.
        self.shrink_to(self.max_bytes - 2 * part);
        Ok(())
    }

    fn shrink_to(&self, bytes: u64) {
        let all = files::list(&self.folder).unwrap_or_default();
        let size = |found: &Metadata| found.len().max(LEAST_SIZE);
        let mut total: u64 = all.iter().map(|(_, found)| size(found)).sum();
        for (path, found) in all.iter().filter(|(_, found)| files::is_finished(found)) {
            if total > bytes {
                total -= size(found);
                let _ = fs::remove_file(path);
            }
        }
    }
}

impl Write for SharedWriter {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        lock(&self.0).append(lines).map(|()| lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
