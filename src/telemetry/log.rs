//! Structured logs on stderr.

use std::io;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::Spool;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Json,
    Text,
}

/// Call this once in a process, and flush the returned spool before exiting.
pub fn install(format: LogFormat, level: Level) -> io::Result<Spool> {
    let spool = Spool::start("log", io::stderr())?;
    let writer = spool.clone();
    let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(move || writer.clone());
    let layer = match format {
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
        LogFormat::Text => layer.boxed(),
    };
    // Only our own events: libraries' may quote headers, and so tokens.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let installed = tracing_subscriber::registry().with(layer).with(ours).try_init();
    installed.map_err(io::Error::other)?;
    // The default hook writes to stderr directly, and would stop a thread that moves bytes.
    std::panic::set_hook(Box::new(|panic| tracing::error!(panic = ?panic.to_string(), "internal error")));
    Ok(spool)
}

pub fn level(name: &str) -> Result<Level, &'static str> {
    name.parse().ok().filter(|level| *level != Level::TRACE).ok_or("write error, warn, info or debug")
}
