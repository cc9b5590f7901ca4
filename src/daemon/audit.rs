//! Where audit lines go.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::config::{Config, LogFlags};
use crate::events::EventPoster;
use crate::history::History;
use crate::model::flag_values::OnOff;
use crate::telemetry::{Audit, Spool};

/// Without `node`, the lines have the host's name, in lower case as the kubelet would register it.
pub fn start(config: &Config, node: Option<&str>) -> anyhow::Result<(Audit, Option<History>)> {
    let path = &config.logs.audit_log;
    let spool = match path.to_str() {
        Some("off") => None,
        Some("-") => Some(Spool::start("audit", io::stdout())?),
        Some(_) | None => {
            let file = RotatingFile::open(path)
                .with_context(|| format!("--audit-log: cannot open {}", path.display()))?;
            Some(Spool::start("audit", file)?)
        }
    };
    let LogFlags { audit_commands, history_dir, history_max_bytes, events, .. } = &config.logs;
    let host = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let events =
        (*events == OnOff::On).then(|| Spool::start("events", EventPoster::default())).transpose()?;
    let node = node.unwrap_or(&host).into();
    let mut audit = Audit { spool, commands: *audit_commands, node, history: None, events };
    let history =
        history_dir.as_ref().map(|folder| History::start(folder, *history_max_bytes as u64, &mut audit));
    Ok((audit, history.transpose()?))
}

/// Appends to whichever file has this name now, so that rotation needs no signal.
struct RotatingFile {
    path: PathBuf,
    file: File,
    state: FileEnd,
}

/// How the last line of the file ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FileEnd {
    Whole,
    /// We have written a part of a line, and the rest comes next.
    Begun,
    /// A process that met a full disk has left a part of a line.
    Abandoned,
}

impl RotatingFile {
    fn open(path: &Path) -> io::Result<Self> {
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        let mut last = [b'\n'];
        if let Some(at) = file.metadata()?.len().checked_sub(1) {
            let _ = File::open(path).and_then(|readable| readable.read_at(&mut last, at));
        }
        Ok(Self {
            path: path.into(),
            file,
            state: if last == *b"\n" { FileEnd::Whole } else { FileEnd::Abandoned },
        })
    }
}

impl Write for RotatingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let begun = self.state == FileEnd::Begun;
        let identity = |found: io::Result<Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
        // If the new file cannot be opened, the old one is better than none.
        if identity(fs::metadata(&self.path)) != identity(self.file.metadata())
            && let Ok(reopened) = Self::open(&self.path)
        {
            *self = reopened;
        }
        // The start of this line went with a file that was rotated or emptied to make room.
        if begun && self.file.metadata().is_ok_and(|found| found.is_file() && found.len() == 0) {
            self.state = FileEnd::Whole;
            return Ok(bytes.iter().position(|byte| *byte == b'\n').map_or(bytes.len(), |at| at + 1));
        }
        if self.state == FileEnd::Abandoned {
            self.file.write_all(b"\n")?;
            self.state = FileEnd::Whole;
        }
        let count = self.file.write(bytes)?;
        if let Some(last) = bytes[..count].last() {
            self.state = if *last == b'\n' { FileEnd::Whole } else { FileEnd::Begun };
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_line_is_joined_to_a_part_of_another() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "left by an earlier proc").unwrap();
        let mut log = RotatingFile::open(file.path()).unwrap();
        log.write_all(b"one\ntw").unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), "left by an earlier proc\none\ntw");
        fs::write(&file, "").unwrap();
        log.write_all(b"o\nthree\n").unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), "three\n");
    }

    #[test]
    fn follows_a_rotation() {
        let folder = tempfile::tempdir().unwrap();
        let (path, rotated) = (folder.path().join("audit"), folder.path().join("audit.1"));
        let mut log = RotatingFile::open(&path).unwrap();
        log.write_all(b"one\n").unwrap();
        fs::rename(&path, &rotated).unwrap();
        log.write_all(b"two\n").unwrap();
        assert_eq!([rotated, path].map(|path| fs::read_to_string(path).unwrap()), ["one\n", "two\n"]);
    }
}
