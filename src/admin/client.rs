//! Asks every process that shares an admin socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};

use super::protocol::{self, Ended, ProcessStatus, Request, Response, Session};
use super::socket;
use crate::audit::OpenSession;
use crate::model::{KillNote, Kind, State};

/// Longer than a process takes to find that the kubelet is silent.
pub const PATIENCE: Duration = Duration::from_secs(8);
/// Longer than a process takes to find and stop a command.
const KILL_PATIENCE: Duration = Duration::from_secs(20);
/// Over 1 KiB for each of ten times the default number of sessions.
pub(super) const MAX_RESPONSE: u64 = 256 << 20;

/// What the processes said, and why some said nothing.
pub struct Answers<T> {
    pub found: Vec<T>,
    pub failures: Vec<anyhow::Error>,
}

/// Oldest first.
pub fn sessions(path: &Path) -> anyhow::Result<Answers<Session>> {
    let mut answers = ask_all(path, &Request::Sessions, |response| match response {
        Response::Sessions(sessions) => Some(sessions),
        _ => None,
    })?;
    // A process that changed its socket's name meanwhile has answered twice.
    answers.found.sort_by_key(|session| session.id);
    answers.found.dedup_by_key(|session| session.id);
    answers.found.sort_by(|a, b| b.age_seconds.total_cmp(&a.age_seconds));
    Ok(answers)
}

/// Returns the sessions that were found. Takes [`protocol::MAX_IDS`] at most.
pub fn kill(path: &Path, ids: &[u64], hang_up: bool, note: &KillNote) -> anyhow::Result<Answers<Ended>> {
    ask_all(
        path,
        &Request::Kill { ids: ids.into(), hang_up, note: note.clone() },
        |response| match response {
            Response::Ended(sessions) => Some(sessions),
            _ => None,
        },
    )
}

/// The sessions that may hold a stream, for the node audit. A process that does not answer is left out.
pub fn streams(socket: &socket::AdminSocket) -> Vec<OpenSession> {
    let sessions = socket.path().and_then(|path| sessions(&path)).map_or(Vec::new(), |answers| answers.found);
    let has_stream =
        |state: &str| [State::Opening, State::Open, State::ClientClosed].map(State::label).contains(&state);
    let describe = |session: Session| OpenSession {
        place: (session.kind == Kind::Exec.label())
            .then(|| (format!("{}/{}", session.namespace, session.pod), session.container)),
        command: session.command.iter().flat_map(|line| line.split(' ')).map(Into::into).collect(),
        age: Duration::try_from_secs_f64(session.age_seconds).unwrap_or_default(),
    };
    sessions.into_iter().filter(|session| has_stream(&session.state)).map(describe).collect()
}

pub fn processes(path: &Path) -> anyhow::Result<Answers<ProcessStatus>> {
    ask_all(path, &Request::Status, |response| match response {
        Response::Status(process) => Some(vec![*process]),
        _ => None,
    })
}

/// Reads and writes on the connection give up after a few seconds.
pub fn open(path: &Path) -> io::Result<UnixStream> {
    let socket = socket::connect(path)?;
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    Ok(UnixStream::from(socket))
}

/// Connects to each process. A process only ever moves to the first socket name, so that name is tried last.
fn connections(path: &Path) -> impl Iterator<Item = (PathBuf, io::Result<UnixStream>)> {
    let absent = |error: &io::Error| {
        matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound)
    };
    let present = move |slot: &PathBuf| slot == path || slot.exists();
    socket::slots(path).rev().filter(present).filter_map(move |slot| match open(&slot) {
        Err(error) if absent(&error) => None,
        result => Some((slot, result)),
    })
}

/// Fails if no process answers.
fn ask_all<T>(
    path: &Path,
    request: &Request,
    expected: impl Fn(Response) -> Option<Vec<T>>,
) -> anyhow::Result<Answers<T>> {
    let (mut answers, mut answered) = (Answers { found: Vec::new(), failures: Vec::new() }, false);
    for (slot, stream) in connections(path) {
        let items = ask(stream, request)
            .and_then(|response| expected(response).context("it answered another question"));
        match items.with_context(|| format!("--admin-socket: cannot ask {}", slot.display())) {
            Ok(items) => {
                answered = true;
                answers.found.extend(items);
            }
            Err(error) => answers.failures.push(error),
        }
    }
    if answered {
        return Ok(answers);
    }
    Err(answers
        .failures
        .pop()
        .unwrap_or_else(|| anyhow!("--admin-socket: no `hangup serve` is listening at {}", path.display())))
}

fn ask(stream: io::Result<UnixStream>, request: &Request) -> anyhow::Result<Response> {
    let mut line = Vec::new();
    let exchange = stream.and_then(|mut stream| {
        if matches!(request, Request::Kill { .. }) {
            stream.set_read_timeout(Some(KILL_PATIENCE))?;
        }
        stream.write_all(protocol::encode(request)?.as_bytes())?;
        BufReader::new(stream.take(MAX_RESPONSE)).read_until(b'\n', &mut line)
    });
    match exchange {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!("the process does not answer"),
        Ok(0) => bail!("the process closed the connection"),
        result => result?,
    };
    match protocol::decode(&line) {
        Ok(Response::Error(why)) | Err(why) => bail!(why),
        Ok(response) => Ok(response),
    }
}
