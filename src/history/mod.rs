//! The audit lines of sessions, kept in a folder on the node, and read back as one record a session.

pub mod apiserver_log;
mod files;
mod past_session;
pub mod reader;
mod recovery;
pub mod users;
mod writer;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use past_session::{PastSession, StoredLine};
use writer::{HistoryWriter, SharedWriter};

use crate::blocking::spawn_thread;
use crate::model::lock;
use crate::telemetry::audit::{KeptLines, OpenLines};
use crate::telemetry::{Audit, Spool};

/// Where the chart and the systemd unit keep it.
pub const USUAL_FOLDER: &str = "/var/log/hangup/history";
/// The time of a crash is known to within this.
const HEARTBEAT: Duration = Duration::from_secs(1);
const BEATS_BETWEEN_RECOVERIES: usize = 5;

/// This process's part in the history. Only its own threads touch the disk, and no failure there stops it.
pub struct History(SharedWriter);

impl History {
    /// Has `audit` keep its lines in `folder`.
    pub fn start(folder: &Path, max_bytes: u64, audit: &mut Audit) -> anyhow::Result<Self> {
        let open = OpenLines::default();
        let writer = SharedWriter(Arc::new(Mutex::new(HistoryWriter::new(folder, max_bytes, open.clone()))));
        audit.history = Some(KeptLines { spool: Spool::start("history", writer.clone())?, open });
        let (folder, audit, beating) = (folder.to_owned(), audit.clone(), writer.clone());
        spawn_thread("history-upkeep", move || {
            loop {
                // A process can also crash long after this one started, while either of them drains.
                recovery::close_crashed_sessions(&folder, &audit);
                for _ in 0..BEATS_BETWEEN_RECOVERIES {
                    lock(&beating.0).beat();
                    std::thread::sleep(HEARTBEAT);
                }
            }
        })?;
        Ok(Self(writer))
    }

    /// Says that this process did not crash.
    pub fn finish(self) {
        lock(&self.0.0).finish();
    }
}

#[cfg(test)]
mod tests;
