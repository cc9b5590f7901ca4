//! `hangup doctor`.

use std::net::SocketAddr;
use std::process::ExitCode;

use super::certificates::{AutoTrust, Certificates};
use super::setup::KubeletConfig;
use super::{AdminSocket, OutputFormat, address, print};
use crate::doctor::{self, Diagnosis, Severity};
use crate::model::text::escaped;

/// The version of the JSON output.
const VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// The kubelet [default: as its settings say, else 127.0.0.1:10250]
    #[arg(long, env = "HANGUP_UPSTREAM", value_name = "ADDR", value_parser = address)]
    upstream: Option<SocketAddr>,
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    #[command(flatten)]
    kubelet_config: KubeletConfig,
    #[command(flatten)]
    admin_socket: AdminSocket,
    #[command(flatten)]
    certificates: Certificates,
    #[command(flatten)]
    auto_trust: AutoTrust,
}

pub fn run(args: &DoctorArgs) -> anyhow::Result<ExitCode> {
    let findings = doctor::examine(&doctor::DoctorConfig {
        upstream: args.upstream,
        kubelet_config: args.kubelet_config.kubelet_config.clone(),
        admin_socket: args.admin_socket.admin_socket.clone(),
        certificates: args.certificates.sources(),
        auto_trust: args.auto_trust.is_on(),
        auto_trust_file: args.auto_trust.auto_trust_file.clone(),
    })?;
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
