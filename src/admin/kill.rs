//! Ends sessions, in whichever of the node's processes holds them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{anyhow, ensure};

use super::client;
use super::protocol::{Command, MAX_IDS, Session};
use crate::usage::Usage;

/// `kubectl hangup` knows this complaint by its words, in every release.
pub const UNKNOWN_ID: &str = "no session has the id";

/// Begins each line on stderr that tells of a session's command, which `kubectl hangup` passes on.
pub const FATE_PREFIX: &str = "hangup: session ";

#[derive(Default)]
pub struct Killed {
    /// By id, with what became of the command where there is one.
    pub sessions: BTreeMap<u64, Option<Command>>,
    pub failures: Vec<anyhow::Error>,
}

/// An id that no session has is a failure.
pub fn by_id(socket: &Path, ids: &[u64], hang_up: bool) -> anyhow::Result<Killed> {
    let mut killed = kill(socket, ids, hang_up)?;
    let unknown = ids.iter().filter(|id| !killed.sessions.contains_key(id));
    killed.failures.extend(unknown.map(|id| anyhow!("{UNKNOWN_ID} {id}; see `hangup sessions`")));
    Ok(killed)
}

/// A session that ends by itself meanwhile is no failure.
pub fn in_pod(socket: &Path, pod: &str, hang_up: bool) -> anyhow::Result<Killed> {
    kill(socket, &ids_in_pod(&client::sessions(socket)?.found, pod)?, hang_up)
}

/// Having none to end is no failure, but a process that does not list its own is one.
pub fn all(socket: &Path, hang_up: bool) -> anyhow::Result<Killed> {
    let listed = client::sessions(socket)?;
    let mut killed = kill(socket, &Vec::from_iter(listed.found.iter().map(|session| session.id)), hang_up)?;
    if killed.failures.is_empty() {
        killed.failures = listed.failures;
    }
    Ok(killed)
}

fn kill(socket: &Path, ids: &[u64], hang_up: bool) -> anyhow::Result<Killed> {
    let mut killed = Killed::default();
    for ids in ids.chunks(MAX_IDS) {
        let answers = client::kill(socket, ids, hang_up)?;
        killed.sessions.extend(answers.found.into_iter().map(|ended| (ended.id, ended.command)));
        killed.failures.extend(answers.failures);
    }
    Ok(killed)
}

fn ids_in_pod(sessions: &[Session], pod: &str) -> anyhow::Result<Vec<u64>> {
    let chosen: Vec<_> = sessions.iter().filter(|session| session.is_in_pod(pod)).collect();
    ensure!(!chosen.is_empty(), "no session is open for the pod {pod}");
    if let Some(other) = chosen.iter().find(|session| session.namespace != chosen[0].namespace) {
        let (one, other) = (&chosen[0].namespace, &other.namespace);
        return Err(
            Usage(format!("--pod: {one} and {other} each have a pod {pod}; write NAMESPACE/{pod}")).into()
        );
    }
    Ok(chosen.iter().map(|session| session.id).collect())
}
