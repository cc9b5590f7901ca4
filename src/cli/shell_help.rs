//! `hangup completions` and `hangup man`, which are both generated from the flags.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

pub fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    // The script goes into memory first, because the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Cli::command(), "hangup", &mut script);
    super::print(&String::from_utf8(script)?).map(|_| ExitCode::SUCCESS)
}

pub fn man_pages(folder: &Path) -> anyhow::Result<ExitCode> {
    let write = || {
        std::fs::create_dir_all(folder)?;
        clap_mangen::generate_to(super::Cli::command(), folder)?;
        clap_mangen::generate_to(super::fleet::Plugin::command(), folder)
    };
    write().map(|()| ExitCode::SUCCESS).with_context(|| format!("cannot write to {}", folder.display()))
}
