//! `hangup kill`.

use std::process::ExitCode;

use anyhow::anyhow;

use super::{AdminSocket, OutputFormat, exit_code, print};
use crate::admin::{kill_client, protocol};
use crate::model::{KillNote, text};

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
    /// Why, in up to 256 characters. The client, the history and whoever may view the pod's Events see it
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    pub reason: Option<String>,
}

#[derive(clap::Args)]
#[group(id = "kill")]
pub struct KillArgs {
    #[command(flatten)]
    order: KillFlags,
    /// Whom to record as the one who killed them [default: your user id]
    #[arg(long, env = "SUDO_USER", value_name = "NAME")]
    by: Option<String>,
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    #[command(flatten)]
    admin_socket: AdminSocket,
}

fn reason(words: &str) -> Result<String, &'static str> {
    if words.chars().count() > 256 { Err("write 256 characters at most") } else { Ok(words.into()) }
}

pub fn run(args: &KillArgs) -> anyhow::Result<ExitCode> {
    let path = args.admin_socket.path()?;
    let KillFlags { ids, pod, all, hang_up, reason } = &args.order;
    let note = KillNote { killed_by: args.by.clone(), kill_reason: reason.clone() };
    let report = match *all || pod.is_some() {
        true => kill_client::listed(&path, pod.as_deref(), *hang_up, &note)?,
        false => kill_client::by_id(&path, ids, *hang_up, &note)?,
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
