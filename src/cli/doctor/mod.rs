//! `hangup doctor`: says what is wrong with a node, and how to put it right. It changes nothing.

mod traffic;
mod trust;

use std::net::SocketAddr;
use std::process::ExitCode;

use serde::Serialize;

use super::certificates::{Certificates, DEFAULT_UPSTREAM};
use super::setup::KubeletConfig;
use super::{AdminSocket, Output, address, print};
use crate::model::text::escaped;

/// Of the JSON.
const VERSION: u32 = 1;

#[derive(clap::Args)]
#[group(id = "doctor")]
pub struct Args {
    /// The kubelet [default: as `hangup setup` found it, else 127.0.0.1:10250]
    #[arg(long, env = "HANGUP_UPSTREAM", value_name = "ADDR", value_parser = address)]
    upstream: Option<SocketAddr>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    #[command(flatten)]
    kubelet_config: KubeletConfig,
    #[command(flatten)]
    admin_socket: AdminSocket,
    #[command(flatten)]
    certificates: Certificates,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    detail: String,
    fix: Option<String>,
}

/// The name of a check, from which its findings are made.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn ok(self, detail: impl Into<String>) -> Finding {
        Finding { check: self.0, verdict: Verdict::Ok, detail: detail.into(), fix: None }
    }

    fn warn(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Warn, ..self.fail(detail, fix) }
    }

    fn fail(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { check: self.0, verdict: Verdict::Fail, detail: detail.into(), fix: Some(fix.into()) }
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (kubelet, located) = (args.kubelet_config.find(), args.certificates.locate());
    let upstream = match &located {
        Ok(located) => located.upstream(args.upstream),
        Err(_) => args
            .upstream
            .or(kubelet.as_ref().ok().map(|kubelet| kubelet.upstream))
            .unwrap_or(DEFAULT_UPSTREAM),
    };
    let mut findings = trust::check(&located, &kubelet, upstream)?;
    findings.extend(traffic::check(&args.admin_socket, upstream));
    findings.push(traffic::pacing(kubelet.ok().and_then(|kubelet| kubelet.minor_version())));
    print(&match args.output {
        Output::Table => findings.iter().map(lines).collect(),
        Output::Json => format!("{}\n", serde_json::json!({ "version": VERSION, "findings": findings })),
    })?;
    Ok(ExitCode::from(u8::from(findings.iter().any(|finding| finding.verdict == Verdict::Fail))))
}

fn lines(finding: &Finding) -> String {
    let verdict = match finding.verdict {
        Verdict::Ok => "ok",
        Verdict::Warn => "WARN",
        Verdict::Fail => "FAIL",
    };
    let fix = finding.fix.as_ref().map(|fix| format!("{:20}fix: {}\n", "", escaped(fix))).unwrap_or_default();
    format!("{verdict:6}{:14}{}\n{fix}", finding.check, escaped(&finding.detail))
}
