//! Where audit lines go.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::config::{AuditLog, Logs};
use crate::telemetry::{Audit, Spool};

pub fn start(logs: &Logs) -> anyhow::Result<Audit> {
    let spool = match &logs.audit {
        AuditLog::Off => None,
        AuditLog::Stdout => Some(Spool::start("audit", io::stdout())?),
        AuditLog::File(path) => {
            let file = Followed::open(path)
                .with_context(|| format!("--audit-log: cannot open {}", path.display()))?;
            Some(Spool::start("audit", file)?)
        }
    };
    Ok(Audit { spool, commands: logs.audit_commands })
}

/// Appends to whichever file has this name now, so that rotation needs no signal.
struct Followed {
    path: PathBuf,
    file: File,
}

impl Followed {
    fn open(path: &Path) -> io::Result<Self> {
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        Ok(Self { path: path.into(), file })
    }
}

impl Write for Followed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let identity = |found: io::Result<Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
        // If the new file cannot be opened, the old one is better than none.
        if identity(fs::metadata(&self.path)) != identity(self.file.metadata())
            && let Ok(reopened) = Self::open(&self.path)
        {
            *self = reopened;
        }
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_a_rotation() {
        let folder = tempfile::tempdir().unwrap();
        let (path, rotated) = (folder.path().join("audit"), folder.path().join("audit.1"));
        let mut log = Followed::open(&path).unwrap();
        log.write_all(b"one\n").unwrap();
        fs::rename(&path, &rotated).unwrap();
        log.write_all(b"two\n").unwrap();
        assert_eq!([rotated, path].map(|path| fs::read_to_string(path).unwrap()), ["one\n", "two\n"]);
    }
}
