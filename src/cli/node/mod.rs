//! `hangup node`.

mod places;
mod print;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::{AdminSocket, OutputFormat};
use crate::admin::client;
use crate::audit::{self, AuditConfig, Check, Reclaimer};
use crate::model::duration;
use crate::model::flag_values::unless_zero;
pub use places::{ALL_CHECKS, DEFAULT_MIN_AGE, Places, checks};

#[derive(clap::Args)]
pub struct NodeArgs {
    #[command(subcommand)]
    command: NodeCommand,
}

#[derive(clap::Subcommand)]
enum NodeCommand {
    /// List leaks and their evidence, and change nothing. Exits 1 if there are any, or something could not be judged
    Audit(AuditArgs),
    /// Print what can safely be reclaimed, and do it with --apply. Exits 1 if anything remains
    Reclaim(ReclaimArgs),
}

#[derive(clap::Args)]
struct AuditArgs {
    /// Ignore what has shown a sign of life more recently than this
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_MIN_AGE, value_parser = duration::parse)]
    min_age: Duration,
    /// The checks to run
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = ALL_CHECKS, value_parser = checks())]
    checks: Vec<Check>,
    /// The form of the report
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    #[command(flatten)]
    places: Places,
    #[command(flatten)]
    admin_socket: AdminSocket,
}

#[derive(clap::Args)]
struct ReclaimArgs {
    /// Carry out the plan
    #[arg(long)]
    apply: bool,
    /// Also destroy sockets whose client is still connected, once they have stalled for this long. That
    /// cuts a live command that has read nothing for as long (0 = off)
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = duration::parse)]
    stall_timeout: Duration,
    /// Where the CNI plugins are [default: what containerd reports, or /opt/cni/bin]
    #[arg(long, value_name = "DIR")]
    cni_bin_dir: Vec<PathBuf>,
    #[command(flatten)]
    audit: AuditArgs,
}

pub fn run(args: NodeArgs) -> anyhow::Result<ExitCode> {
    let clean = match args.command {
        NodeCommand::Audit(audit) => report(&audit, &audit.config(), None, "")?,
        NodeCommand::Reclaim(reclaim) => {
            let config = AuditConfig {
                stall_timeout: unless_zero(reclaim.stall_timeout),
                cni_bin_dirs: reclaim.cni_bin_dir,
                ..reclaim.audit.config()
            };
            let reclaimer = reclaim.apply.then(|| Reclaimer::new(&config)).transpose()?;
            let hint = "Nothing was changed. Add --apply to carry out the plan.\n";
            report(&reclaim.audit, &config, reclaimer, hint)?
        }
    };
    Ok(if clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl AuditArgs {
    fn config(&self) -> AuditConfig {
        self.places.config(self.checks.clone(), self.min_age)
    }
}

/// Audits, and reclaims if there is a `reclaimer`. Without one, `hint` follows a table in which something
/// can be reclaimed. Returns whether the node is clean.
fn report(
    args: &AuditArgs,
    config: &AuditConfig,
    reclaimer: Option<Reclaimer<'_>>,
    hint: &str,
) -> anyhow::Result<bool> {
    let report = audit::audit(config, &|| client::streams(&args.admin_socket));
    let say = |format, text: String| {
        if format == args.output { std::io::stdout().write_all(text.as_bytes()) } else { Ok(()) }
    };
    say(OutputFormat::Table, print::table(&report, config.min_age))?;
    let mut outcomes = Vec::new();
    if let Some(reclaimer) = &reclaimer {
        for finding in &report.findings {
            let outcome = reclaimer.reclaim(finding);
            say(OutputFormat::Table, print::outcome(finding, &outcome))?;
            outcomes.push(outcome);
        }
    } else if report.findings.iter().any(|finding| finding.remedy.plan().is_ok()) {
        say(OutputFormat::Table, hint.into())?;
    }
    say(OutputFormat::Json, print::json(&report, &outcomes))?;
    let cleared = outcomes.iter().filter(|outcome| outcome.reason().is_none()).count();
    Ok(report.is_complete() && cleared == report.findings.len())
}
