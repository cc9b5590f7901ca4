//! Says what is wrong with a node, and how to put it right. It changes nothing.

mod auto;
mod certificates;
mod diagnosis;
mod place;
mod setup;
mod traffic;

use std::net::SocketAddr;

pub use diagnosis::{Diagnosis, Severity};
use place::Place;
use setup::SETUP;

use crate::admin::client;
use crate::admin::protocol::ProcessStatus;
use crate::admin::socket::AdminSocket;
use crate::host::kubelet::settings::KubeletSettings;
use crate::model::flag_values::address;
use crate::setup::{DEFAULT_UPSTREAM, Folder, KubeletConfig, Sources};
use crate::trust::{self, AutoTrust, Facts, Options, TrustPlan};

/// What the operator has named. The rest is looked for on the node.
#[derive(clap::Args)]
pub struct DoctorConfig {
    /// The kubelet [default: as its settings say, else 127.0.0.1:10250]
    #[arg(long, env = "HANGUP_UPSTREAM", value_name = "ADDR", value_parser = address)]
    upstream: Option<SocketAddr>,
    #[command(flatten)]
    kubelet_config: KubeletConfig,
    #[command(flatten)]
    admin_socket: AdminSocket,
    #[command(flatten)]
    certificates: Sources,
    #[command(flatten)]
    auto_trust: AutoTrust,
}

pub fn examine(config: &DoctorConfig) -> anyhow::Result<Vec<Diagnosis>> {
    let place = Place::here();
    let answers = config.admin_socket.path().and_then(|path| client::processes(&path));
    let processes = answers.iter().flat_map(|answers| &answers.found);
    let serving =
        processes.filter(|process| !process.draining).min_by_key(|process| process.not_ready.is_some());
    let kubelet = KubeletSettings::find(config.kubelet_config.kubelet_config.as_deref());
    let located = config.certificates.locate().ok();
    let upstream = (config.upstream)
        .or(located.and_then(|located| Some(located.setup?.1.upstream)))
        .or(kubelet.as_ref().ok().map(|kubelet| kubelet.upstream))
        .or(serving.map(|process| process.addresses.upstream))
        .unwrap_or(DEFAULT_UPSTREAM);

    let mut findings = trust(config, serving, &kubelet, upstream, place)?;
    if serving.is_none() {
        findings.extend(kubelet.as_ref().ok().and_then(auto::leftovers));
    }
    let node = traffic::NodeFacts {
        place,
        kubelet_port: upstream.port(),
        minor: kubelet.ok().and_then(|kubelet| kubelet.minor_version()),
        has_failures: findings.iter().any(|finding| finding.verdict == Severity::Fail),
    };
    findings.extend(traffic::check(&answers, &node));
    Ok(findings)
}

/// Checks the way of trust that the serving process uses, or else the one that the flags ask for.
fn trust(
    config: &DoctorConfig,
    serving: Option<&ProcessStatus>,
    kubelet: &anyhow::Result<KubeletSettings>,
    upstream: SocketAddr,
    place: Place,
) -> anyhow::Result<Vec<Diagnosis>> {
    let sources = &config.certificates;
    let plan = || {
        let options = Options::new(&config.auto_trust, sources)?;
        trust::decide(&Facts::gather(&options), &options)
    };
    let way = serving.and_then(|process| process.trust.as_deref());
    if way.map_or(config.auto_trust.is_on(), |way| way == "auto") {
        let plan = plan();
        if way.is_some() || !matches!(plan, Ok(TrustPlan::UseSetup(_))) {
            return Ok(auto::check(serving, &plan, kubelet.as_ref().ok(), place));
        }
    }
    let finding = match sources.lack_setup() {
        Ok(false) => return setup::check(&sources.locate()?, kubelet, upstream, place),
        Ok(true) if way == Some("flags") => {
            SETUP.skip("the running hangup has certificate flags instead", "give this command the same flags")
        }
        Ok(true) => {
            let auto_would_work = matches!(plan(), Ok(TrustPlan::Append { .. }));
            setup::absent(kubelet, &Folder::new(&sources.state_dir)?, auto_would_work, place)
        }
        Err(error) => SETUP.fail(
            format!("{error:#}"),
            "run this as root; if that file is damaged, remove it alone and run this again",
        ),
    };
    Ok(vec![finding])
}
