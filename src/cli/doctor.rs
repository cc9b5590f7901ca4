//! `hangup doctor`.

use std::process::ExitCode;

use super::{OutputFormat, print};
use crate::doctor::{self, Diagnosis, Severity};
use crate::model::text::escaped;

/// The version of the JSON output.
const VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    #[command(flatten)]
    config: doctor::DoctorConfig,
}

pub fn run(args: &DoctorArgs) -> anyhow::Result<ExitCode> {
    let findings = doctor::examine(&args.config)?;
    print(&match args.output {
        OutputFormat::Table => findings.iter().map(lines).collect(),
        OutputFormat::Json => {
            format!("{}\n", serde_json::json!({ "version": VERSION, "findings": findings }))
        }
    })?;
    Ok(ExitCode::from(u8::from(findings.iter().any(|finding| finding.verdict == Severity::Fail))))
}

fn lines(finding: &Diagnosis) -> String {
    let verdict = match finding.verdict {
        Severity::Ok => "ok",
        Severity::Skip => "skip",
        Severity::Warn => "WARN",
        Severity::Fail => "FAIL",
    };
    let fix = finding.fix.as_ref().map(|fix| format!("{:20}fix: {}\n", "", escaped(fix))).unwrap_or_default();
    format!("{verdict:6}{:14}{}\n{fix}", finding.check, escaped(&finding.detail))
}
