//! Flags and printing, one file a subcommand.

mod demo;
mod doctor;
mod fleet;
mod history;
mod kill;
mod load;
mod node;
mod policy;
mod probe;
#[cfg(test)]
mod reference;
mod serve;
mod sessions;
mod setup;
mod shell_help;
mod status;
mod table;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use clap::error::ErrorKind;

use crate::admin::socket::AdminSocket;
use crate::model::text;
use crate::usage::Usage;

#[derive(Parser)]
#[command(name = "hangup", version, about)]
enum Cli {
    /// Show the leak and its cure on loopback: no root, no cluster, no files
    Demo,
    /// Give this node a CA of its own, and show the change that makes the kubelet trust it
    Setup(setup::SetupArgs),
    /// Say what is wrong with this node, and how to fix it
    Doctor(Box<doctor::DoctorArgs>),
    /// Run the proxy in front of a kubelet
    Serve(Box<serve::ServeArgs>),
    /// Say in one line whether this node is protected
    Status(status::StatusArgs),
    /// List the exec, attach and port-forward sessions on this node
    Sessions(sessions::SessionsArgs),
    /// List this node's past and open sessions, and why each ended
    History(history::HistoryArgs),
    /// End sessions, and tell their clients why
    Kill(kill::KillArgs),
    /// Ask one process for its health, as the chart's probes do, and exit 1 if that is bad
    Probe(probe::ProbeArgs),
    /// Check a policy file
    #[command(subcommand)]
    Policy(policy::PolicyCommand),
    /// Run fault and load scenarios against a cluster, a kubelet or the simulated one
    Load(Box<load::LoadArgs>),
    /// Find and reclaim a node's other leaks
    Node(Box<node::NodeArgs>),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Write the man pages of hangup and of the kubectl plugin
    Man {
        /// Where to write them, such as /usr/local/share/man/man1
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum OutputFormat {
    Table,
    Json,
}

/// Exits 0 when fine, 1 on failure or when leaks were found, and 2 on wrong usage.
pub fn run() -> ExitCode {
    // Fails only when a provider is already installed.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let program = std::env::args_os().next().unwrap_or_default();
    let outcome = match Path::new(&program).file_name().and_then(|name| name.to_str()) {
        Some(fleet::PROGRAM) => fleet::run(parse()),
        Some(fleet::COMPLETER) => fleet::complete(),
        _ => run_command(parse()),
    };
    outcome.unwrap_or_else(|error| {
        complain(&error);
        ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
    })
}

fn run_command(command: Cli) -> anyhow::Result<ExitCode> {
    match command {
        Cli::Demo => demo::run(),
        Cli::Setup(args) => setup::run(&args),
        Cli::Doctor(args) => doctor::run(&args),
        Cli::Serve(args) => serve::run(&args),
        Cli::Status(args) => status::run(&args),
        Cli::Sessions(args) => sessions::run(&args),
        Cli::History(args) => history::run(&args),
        Cli::Kill(args) => kill::run(&args),
        Cli::Probe(args) => probe::run(&args),
        Cli::Policy(args) => policy::run(&args),
        Cli::Load(args) => load::run(*args),
        Cli::Node(args) => node::run(*args),
        Cli::Completions { shell } => shell_help::completions(shell),
        Cli::Man { folder } => shell_help::man_pages(&folder),
    }
}

fn complain(error: &anyhow::Error) {
    eprintln!("hangup: {}", text::escaped(&format!("{error:#}")));
}

/// Prints each failure. An answer with a process missing must not pass for the whole, so any failure exits 1.
fn exit_code(failures: &[anyhow::Error]) -> ExitCode {
    failures.iter().for_each(complain);
    ExitCode::from(u8::from(!failures.is_empty()))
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
fn parse<T: Parser>() -> T {
    let message = match T::try_parse() {
        Ok(parsed) => return parsed,
        Err(error) if error.kind() == ErrorKind::ValueValidation => error.to_string(),
        Err(error) => error.exit(),
    };
    let line = message.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    eprintln!("hangup: {}", text::escaped(line.trim_end()));
    std::process::exit(2)
}

fn kubernetes_name(text: &str) -> Result<String, &'static str> {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    if text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.bytes().all(allowed) {
        Ok(text.into())
    } else {
        Err("a Kubernetes name has only lower-case letters, digits, '-' and '.'")
    }
}
