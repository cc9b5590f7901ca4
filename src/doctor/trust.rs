//! Checks the certificates, and that the kubelet trusts the node's CA.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::finding::{Check, Finding};
use crate::identity::{Files, Store};
use crate::proxy::{self, Proxy};
use crate::session::{Limits, Registry};
use crate::setup::kubelet::Kubelet;
use crate::setup::{self, Folder, Located, RESTART, State};
use crate::{redirect, telemetry};

const SETUP: Check = Check("setup");
const BUNDLE: Check = Check("bundle");
const CERTIFICATES: Check = Check("certificates");
const TRUST: Check = Check("trust");
const EXPIRY_WARNING: SignedDuration = SignedDuration::from_hours(14 * 24);

pub fn check(
    located: &anyhow::Result<Located>,
    kubelet: &anyhow::Result<Kubelet>,
    upstream: SocketAddr,
) -> anyhow::Result<Vec<Finding>> {
    let located = match located {
        Ok(located) => located,
        Err(error) => {
            return Ok(vec![SETUP.fail(
                format!("{error:#}"),
                format!("as root, run `hangup setup --apply`, then `{RESTART}`"),
            )]);
        }
    };
    let mut findings = Vec::new();
    if let Some((folder, state)) = &located.setup {
        findings.extend([configuration(kubelet, folder, state), bundle(folder, state)]);
    }
    match Store::from_files(located.files.clone()) {
        Ok(store) => {
            findings.extend(certificates(&located.files));
            findings.push(trust(store, upstream)?);
        }
        Err(error) if error.serving_certificate_is_missing() => findings.push(CERTIFICATES.fail(
            error.to_string(),
            "start the kubelet; with serverTLSBootstrap, approve its request (`kubectl get csr`)",
        )),
        Err(error) => findings
            .push(CERTIFICATES.fail(error.to_string(), "repair that file, or run `hangup setup` again")),
    }
    Ok(findings)
}

fn configuration(kubelet: &anyhow::Result<Kubelet>, folder: &Folder, state: &State) -> Finding {
    let kubelet = match kubelet {
        Ok(kubelet) => kubelet,
        Err(error) => {
            return SETUP
                .warn(format!("{error:#}"), "run this on the host as root, or give --kubelet-config");
        }
    };
    if !kubelet.client_ca().is_ok_and(|setting| folder.is_bundle(&setting.path)) {
        let fix =
            format!("run `hangup setup --apply`, then `{RESTART}`; `kubeadm upgrade` undoes the change");
        return SETUP.fail("the kubelet's configuration does not name the bundle", fix);
    }
    if (&kubelet.serving.0, &kubelet.serving.1, kubelet.upstream)
        != (&state.tls_cert, &state.tls_key, state.upstream)
    {
        return SETUP.fail(
            "the kubelet's certificate path or address has changed",
            "run `hangup setup`, then restart hangup",
        );
    }
    SETUP.ok(format!("the kubelet's configuration names {}", folder.bundle().display()))
}

fn bundle(folder: &Folder, state: &State) -> Finding {
    let source = state.client_ca.display();
    match setup::node_ca_is_shared(folder, state)
        .and_then(|shared| Ok((shared, setup::bundle_is_current(folder, state)?)))
    {
        Ok((true, _)) => BUNDLE.fail(
            format!("the node's CA is in {source}, so its key works wherever that file is read"),
            format!("take it out of {source}; only the bundle should hold it"),
        ),
        Ok((false, false)) => BUNDLE.fail(
            format!("it does not hold what {source} and the node's CA now hold"),
            "run `hangup setup`; nothing needs a restart",
        ),
        Ok((false, true)) => BUNDLE.ok(format!("it holds {source} and the node's CA")),
        Err(error) => BUNDLE.fail(format!("{error:#}"), "repair that file, then run `hangup setup`"),
    }
}

fn certificates(files: &Files) -> Vec<Finding> {
    let lives =
        |what, path: &Path, fix| setup::expiry(path).ok().map(|end| life(what, end, Timestamp::now(), fix));
    let renew_serving = format!(
        "renew it as the kubelet's own; a self-signed one is made anew if you remove it and run `{RESTART}`"
    );
    let key = files.node_ca_key.display();
    let exposed = files.node_ca_key.metadata().is_ok_and(|found| found.mode() & 0o077 != 0);
    let findings = [
        lives("the serving certificate", &files.tls_cert, &*renew_serving),
        lives("the node's CA", &files.node_ca_cert, "run `hangup setup --renew`"),
        exposed.then(|| {
            CERTIFICATES.fail("other users can open the node CA's key", format!("run `chmod 600 {key}`"))
        }),
    ];
    findings.into_iter().flatten().collect()
}

fn life(what: &str, end: Timestamp, now: Timestamp, fix: &str) -> Finding {
    let day = end.strftime("%F");
    match end.duration_since(now) {
        left if left.is_negative() => CERTIFICATES.fail(format!("{what} expired on {day}"), fix),
        left if left < EXPIRY_WARNING => CERTIFICATES.warn(format!("{what} expires on {day}"), fix),
        _ => CERTIFICATES.ok(format!("{what} is good until {day}")),
    }
}

/// The same request by which `serve` decides that it is ready.
fn trust(store: Store, upstream: SocketAddr) -> anyhow::Result<Finding> {
    let upstream_mark = redirect::can_mark().then_some(redirect::MARK);
    let registry = Registry::new(Limits::default(), telemetry::Audit::default(), None);
    let proxy = Proxy::new(
        proxy::Config { upstream_mark, ..proxy::Config::new(upstream) },
        Arc::new(store),
        registry,
    );
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(match runtime.block_on(proxy.check_upstream()) {
        Ok(()) => TRUST
            .ok(format!("the kubelet at {upstream} has our serving certificate and trusts the node's CA")),
        Err(why) => TRUST.fail(
            format!("at {upstream}: {why}"),
            format!("run `hangup setup --apply` if you have not, then `{RESTART}`"),
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::super::Verdict;
    use super::*;

    #[test]
    fn warns_two_weeks_before_an_expiry_and_fails_after_it() {
        let day = |number: i64| Timestamp::from_second(number * 86_400).unwrap();
        let verdicts = [85, 87, 101].map(|today| life("it", day(100), day(today), "").verdict);
        assert_eq!(verdicts, [Verdict::Ok, Verdict::Warn, Verdict::Fail]);
    }
}
