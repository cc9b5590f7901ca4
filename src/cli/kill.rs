//! `hangup kill`.

use std::process::ExitCode;

use super::{AdminSocket, complain, print};
use crate::admin::kill::{self, FATE_PREFIX, Killed};
use crate::model::text;

#[derive(clap::Args)]
#[group(id = "kill")]
pub struct Args {
    /// As `hangup sessions` lists them
    #[arg(value_name = "ID", required_unless_present = "pod", conflicts_with = "pod")]
    ids: Vec<u64>,
    /// Every session of this pod
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pod: Option<String>,
    /// Also stop each exec's command where its process can be identified, whatever its policy rule says
    #[arg(long)]
    hang_up: bool,
    #[command(flatten)]
    admin_socket: AdminSocket,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let path = args.admin_socket.path()?;
    let Killed { sessions, failures } = match &args.pod {
        Some(pod) => kill::in_pod(&path, pod, args.hang_up)?,
        None => kill::by_id(&path, &args.ids, args.hang_up)?,
    };
    print(&sessions.keys().map(|id| format!("killed {id}\n")).collect::<String>())?;
    for (id, command) in sessions.iter().filter_map(|(id, command)| Some((id, command.as_ref()?))) {
        if command.stopped {
            eprintln!("{FATE_PREFIX}{id}: its command was stopped");
        } else {
            let why = text::escaped(command.why.as_deref().unwrap_or("no reason was given"));
            eprintln!("{FATE_PREFIX}{id}: its command may run on: {why}");
        }
    }
    failures.iter().for_each(complain);
    Ok(ExitCode::from(u8::from(!failures.is_empty())))
}
