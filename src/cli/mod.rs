//! Flags and printing, one file a subcommand.

mod demo;
mod kill;
mod load;
mod node;
mod serve;
mod sessions;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use crate::admin;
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
    /// List the exec, attach and port-forward sessions on this node
    Sessions(sessions::Args),
    /// End sessions, and tell their clients why
    Kill(kill::Args),
    /// Run fault and load scenarios against a cluster, a kubelet or the simulated one
    Load(Box<load::Args>),
    /// Find and reclaim a node's other leaks
    Node(Box<node::Args>),
}

#[derive(clap::Args)]
pub struct AdminSocket {
    /// The proxy's socket for `sessions`, `kill` and upgrades [default: /run/hangup/admin.sock for root, else
    /// /tmp/hangup-UID/admin.sock]
    #[arg(long, env = "HANGUP_ADMIN_SOCKET", value_name = "FILE")]
    admin_socket: Option<PathBuf>,
}

impl AdminSocket {
    fn path(&self) -> anyhow::Result<PathBuf> {
        self.admin_socket.clone().map_or_else(admin::socket::default_path, Ok).context("--admin-socket")
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Output {
    Table,
    Json,
}

/// Exits 0 when fine, 1 on failure or when leaks were found, and 2 on wrong usage.
pub fn run() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| exit_for(&error));
    // Fails only when a provider is already installed.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let outcome = match cli.command {
        Command::Demo(args) => demo::run(args),
        Command::Serve(args) => serve::run(*args),
        Command::Sessions(args) => sessions::run(&args),
        Command::Kill(args) => kill::run(&args),
        Command::Load(args) => load::run(*args),
        Command::Node(args) => node::run(*args),
    };
    outcome.unwrap_or_else(|error| {
        complain(&error);
        ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
    })
}

fn complain(error: &anyhow::Error) {
    eprintln!("hangup: {}", text::escaped(&format!("{error:#}")));
}

/// Returns whether anyone still reads: `hangup sessions | head` is no failure.
fn print(text: &str) -> anyhow::Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write to stdout"),
    }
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
