//! `hangup doctor`.

use std::net::SocketAddr;
use std::process::ExitCode;

use super::certificates::{AutoTrust, Certificates};
use super::setup::KubeletConfig;
use super::{AdminSocket, OutputFormat, address, print};
use crate::doctor::{self, Finding, Verdict};
use crate::model::text::escaped;

/// Of the JSON.
const VERSION: u32 = 1;

#[derive(clap::Args)]
#[group(id = "doctor")]
pub struct Args {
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

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let findings = doctor::examine(&doctor::Config {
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
    Ok(ExitCode::from(u8::from(findings.iter().any(|finding| finding.verdict == Verdict::Fail))))
}

fn lines(finding: &Finding) -> String {
    let verdict = match finding.verdict {
        Verdict::Ok => "ok",
        Verdict::Skip => "skip",
        Verdict::Warn => "WARN",
        Verdict::Fail => "FAIL",
    };
    let fix = finding.fix.as_ref().map(|fix| format!("{:20}fix: {}\n", "", escaped(fix))).unwrap_or_default();
    format!("{verdict:6}{:14}{}\n{fix}", finding.check, escaped(&finding.detail))
}
