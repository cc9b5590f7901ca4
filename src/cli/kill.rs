//! `hangup kill`.

use std::process::ExitCode;

use anyhow::anyhow;

use super::{AdminSocket, OutputFormat, exit_code, print};
use crate::admin::{kill_client, protocol};
use crate::model::text;

// Which sessions to end, and how. `kubectl hangup kill` takes the same.
#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("sessions").required(true).args(["ids", "pod", "all"]))]
pub struct KillFlags {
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
pub struct KillArgs {
    #[command(flatten)]
    order: KillFlags,
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    #[command(flatten)]
    admin_socket: AdminSocket,
}

pub fn run(args: &KillArgs) -> anyhow::Result<ExitCode> {
    let path = args.admin_socket.path()?;
    let KillFlags { ids, pod, all, hang_up } = &args.order;
    let report = match *all || pod.is_some() {
        true => kill_client::listed(&path, pod.as_deref(), *hang_up)?,
        false => kill_client::by_id(&path, ids, *hang_up)?,
    };
    if args.output == OutputFormat::Json {
        print(&protocol::encode(&report)?)?;
    } else {
        // The plugin of 0.2.0 parses these lines and the complaint below, so their words must stay.
        for protocol::Ended { id, command } in &report.killed {
            print(&format!("killed {id}\n"))?;
            command
                .iter()
                .for_each(|it| eprintln!("hangup: session {id}: {}", text::escaped(&it.describe())));
        }
    }
    let unknown =
        report.unknown.iter().map(|id| anyhow!("no session has the id {id}; see `hangup sessions`"));
    Ok(exit_code(&Vec::from_iter(report.unanswered.into_iter().map(anyhow::Error::msg).chain(unknown))))
}
