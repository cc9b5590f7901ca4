//! Checks a node that uses `--auto-trust`, or could.

use super::certificates;
use super::diagnosis::Diagnosis;
use super::place::Place;
use super::setup::TRUST;
use crate::admin::protocol::ProcessStatus;
use crate::host::kubelet::settings::KubeletSettings;
use crate::model::Obstacle;
use crate::trust::{self, TrustPlan};

/// The running process has the last word: only it holds the CA's key, and it may have other flags and mounts.
pub fn check(
    process: Option<&ProcessStatus>,
    plan: &Result<TrustPlan, Obstacle>,
    kubelet: Option<&KubeletSettings>,
    place: Place,
) -> Vec<Diagnosis> {
    let trust = match (process, plan) {
        (Some(ProcessStatus { refused: Some(refused), .. }), _) => {
            Some(TRUST.fail(&refused.detail, &refused.fix))
        }
        (Some(ProcessStatus { not_ready: None, .. }), _) => {
            Some(TRUST.ok("the kubelet trusts the CA that --auto-trust has added to its client CA file"))
        }
        // The `proxy` check says why the process is not ready.
        (Some(_), _) | (None, Ok(TrustPlan::UseSetup(_))) => None,
        (None, Ok(TrustPlan::Append { ca_file, .. })) => {
            Some(TRUST.ok(format!("--auto-trust may add its CA to {}", ca_file.display())))
        }
        (None, Err(Obstacle::Refusal { detail, fix, .. })) => Some(TRUST.fail(detail, fix)),
        (None, Err(Obstacle::Fault(why))) => {
            Some(TRUST.fail(why, "mend that, and run this as root on the node"))
        }
    };
    let serving = match plan {
        Ok(TrustPlan::Append { serving: (path, _), .. }) if path.exists() => {
            certificates::serving(path, kubelet)
        }
        Ok(TrustPlan::Append { serving: (path, _), .. }) if trust.is_none() || process.is_none() => {
            Some(certificates::missing_serving(path, place))
        }
        Ok(_) | Err(_) => None,
    };
    trust.into_iter().chain(serving).collect()
}

/// A process that was killed leaves its block, until the next one starts.
pub fn leftovers(kubelet: &KubeletSettings) -> Option<Diagnosis> {
    let path = &kubelet.client_ca().ok()?.path;
    trust::has_dead_blocks(path).then(|| {
        TRUST.warn(
            format!("{} holds the CA of a hangup that has ended; its key ended with it", path.display()),
            "on the node, start `hangup serve --auto-trust` and stop it with Ctrl-C",
        )
    })
}
