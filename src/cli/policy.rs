//! `hangup policy`.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;

use super::{kubernetes_name, print};
use crate::file;
use crate::model::{Kind, Target, duration};
use crate::policy::{Rule, Rules};
use crate::usage::Usage;

#[derive(clap::Subcommand)]
pub enum PolicyCommand {
    /// Validate a policy file, and with --namespace say which rule a session would get. Exits 1 if it is bad, or has a rule that can never match
    Check(PolicyCheckArgs),
}

#[derive(clap::Args)]
pub struct PolicyCheckArgs {
    /// The file that `serve --policy` would read, or the chart's values; `-` for stdin
    file: PathBuf,
    /// The session's namespace
    #[arg(short, long, value_parser = kubernetes_name)]
    namespace: Option<String>,
    /// Its pod. Needed where a rule that could apply names pods
    #[arg(long, value_name = "NAME", requires = "namespace", value_parser = kubernetes_name)]
    pod: Option<String>,
    /// exec, attach or portforward
    #[arg(long, default_value = "exec", requires = "namespace")]
    kind: Kind,
    /// It has a terminal
    #[arg(short, long, requires = "namespace")]
    tty: bool,
}

pub fn run(PolicyCommand::Check(check): &PolicyCommand) -> anyhow::Result<ExitCode> {
    let (name, bytes) = if check.file.as_os_str() == "-" {
        ("stdin".into(), io::stdin().as_fd().try_clone_to_owned().and_then(|fd| file::read_opened(fd.into())))
    } else {
        (check.file.display().to_string(), file::read(&check.file))
    };
    let rules = Rules::check(&bytes.with_context(|| format!("cannot read {name}"))?).context(name)?;
    let Some(namespace) = check.namespace.clone() else {
        let count = rules.all().len();
        print(&format!("valid: {count} rule{}\n", if count == 1 { "" } else { "s" }))?;
        return Ok(ExitCode::SUCCESS);
    };
    if check.tty && !check.kind.runs_command() {
        return Err(Usage("--tty: a port-forward has no terminal".into()).into());
    }
    let pod = check.pod.clone().unwrap_or_default();
    let target = Target { kind: check.kind, namespace, pod, tty: check.tty, ..Target::parse("", "") };
    if let Some(rule) = rules.first_that_asks_for_pod(&target).filter(|_| check.pod.is_none()) {
        return Err(Usage(format!("--pod is needed, since rule {} names pods", rule.name)).into());
    }
    print(&rules.of(&target).map_or("no rule matches; the flags apply\n".into(), |rule| describe(&rule)))?;
    Ok(ExitCode::SUCCESS)
}

fn describe(rule: &Rule) -> String {
    let time = |time: Duration| if time.is_zero() { "off".into() } else { duration::format(time) };
    format!(
        "rule {}\n  idleTimeout: {}\n  idleCounts: {}\n  stallTimeout: {}\n  maxAge: {}\n  abandoned: {}\n",
        rule.name,
        rule.idle_timeout.map_or("as the flags say".into(), time),
        rule.idle_counts.label(),
        rule.stall_timeout.map_or("as the flags say".into(), time),
        time(rule.max_age.unwrap_or_default()),
        rule.abandoned.label(),
    )
}
