//! `hangup probe`.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};

use super::print;
use crate::admin::client;

const MAX_ANSWER: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct ProbeArgs {
    /// What to ask
    #[arg(value_parser = ["/healthz", "/readyz", "/rolloutz"])]
    route: String,
    /// The --probe-socket of the process to ask
    #[arg(long, env = "HANGUP_PROBE_SOCKET", value_name = "FILE")]
    probe_socket: PathBuf,
}

pub fn run(ProbeArgs { route, probe_socket }: &ProbeArgs) -> anyhow::Result<ExitCode> {
    let answer = get(probe_socket, route)
        .with_context(|| format!("--probe-socket: no answer at {}", probe_socket.display()))?;
    let (head, text) = answer.split_once("\r\n\r\n").context("the process closed the connection")?;
    ensure!(head.split(' ').nth(1) == Some("200"), "{}", text.trim_end());
    print(text).map(|_| ExitCode::SUCCESS)
}

fn get(socket: &Path, route: &str) -> std::io::Result<String> {
    let (mut stream, mut answer) = (client::open(socket)?, String::new());
    stream.write_all(format!("GET {route} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.take(MAX_ANSWER).read_to_string(&mut answer)?;
    Ok(answer)
}
