//! Checks how long the certificates have left.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};

use super::diagnosis::{Diagnosis, DoctorCheck, Severity};
use super::place::Place;
use crate::host::kubelet::settings::{KubeletSettings, Origin, ROTATING_CERTIFICATE};
use crate::identity::{self, Files};
use crate::setup::{self, RESTART};

const CERTIFICATES: DoctorCheck = DoctorCheck("certificates");
const EXPIRY_WARNING: SignedDuration = SignedDuration::from_hours(14 * 24);
const APPROVE: &str = "approve the kubelet's request for one, which `kubectl get csr` lists";

/// `None` if the file cannot be read.
pub fn serving(path: &Path, kubelet: Option<&KubeletSettings>) -> Option<Diagnosis> {
    let judge =
        |fix: &str| Some(life("the serving certificate", setup::expiry(path).ok()?, Timestamp::now(), fix));
    match kubelet
        .filter(|kubelet| kubelet.serving.0 == path)
        .map(|kubelet| (kubelet.origin, &kubelet.serving.1))
    {
        // A kubelet that finds only one of the two does not start.
        Some((Origin::SelfSigned, key)) => {
            let fix = format!("on the node, run `rm {} {} && {RESTART}`", path.display(), key.display());
            // Nobody verifies a self-signed certificate, so it goes on working after it expires.
            judge(&fix).map(|finding| Diagnosis { verdict: finding.verdict.min(Severity::Warn), ..finding })
        }
        Some((Origin::Requested, _)) => judge(APPROVE),
        Some((Origin::Named, _)) => {
            judge("put a new certificate and key in the files that the kubelet's settings name")
        }
        None => judge("renew the kubelet's serving certificate; hangup takes up the new one by itself"),
    }
}

pub fn node_ca(files: &Files) -> Vec<Diagnosis> {
    let renew = "on the node, run `hangup setup --renew`";
    let life = setup::expiry(&files.node_ca_cert)
        .ok()
        .map(|end| life("the node's CA", end, Timestamp::now(), renew));
    let exposed = files.node_ca_key.metadata().is_ok_and(|found| found.mode() & 0o077 != 0).then(|| {
        let fix = format!("on the node, run `chmod 600 {}`", files.node_ca_key.display());
        CERTIFICATES.fail("other users can open the node CA's key", fix)
    });
    life.into_iter().chain(exposed).collect()
}

pub fn unusable(error: &identity::Error, files: &Files, place: Place) -> Diagnosis {
    if !error.serving_certificate_is_missing() {
        let fix = "on the node, run `hangup setup`: it makes its own files anew, or says what is wrong";
        return CERTIFICATES.fail(error.to_string(), fix);
    }
    missing_serving(&files.tls_cert, place)
}

pub fn missing_serving(path: &Path, place: Place) -> Diagnosis {
    let folder = path.parent().unwrap_or(path);
    let fix = match place {
        _ if path.ends_with(ROTATING_CERTIFICATE) && folder.exists() => APPROVE.into(),
        Place::Pod => format!("add {} to the chart's hostPaths.certificates", folder.display()),
        Place::Node => "start the kubelet; if it runs and has another certificate, run `hangup setup`".into(),
    };
    CERTIFICATES
        .fail(format!("the kubelet's serving certificate, {}, or its key is missing", path.display()), fix)
}

fn life(what: &str, end: Timestamp, now: Timestamp, fix: &str) -> Diagnosis {
    let day = end.strftime("%F");
    match end.duration_since(now) {
        left if left.is_negative() => CERTIFICATES.fail(format!("{what} expired on {day}"), fix),
        left if left < EXPIRY_WARNING => CERTIFICATES.warn(format!("{what} expires on {day}"), fix),
        _ => CERTIFICATES.ok(format!("{what} is good until {day}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warns_two_weeks_before_an_expiry_and_fails_after_it() {
        let day = |number: i64| Timestamp::from_second(number * 86_400).unwrap();
        let verdicts = [85, 87, 101].map(|today| life("it", day(100), day(today), "").verdict);
        assert_eq!(verdicts, [Severity::Ok, Severity::Warn, Severity::Fail]);
    }
}
