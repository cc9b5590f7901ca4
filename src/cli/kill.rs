//! `hangup kill`.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::{anyhow, ensure};

use super::sessions::is_in_pod;
use super::{AdminSocket, Usage, complain, print};
use crate::admin::client;
use crate::admin::protocol::{MAX_IDS, Session};

#[derive(clap::Args)]
#[group(id = "kill")]
pub struct Args {
    /// As `hangup sessions` lists them
    #[arg(value_name = "ID", required_unless_present = "pod", conflicts_with = "pod")]
    ids: Vec<u64>,
    /// Every session of this pod
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pod: Option<String>,
    #[command(flatten)]
    admin_socket: AdminSocket,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let path = args.admin_socket.path()?;
    let ids = match &args.pod {
        Some(pod) => ids_in_pod(&client::sessions(&path)?.found, pod)?,
        None => args.ids.clone(),
    };
    let (mut killed, mut failures) = (BTreeSet::new(), Vec::new());
    for ids in ids.chunks(MAX_IDS) {
        let answers = client::kill(&path, ids)?;
        killed.extend(answers.found);
        failures.extend(answers.failures);
    }
    print(&killed.iter().map(|id| format!("killed {id}\n")).collect::<String>())?;
    let unknown = args.ids.iter().filter(|id| !killed.contains(id));
    failures.extend(unknown.map(|id| anyhow!("no session has the id {id}; see `hangup sessions`")));
    failures.iter().for_each(complain);
    Ok(ExitCode::from(u8::from(!failures.is_empty())))
}

fn ids_in_pod(sessions: &[Session], pod: &str) -> anyhow::Result<Vec<u64>> {
    let chosen: Vec<_> = sessions.iter().filter(|session| is_in_pod(session, pod)).collect();
    ensure!(!chosen.is_empty(), "no session is open for the pod {pod}");
    if let Some(other) = chosen.iter().find(|session| session.namespace != chosen[0].namespace) {
        let (one, other) = (&chosen[0].namespace, &other.namespace);
        return Err(
            Usage(format!("--pod: {one} and {other} each have a pod {pod}; write NAMESPACE/{pod}")).into()
        );
    }
    Ok(chosen.iter().map(|session| session.id).collect())
}
