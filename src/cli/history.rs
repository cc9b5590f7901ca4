//! `hangup history`, and what `kubectl hangup history` shares with it.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use jiff::Timestamp;

use super::{print, table};
use crate::history::apiserver_log::ApiserverLog;
use crate::history::reader::{self, HistoryFilter};
use crate::history::{PastSession, USUAL_FOLDER, users};
use crate::model::duration;
use crate::usage::Usage;

/// Its name, whether it is shown, and its cell.
type HistoryColumn = (&'static str, bool, fn(&PastSession) -> String);

// `kubectl hangup history` takes the same.
#[derive(clap::Args)]
pub struct HistoryFlags {
    /// Only this pod's sessions, even if the pod is gone
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pub pod: Option<String>,
    /// Only sessions that were open at or after this time: 2026-01-02T15:04:05Z, or 12h for that long ago
    #[arg(long, value_name = "TIME", value_parser = moment)]
    pub since: Option<Timestamp>,
    /// Only sessions that were open in this second, written as for --since
    #[arg(long, value_name = "TIME", value_parser = moment)]
    pub at: Option<Timestamp>,
    /// An apiserver's audit log, from which to name each session's user; may be repeated
    #[arg(long, value_name = "FILE")]
    apiserver_audit: Vec<PathBuf>,
    /// The name in the certificate that the apiserver shows to kubelets, as `-o wide` has it under CALLER
    #[arg(long, value_name = "NAME", default_value = "kube-apiserver-kubelet-client")]
    apiserver_caller: String,
    /// `wide` adds columns, and `json` is one line
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub output: HistoryFormat,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum HistoryFormat {
    Table,
    Wide,
    Json,
}

#[derive(clap::Args)]
pub struct HistoryArgs {
    /// Only this namespace's sessions
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    flags: HistoryFlags,
    /// The --history-dir of `hangup serve`, which need not be running
    #[arg(long, env = "HANGUP_HISTORY_DIR", value_name = "DIR", default_value = USUAL_FOLDER)]
    history_dir: PathBuf,
}

pub fn run(HistoryArgs { namespace, flags, history_dir }: &HistoryArgs) -> anyhow::Result<ExitCode> {
    let (namespace, pod) = match (namespace, flags.pod.as_ref().and_then(|pod| pod.split_once('/'))) {
        (Some(other), Some((one, _))) if one != other => {
            return Err(Usage(format!("--pod names the namespace {one}, and -n names {other}")).into());
        }
        (_, Some((namespace, pod))) => (Some(namespace.into()), Some(pod.into())),
        (_, None) => (namespace.clone(), flags.pod.clone()),
    };
    let filter = HistoryFilter { namespace, pod, since: flags.since, at: flags.at };
    let read = |found: &mut dyn FnMut(PastSession)| {
        reader::read(history_dir, &filter, found).context("--history-dir")
    };
    let mut notes = Vec::new();
    if flags.output == HistoryFormat::Json && flags.apiserver_audit.is_empty() {
        // This is what the plugin runs beside the proxy, so it must not hold every session at once.
        print_json(read)?;
    } else {
        let mut sessions = Vec::new();
        let damaged = read(&mut |session| sessions.push(session))?;
        notes = flags.complete(&mut sessions, damaged)?;
        if flags.output == HistoryFormat::Json {
            print_json(|found| {
                sessions.into_iter().for_each(found);
                Ok(damaged)
            })?;
        } else {
            print(&flags.table(&sessions))?;
        }
    }
    notes.iter().for_each(|note| eprintln!("{note}"));
    Ok(ExitCode::SUCCESS)
}

/// `read` hands over the sessions, and returns the count of damaged lines. If it fails, the JSON is left unfinished.
fn print_json(read: impl FnOnce(&mut dyn FnMut(PastSession)) -> anyhow::Result<u64>) -> anyhow::Result<()> {
    let (mut out, mut separator) = (BufWriter::with_capacity(64 << 10, io::stdout().lock()), "");
    let mut written = write!(out, r#"{{"version":1,"sessions":["#);
    let damaged = read(&mut |session| {
        if written.is_ok() {
            written =
                write!(out, "{separator}").and_then(|()| Ok(serde_json::to_writer(&mut out, &session)?));
            separator = ",";
        }
    })?;
    match written.and_then(|()| writeln!(out, r#"],"damaged_lines":{damaged}}}"#)).and_then(|()| out.flush())
    {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to stdout"),
    }
}

impl HistoryFlags {
    /// Puts the oldest first, and names the users. Returns what to say on stderr.
    pub fn complete(&self, sessions: &mut [PastSession], damaged: u64) -> anyhow::Result<Vec<String>> {
        sessions.sort_by_cached_key(|session| (session.start, session.id));
        let mut notes =
            Vec::from_iter((damaged > 0).then(|| format!("Passed over {damaged} damaged lines.")));
        notes.extend(
            (sessions.is_empty() && self.output != HistoryFormat::Json).then(|| "No sessions found.".into()),
        );
        if self.apiserver_audit.is_empty() {
            return Ok(notes);
        }
        let mut log = ApiserverLog::about(sessions);
        for path in &self.apiserver_audit {
            let read = File::open(path).map_err(Into::into).and_then(|file| log.read(file));
            read.with_context(|| format!("--apiserver-audit: {}", path.display()))?;
        }
        let caller = &self.apiserver_caller;
        users::name(sessions, log.into_requests(), caller);
        if !sessions.is_empty() && sessions.iter().all(|session| session.caller.as_ref() != Some(caller)) {
            notes.push(format!(
                "No caller is {caller}. If the apiserver has another name, give --apiserver-caller."
            ));
        }
        Ok(notes)
    }

    pub fn table(&self, sessions: &[PastSession]) -> String {
        let (wide, users) = (self.output == HistoryFormat::Wide, !self.apiserver_audit.is_empty());
        let columns: [HistoryColumn; _] = [
            ("NODE", true, |it| it.node.clone()),
            ("ID", wide, |it| it.id.to_string()),
            ("POD", true, |it| format!("{}/{}", it.namespace, it.pod)),
            ("CONTAINER", wide, |it| it.container.clone()),
            ("KIND", true, |it| format!("{}{}", it.kind, if it.tty { "+tty" } else { "" })),
            ("USER", users, user),
            ("CALLER", wide, caller),
            ("RULE", wide, |it| it.rule.clone().unwrap_or_default()),
            ("START", true, |it| format!("{:.0}", it.start)),
            ("END", true, |it| it.end.map(|end| format!("{end:.0}")).unwrap_or_default()),
            ("CAUSE", true, |it| it.cause.clone()),
            ("EXPLANATION", true, |it| match &it.killed_by {
                Some(user) => format!("{} (by {user})", it.explanation),
                None => it.explanation.clone(),
            }),
        ];
        let shown = || columns.iter().filter(|(_, shown, _)| *shown);
        let rows = sessions.iter().map(|session| shown().map(move |(.., cell)| cell(session)));
        if sessions.is_empty() { String::new() } else { table::render(shown().map(|(name, ..)| *name), rows) }
    }
}

fn caller(session: &PastSession) -> String {
    session.caller.clone().unwrap_or_else(|| format!("({})", session.auth))
}

fn user(session: &PastSession) -> String {
    match &session.users[..] {
        [] if session.matched.as_deref() == Some("direct") => format!("{} (direct)", caller(session)),
        [] => "(not in the log)".into(),
        users => Vec::from_iter(users.iter().map(ToString::to_string)).join(" or "),
    }
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || Timestamp::now().checked_sub(duration::parse(text).ok()?).ok();
    let advice =
        "write a time with its zone, such as 2026-01-02T15:04:05Z, or how long ago, such as 90m or 48h";
    text.parse().ok().or_else(ago).ok_or(advice)
}
