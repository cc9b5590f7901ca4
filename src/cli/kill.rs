//! `hangup kill`.

use std::process::ExitCode;

use super::{AdminSocket, complain, print};
use crate::admin::kill::{self, Killed};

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
    let Killed { ids, failures } = match &args.pod {
        Some(pod) => kill::in_pod(&path, pod)?,
        None => kill::by_id(&path, &args.ids)?,
    };
    print(&ids.iter().map(|id| format!("killed {id}\n")).collect::<String>())?;
    failures.iter().for_each(complain);
    Ok(ExitCode::from(u8::from(!failures.is_empty())))
}
