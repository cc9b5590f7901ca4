//! Flags and printing, one file a subcommand.

mod demo;
mod load;
mod node;
mod serve;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use crate::model::text;

#[derive(Parser)]
#[command(name = "hangup", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the leak and its cure on loopback: no root, no cluster, no files
    Demo(demo::Args),
    /// Run the proxy in front of a kubelet
    Serve(Box<serve::Args>),
    /// Run fault and load scenarios against a cluster, a kubelet or the simulated one
    Load(Box<load::Args>),
    /// Find and reclaim a node's other leaks
    Node(Box<node::Args>),
}

/// Exits 0 when fine, 1 on failure or when leaks were found, and 2 on wrong usage.
pub fn run() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| exit_for(&error));
    // Fails only when a provider is already installed.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let outcome = match cli.command {
        Command::Demo(args) => demo::run(args),
        Command::Serve(args) => serve::run(*args),
        Command::Load(args) => load::run(*args),
        Command::Node(args) => node::run(*args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("hangup: {}", text::escaped(&format!("{error:#}")));
        ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
    })
}

/// A bad value gets one line that names the flag and the cause. clap explains the rest better.
fn exit_for(error: &clap::Error) -> ! {
    if error.kind() != ErrorKind::ValueValidation {
        error.exit();
    }
    let message = error.to_string();
    let line = message.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    eprintln!("hangup: {}", text::escaped(line.trim_end()));
    std::process::exit(2)
}

/// A mistake in the command line that clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);
