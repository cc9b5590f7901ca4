//! `hangup demo`.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::builder::styling::{AnsiColor, Style};
use futures_util::stream::{FuturesOrdered, StreamExt};

use crate::load::demo::{ACTS, Measure, Reading};
use crate::load::netns;
use crate::load::sim::Pki;
use crate::takeover::{Guards, Pacing};

const STORY_WIDTH: usize = 42;
const COLUMN_WIDTH: usize = 17;

pub fn run() -> Result<ExitCode> {
    crate::daemon::raise_descriptor_limit();
    // Threads and sockets belong to the namespace in which they were made, so this comes before any.
    let isolated = netns::enter();
    let healthy = match tokio::runtime::Runtime::new()?.block_on(perform(&mut io::stdout(), isolated)) {
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => false,
        outcome => outcome?,
    };
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Says whether hangup kept every promise.
async fn perform(out: &mut impl Write, isolated: io::Result<()>) -> Result<bool> {
    let guards = &Arc::new(Guards::start(isolated.is_ok(), Pacing::AsFallback));
    let obstacle = match isolated {
        Ok(()) => guards.of_node().obstacle,
        Err(error) => Some(format!("no network namespace: {error}")),
    };
    let guard = match &obstacle {
        None => "Guard: the takeover, in a network namespace of the demo's own. The kubelet\n\
                 decides on each session, and hangup then talks to the runtime itself."
            .into(),
        Some(why) => format!(
            "Guard: the pacer, which is hangup's fallback. As root the demo shows the default,\n\
             the takeover, and a session that outlives the kubelet.\n\
             Why not here: {why}."
        ),
    };
    let bold = style(Style::new().bold());
    writeln!(
        out,
        "Each line runs the same clients against two SIMULATED kubelets on loopback, one\n\
         of them behind hangup, with its deadlines cut to seconds. TLS, SPDY, WebSocket\n\
         and the proxy are real, and the operating system counts the sockets.\n\n\
         {guard}\n\n\
         {bold}{:STORY_WIDTH$}  {:>COLUMN_WIDTH$}{:>COLUMN_WIDTH$}{bold:#}",
        "", "without hangup", "with hangup",
    )?;
    let pki = &Arc::new(Pki::generate()?);
    let shown =
        ACTS.iter().filter(|act| obstacle.is_none() || !matches!(act.measure, Measure::SessionAfterRestart));
    let mut acts: FuturesOrdered<_> =
        shown.map(|act| async move { (act, act.play(pki, guards).await) }).collect();
    let (mut healthy, mut last_heading) = (true, "");
    while let Some((act, readings)) = acts.next().await {
        let [direct, guarded] = readings.context(act.story)?;
        let heading = match act.measure {
            Measure::SocketsLeft(_) => "Sockets that the kubelet never closes",
            Measure::OutputLost => "Output that never arrives",
            Measure::ExitCodeAfterCrash => "The exit code that arrives (kubectl takes none for 0)",
            Measure::SessionAfterRestart => "What becomes of an open session",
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
    let plain =
        !io::stdout().is_terminal() || std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    if plain { Style::new() } else { wanted }
}
