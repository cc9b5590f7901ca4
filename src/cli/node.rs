//! `hangup node`.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<std::process::ExitCode> {
    Err(super::Usage("node is not part of this build".into()).into())
}
