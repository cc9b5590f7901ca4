//! What a followed log's task shares with the rest of the process.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use tokio::sync::Notify;

use crate::model::{About, lock};

pub struct LogHandle {
    pub id: u64,
    pub about: Arc<About>,
    pub opened: Instant,
    progress: Mutex<LogProgress>,
    why_ended: OnceLock<String>,
    ended: Notify,
}

#[derive(Clone, Copy)]
pub struct LogProgress {
    pub bytes_out: u64,
    pub last_payload: Instant,
    /// The kubelet's response has broken, and no other has taken its place yet.
    pub resuming: bool,
    /// The client is not reading.
    pub blocked: bool,
}

impl LogHandle {
    pub(super) fn new(id: u64, about: Arc<About>) -> Self {
        let opened = Instant::now();
        let progress = LogProgress { bytes_out: 0, last_payload: opened, resuming: false, blocked: false };
        Self {
            id,
            about,
            opened,
            progress: progress.into(),
            why_ended: OnceLock::new(),
            ended: Notify::new(),
        }
    }

    pub fn progress(&self) -> MutexGuard<'_, LogProgress> {
        lock(&self.progress)
    }

    /// `why` goes into the log's last line, so it must be printable. The first reason stands.
    pub fn end(&self, why: &str) {
        self.why_ended.get_or_init(|| why.into());
        self.ended.notify_one();
    }

    /// For the log's own task alone.
    pub async fn ended(&self) -> &str {
        self.ended.notified().await;
        self.why_ended.get().map_or("", String::as_str)
    }
}
