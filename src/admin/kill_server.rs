//! The proxy's side of `hangup kill`: ends sessions, and learns what became of their commands.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::protocol::{CommandStatus, Ended};
use crate::model::{Kind, Reason};
use crate::session::{Control, Registered, Registry};

/// A terminal can be tagged only while its session is open, so the search comes before the cut.
const TIME_TO_FIND: Duration = Duration::from_secs(3);
/// Longer than a command is given to obey SIGHUP and then SIGKILL.
const TIME_TO_STOP: Duration = Duration::from_secs(9);
const POLL: Duration = Duration::from_millis(10);

pub async fn kill(registry: &Registry, chosen: impl Fn(u64) -> bool, hang_up: bool) -> Vec<Ended> {
    let sessions = Vec::from_iter(registry.entries().into_iter().filter(|entry| chosen(entry.session.id)));
    let execs = || sessions.iter().filter_map(|entry| entry.custody.as_ref());
    if hang_up {
        execs().for_each(|command| command.ask_to_hang_up());
    }
    until(TIME_TO_FIND, || execs().all(|command| !command.is_searching())).await;
    sessions.iter().for_each(|entry| entry.session.send(Control::End(Reason::Killed)));
    until(TIME_TO_STOP, || execs().all(|command| command.verdict().is_some())).await;
    sessions.iter().map(|entry| Ended { id: entry.session.id, command: command(entry) }).collect()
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
