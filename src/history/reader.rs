//! Reads the history back, in one pass.
//!
//! This runs in the proxy's container and under its memory limit. So each session is handed on as soon as its
//! end is read, and only its id is kept.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::Context;
use jiff::Timestamp;

use super::files::{self, FileStanding};
use super::past_session::{PastSession, StoredLine};
use crate::model::cause::Mishap;
use crate::telemetry::audit::VERSION;

/// Above the longest line that hangup writes, and any that an apiserver writes for an exec.
const MAX_LINE: u64 = 4 << 20;

/// Which sessions to read.
#[derive(Clone, Default)]
pub struct HistoryFilter {
    pub namespace: Option<String>,
    pub pod: Option<String>,
    /// Sessions that were open at some time from then on.
    pub since: Option<Timestamp>,
    /// Sessions that were open within that second.
    pub at: Option<Timestamp>,
}

impl HistoryFilter {
    fn holds_pod(&self, line: &StoredLine) -> bool {
        self.namespace.as_ref().is_none_or(|namespace| line.namespace == *namespace)
            && self.pod.as_ref().is_none_or(|pod| line.pod == *pod)
    }

    fn holds_span(&self, start: Timestamp, end: Timestamp) -> bool {
        self.since.is_none_or(|since| end >= since)
            && self.at.is_none_or(|at| (start.as_second()..=end.as_second()).contains(&at.as_second()))
    }
}

/// Hands each session to `found`, in no order. Returns how many lines could not be read.
pub fn read(
    folder: &Path,
    filter: &HistoryFilter,
    mut found: impl FnMut(PastSession),
) -> anyhow::Result<u64> {
    let (mut unclosed, mut closed) = (BTreeMap::new(), HashSet::new());
    let (mut seen, mut damaged) = (HashSet::new(), 0);
    // The second listing has the files that were begun during the first pass.
    for _ in 0..2 {
        let listed = files::list(folder).with_context(|| format!("cannot read {}", folder.display()))?;
        for (path, _) in listed.into_iter().filter(|(path, _)| seen.insert(path.clone())) {
            let mut read_file = || {
                let file = File::open(&path)?;
                let standing = files::standing(&file)?;
                let last_alive = Timestamp::try_from(file.metadata()?.modified()?).unwrap_or_default();
                each_line(&file, |line, _| match line.event.as_str() {
                    _ if !filter.holds_pod(&line) || closed.contains(&line.id) => {}
                    "open" => drop(unclosed.insert(line.id, (line, standing, last_alive))),
                    "close" => {
                        closed.insert(line.id);
                        let (end, mut session) = (line.time, PastSession::from(line));
                        if let Some((open, ..)) = unclosed.remove(&session.id) {
                            (session.start, session.setup_seconds) = (open.time, open.setup_seconds);
                        }
                        if filter.holds_span(session.start, end) {
                            found(session);
                        }
                    }
                    _ => {}
                })
            };
            damaged += match read_file() {
                // A writer has just removed it to make room.
                Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
                result => result.with_context(|| format!("cannot read {}", path.display()))?,
            };
        }
    }
    for (line, standing, last_alive) in unclosed.into_values() {
        let mut session = PastSession::from(line);
        match standing {
            FileStanding::BeingWritten => {}
            FileStanding::Crashed => session.end_at(last_alive, Mishap::Crashed.label().into()),
            FileStanding::Finished => session.end_unrecorded(),
        }
        let latest_end = if standing == FileStanding::BeingWritten { Timestamp::MAX } else { last_alive };
        if filter.holds_span(session.start, latest_end.max(session.start)) {
            found(session);
        }
    }
    Ok(damaged)
}

/// Hands on each line with its text. Returns how many could not be read.
pub(super) fn each_line(file: &File, mut take: impl FnMut(StoredLine, &[u8])) -> io::Result<u64> {
    let mut damaged = 0;
    each_text_line(file, |text| match serde_json::from_slice::<StoredLine>(text) {
        Ok(line) if line.version == VERSION => take(line, text),
        Ok(_) => damaged += 1,
        // A last line with no newline may still be being written.
        Err(_) => damaged += u64::from(text.ends_with(b"\n") && text != b"\n"),
    })?;
    Ok(damaged)
}

/// A longer line than [`MAX_LINE`] comes in pieces.
pub(super) fn each_text_line(source: impl Read, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let (mut source, mut text) = (BufReader::with_capacity(64 << 10, source), Vec::new());
    while (&mut source).take(MAX_LINE).read_until(b'\n', &mut text)? > 0 {
        take(&text);
        text.clear();
    }
    Ok(())
}
