//! `hangup sessions`.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use super::table::{self, CLEAR_SCREEN};
use super::{AdminSocket, OutputFormat, exit_code, print};
use crate::admin::client::{self, Answers};
use crate::admin::protocol::{self, Response, Session};
use crate::fleet::own_exec;
use crate::model::duration;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
pub const COLUMNS: [&str; 16] = [
    "ID",
    "POD",
    "CONTAINER",
    "KIND",
    "PROTOCOL",
    "CALLER",
    "STATE",
    "AGE",
    "IDLE",
    "IN",
    "OUT",
    "WAITING",
    "PATH",
    "GUARD",
    "RULE",
    "COMMAND",
];

#[derive(clap::Args)]
#[group(id = "sessions")]
pub struct SessionsArgs {
    /// Only this namespace's sessions
    #[arg(short, long)]
    namespace: Option<String>,
    /// Only this pod's sessions
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pod: Option<String>,
    /// Add each exec's command line, which may hold secrets
    #[arg(long)]
    show_command: bool,
    /// JSON is one line for each listing
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    /// List them again every second
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    lister: Lister,
}

#[derive(clap::Args)]
pub struct Lister {
    #[command(flatten)]
    pub admin_socket: AdminSocket,
    /// Leave out the exec that runs this command line, which the value makes unique
    #[arg(long, hide = true)]
    asker: Option<String>,
}

impl Lister {
    pub fn list(&self) -> anyhow::Result<Answers<Session>> {
        let mut answers = client::sessions(&self.admin_socket.path()?)?;
        if self.asker.is_some() {
            let words: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
            own_exec::leave_out(&mut answers.found, &words.join(" "));
        }
        Ok(answers)
    }
}

pub fn run(args: &SessionsArgs) -> anyhow::Result<ExitCode> {
    let redraw = args.watch && args.output == OutputFormat::Table && std::io::stdout().is_terminal();
    loop {
        let mut answers = args.lister.list()?;
        answers.found.retain(|session| args.namespace.as_ref().is_none_or(|it| session.namespace == *it));
        answers.found.retain(|session| args.pod.as_ref().is_none_or(|pod| session.is_in_pod(pod)));
        if !args.show_command {
            answers.found.iter_mut().for_each(|session| session.command = None);
        }
        let columns = COLUMNS.len() - usize::from(!args.show_command);
        let rows = answers.found.iter().map(|session| row(session).into_iter().take(columns));
        let listing = match args.output {
            OutputFormat::Table => table::render(COLUMNS.into_iter().take(columns), rows),
            OutputFormat::Json => protocol::encode(Response::Sessions(answers.found))?,
        };
        let read = print(&format!("{}{listing}", if redraw { CLEAR_SCREEN } else { "" }))?;
        let code = exit_code(&answers.failures);
        if !(args.watch && read) {
            return Ok(code);
        }
        std::thread::sleep(WATCH_INTERVAL);
    }
}

pub fn row(session: &Session) -> [String; COLUMNS.len()] {
    let time = |seconds: f64| duration::format(Duration::from_secs(seconds as u64));
    [
        session.id.to_string(),
        format!("{}/{}", session.namespace, session.pod),
        session.container.clone(),
        format!("{}{}", session.kind, if session.tty { "+tty" } else { "" }),
        session.protocol.clone(),
        session.caller.clone().unwrap_or_else(|| format!("({})", session.auth)),
        format!("{}{}", session.state, if session.process_draining { "(old)" } else { "" }),
        time(session.age_seconds),
        time(session.idle_seconds),
        size(session.bytes_in),
        size(session.bytes_out),
        session.waiting.clone(),
        format!("{}{}", session.via, if session.translated { "+translated" } else { "" }),
        session.guard.clone(),
        session.rule.clone().unwrap_or_default(),
        session.command.clone().unwrap_or_default(),
    ]
}

fn size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1}{unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes}B"),
    }
}
