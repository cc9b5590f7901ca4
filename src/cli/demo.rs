//! `hangup demo`.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::builder::styling::{AnsiColor, Style};
use futures_util::stream::{FuturesOrdered, StreamExt};

use crate::load::demo::{ACTS, Measure, Reading};
use crate::load::sim::Pki;

const STORY_WIDTH: usize = 42;
const COLUMN_WIDTH: usize = 17;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    crate::load::raise_fd_limit();
    let healthy = match tokio::runtime::Runtime::new()?.block_on(perform(&mut std::io::stdout())) {
        Err(error) if error.downcast_ref().is_some_and(closed_pipe) => false,
        outcome => outcome?,
    };
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Says whether hangup kept every promise.
async fn perform(out: &mut impl Write) -> Result<bool> {
    let bold = style(Style::new().bold());
    writeln!(
        out,
        "Each line runs the same clients against two SIMULATED kubelets on loopback, one\n\
         of them behind hangup, with its deadlines cut to seconds. TLS, SPDY, WebSocket\n\
         and the proxy are real, and the operating system counts the sockets.\n\n\
         {bold}{:STORY_WIDTH$}  {:>COLUMN_WIDTH$}{:>COLUMN_WIDTH$}{bold:#}",
        "", "without hangup", "with hangup",
    )?;
    let pki = &Arc::new(Pki::generate()?);
    let mut acts: FuturesOrdered<_> =
        ACTS.iter().map(|act| async move { (act, act.play(pki).await) }).collect();
    let (mut healthy, mut last_heading) = (true, "");
    while let Some((act, readings)) = acts.next().await {
        let [direct, guarded] = readings.context(act.story)?;
        let heading = match act.measure {
            Measure::SocketsLeft(_) => "Sockets that the kubelet never closes",
            Measure::OutputLost => "Output that never arrives",
            Measure::ExitCodeAfterCrash => "The exit code that arrives (kubectl takes none for 0)",
        };
        if std::mem::replace(&mut last_heading, heading) != heading {
            writeln!(out, "{bold}{heading}{bold:#}")?;
        }
        writeln!(out, "  {:STORY_WIDTH$}{}{}", act.story, cell(&direct), cell(&guarded))?;
        healthy &= guarded.healthy;
    }
    writeln!(
        out,
        "\nAll but the first line happen on today's Kubernetes. A simulation cannot prove\n\
         that, so try a cluster of yours. It takes one small pod and three minutes:\n\n    \
         hangup load faults"
    )?;
    Ok(healthy)
}

fn cell(reading: &Reading) -> String {
    let colour = style(if reading.healthy { AnsiColor::Green } else { AnsiColor::Red }.on_default());
    format!("{colour}{:>COLUMN_WIDTH$}{colour:#}", reading.text)
}

fn style(wanted: Style) -> Style {
    let plain = !std::io::stdout().is_terminal()
        || std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    if plain { Style::new() } else { wanted }
}

fn closed_pipe(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::BrokenPipe
}
