//! `hangup sessions`.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use comfy_table::Table;
use comfy_table::presets::NOTHING;

use super::{AdminSocket, Output, complain, print};
use crate::admin::client;
use crate::admin::protocol::{self, Response, Session};
use crate::model::{duration, text};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const COLUMNS: [&str; 14] = [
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
];

#[derive(clap::Args)]
#[group(id = "sessions")]
pub struct Args {
    /// Only this pod's sessions
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pod: Option<String>,
    /// JSON is one line for each listing
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    /// List them again every second
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    admin_socket: AdminSocket,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let path = args.admin_socket.path()?;
    let redraw = args.watch && args.output == Output::Table && std::io::stdout().is_terminal();
    loop {
        let mut answers = client::sessions(&path)?;
        answers.found.retain(|session| args.pod.as_ref().is_none_or(|pod| session.is_in_pod(pod)));
        let listing = match args.output {
            Output::Table => table(&answers.found),
            Output::Json => String::from_utf8(protocol::encode(Response::Sessions(answers.found))?)?,
        };
        let read = print(&format!("{}{listing}", if redraw { CLEAR_SCREEN } else { "" }))?;
        answers.failures.iter().for_each(complain);
        if !(args.watch && read) {
            // A list with a process missing must not pass for the whole.
            return Ok(ExitCode::from(u8::from(!answers.failures.is_empty())));
        }
        std::thread::sleep(WATCH_INTERVAL);
    }
}

fn table(sessions: &[Session]) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(COLUMNS).add_rows(sessions.iter().map(row));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

fn row(session: &Session) -> [String; COLUMNS.len()] {
    let time = |seconds: f64| duration::format(Duration::from_secs(seconds as u64));
    let cells = [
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
    ];
    cells.map(|cell| if cell.is_empty() { "-".into() } else { text::escaped(&cell) })
}

fn size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1}{unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes}B"),
    }
}
