//! The caller's side of `hangup kill`: asks each of the node's processes to end sessions.

use std::path::Path;

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};

use super::client;
use super::protocol::{Ended, MAX_IDS};
use crate::model::KillNote;
use crate::usage::Usage;

/// Also the JSON of `hangup kill`, which `docs/audit.md` describes.
#[derive(Default, Serialize, Deserialize)]
pub struct KillReport {
    pub killed: Vec<Ended>,
    /// The ids that were asked for and that no session has.
    pub unknown: Vec<u64>,
    /// Why a process did not answer. Its sessions may still be open.
    pub unanswered: Vec<String>,
}

pub fn by_id(socket: &Path, ids: &[u64], hang_up: bool, note: &KillNote) -> anyhow::Result<KillReport> {
    let mut report = KillReport::default();
    for ids in ids.chunks(MAX_IDS) {
        let answers = client::kill(socket, ids, hang_up, note)?;
        report.killed.extend(answers.found);
        report.unanswered.extend(answers.failures.iter().map(|error| format!("{error:#}")));
    }
    report.killed.sort_by_key(|ended| ended.id);
    report.killed.dedup_by_key(|ended| ended.id);
    report.unknown.extend(ids.iter().filter(|id| !report.killed.iter().any(|ended| ended.id == **id)));
    Ok(report)
}

/// Ends the sessions of `pod`, or without one every session. One that ends by itself meanwhile is not `unknown`.
pub fn listed(
    socket: &Path,
    pod: Option<&str>,
    hang_up: bool,
    note: &KillNote,
) -> anyhow::Result<KillReport> {
    let client::Answers { found: mut sessions, failures } = client::sessions(socket)?;
    if let Some(pod) = pod {
        sessions.retain(|session| session.is_in_pod(pod));
        ensure!(!sessions.is_empty(), "no session is open for the pod {pod}");
        if let Some(other) = sessions.iter().find(|session| session.namespace != sessions[0].namespace) {
            let (one, other) = (&sessions[0].namespace, &other.namespace);
            bail!(Usage(format!("--pod: {one} and {other} each have a pod {pod}; write NAMESPACE/{pod}")));
        }
    }
    let mut report =
        by_id(socket, &Vec::from_iter(sessions.iter().map(|session| session.id)), hang_up, note)?;
    report.unknown.clear();
    if report.unanswered.is_empty() {
        report.unanswered.extend(failures.iter().map(|error| format!("{error:#}")));
    }
    Ok(report)
}
