//! `hangup kill`.

use std::process::ExitCode;

use super::{AdminSocket, complain, print};
use crate::admin::kill::{self, FATE_PREFIX, Killed};
use crate::model::text;

// Which sessions to end, and how. `kubectl hangup kill` takes the same.
#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("sessions").required(true).args(["ids", "pod", "all"]))]
pub struct Order {
    /// As `sessions` lists them
    #[arg(value_name = "ID")]
    pub ids: Vec<u64>,
    /// Every session of this pod
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pub pod: Option<String>,
    /// Every session that `sessions` lists
    #[arg(long)]
    pub all: bool,
    /// Also stop each exec's command where its process can be identified, whatever its policy rule says
    #[arg(long)]
    pub hang_up: bool,
}

#[derive(clap::Args)]
#[group(id = "kill")]
pub struct Args {
    #[command(flatten)]
    order: Order,
    #[command(flatten)]
    admin_socket: AdminSocket,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let path = args.admin_socket.path()?;
    let Order { ids, pod, all, hang_up } = &args.order;
    let Killed { sessions, failures } = match pod {
        Some(pod) => kill::in_pod(&path, pod, *hang_up)?,
        None if *all => kill::all(&path, *hang_up)?,
        None => kill::by_id(&path, ids, *hang_up)?,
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
