//! The proxy's side of `hangup kill`: ends sessions, and learns what became of their commands.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::protocol::{CommandStatus, Ended};
use crate::model::{KillNote, Kind, Reason, text};
use crate::session::{Registered, Registry};

/// A terminal can be tagged only while its session is open, so the search comes before the cut.
const TIME_TO_FIND: Duration = Duration::from_secs(3);
/// Longer than a command is given to obey SIGHUP and then SIGKILL.
const TIME_TO_STOP: Duration = Duration::from_secs(9);
const POLL: Duration = Duration::from_millis(10);

/// `uid` has asked for it, and stands in if the note names nobody.
pub async fn kill(
    registry: &Registry,
    chosen: impl Fn(u64) -> bool,
    hang_up: bool,
    note: KillNote,
    uid: u32,
) -> Vec<Ended> {
    let shown =
        |words: Option<String>| words.filter(|words| !words.is_empty()).as_deref().map(text::printable);
    let killed_by = shown(note.killed_by).or_else(|| Some(format!("uid {uid} on the node")));
    let note = Arc::new(KillNote { killed_by, kill_reason: shown(note.kill_reason) });
    let sessions = Vec::from_iter(registry.entries().into_iter().filter(|entry| chosen(entry.session.id)));
    let logs = Vec::from_iter(registry.logs().into_iter().filter(|log| chosen(log.id)));
    let why = [Some(Reason::Killed.message()), note.kill_reason.as_deref()].into_iter().flatten();
    let why = Vec::from_iter(why).join(": ");
    logs.iter().for_each(|log| log.end(&why));
    let execs = || sessions.iter().filter_map(|entry| entry.custody.as_ref());
    if hang_up {
        execs().for_each(|command| command.ask_to_hang_up());
    }
    until(TIME_TO_FIND, || execs().all(|command| !command.is_searching())).await;
    sessions.iter().for_each(|entry| entry.session.kill(&note));
    until(TIME_TO_STOP, || execs().all(|command| command.verdict().is_some())).await;
    let ended = sessions.iter().map(|entry| Ended { id: entry.session.id, command: command(entry) });
    ended.chain(logs.iter().map(|log| Ended { id: log.id, command: None })).collect()
}

fn command(Registered { session, custody }: &Registered) -> Option<CommandStatus> {
    let why = match (session.about.target.kind, custody.as_ref().and_then(|command| command.verdict())) {
        (Kind::PortForward | Kind::Other, _) => return None,
        (Kind::Attach, _) => {
            Some("an attach shows the container's own process, which is never signalled".into())
        }
        (Kind::Exec, Some(verdict)) => verdict.why_it_may_run_on(),
        (Kind::Exec, None) => {
            Some("it is still being seen to, and the audit log will have the outcome".into())
        }
    };
    Some(CommandStatus { stopped: why.is_none(), why })
}

async fn until(limit: Duration, done: impl Fn() -> bool) {
    let deadline = Instant::now() + limit;
    while !done() && Instant::now() < deadline {
        sleep(POLL).await;
    }
}
