//! Writes the `close` lines that a crashed process could not.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;

use super::{files, reader};
use crate::telemetry::Audit;

/// A writer locks its file before it writes, so an empty file may be about to get its lock.
const TIME_TO_LOCK: Duration = Duration::from_secs(60);
/// So many lines fit in a spool's queue.
const LINES_AT_ONCE: usize = 1000;
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);

/// A file that cannot be seen to now is tried again at the next call.
pub fn close_crashed_sessions(folder: &Path, audit: &Audit) {
    for (path, found) in files::list(folder).unwrap_or_default() {
        let is_old = found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > TIME_TO_LOCK));
        if !files::is_finished(&found) && (found.len() > 0 || is_old) {
            let _ = recover(&path, audit);
        }
    }
}

fn recover(path: &Path, audit: &Audit) -> io::Result<()> {
    let file = File::open(path)?;
    file.try_lock()?;
    let found = file.metadata()?;
    if files::is_finished(&found) {
        return Ok(());
    }
    let last_alive = Timestamp::try_from(found.modified()?).map_err(io::Error::other)?;
    let mut open = BTreeMap::new();
    reader::each_line(&file, |line, text| match line.event.as_str() {
        "open" => drop(open.insert(line.id, (line, text.to_vec()))),
        "close" => drop(open.remove(&line.id)),
        _ => {}
    })?;
    tracing::warn!(sessions = open.len(), %last_alive, "an earlier process ended without closing its history");
    for sessions in Vec::from_iter(open.into_values()).chunks(LINES_AT_ONCE) {
        for (line, text) in sessions {
            audit.write_crash(line.id, text, line.time, last_alive.max(line.time));
        }
        audit.history.iter().for_each(|history| history.spool.flush(FLUSH_PATIENCE));
    }
    files::finish(&file)
}
