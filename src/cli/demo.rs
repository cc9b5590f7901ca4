//! `hangup demo`.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<std::process::ExitCode> {
    Err(super::Usage("demo is not part of this build".into()).into())
}
