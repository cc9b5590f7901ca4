//! Checks a node that uses `hangup setup` or certificate flags, or has neither yet.
//!
//! A kubelet whose client CA file is missing does not start. So a restart is advised only behind an `&&`,
//! after a command that fails unless the file is there.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use super::certificates;
use super::diagnosis::{Diagnosis, DoctorCheck};
use super::place::Place;
use crate::blocking::block_on;
use crate::host::kubelet::settings::KubeletSettings;
use crate::identity::Store;
use crate::proxy::{self, Proxy};
use crate::session::{Limits, Registry};
use crate::setup::{self, APPLY_AND_RESTART, Folder, Located, SetupRecord};
use crate::{redirect, telemetry};

pub const SETUP: DoctorCheck = DoctorCheck("setup");
const BUNDLE: DoctorCheck = DoctorCheck("bundle");
pub const TRUST: DoctorCheck = DoctorCheck("trust");

pub fn check(
    located: &Located,
    kubelet: &anyhow::Result<KubeletSettings>,
    upstream: SocketAddr,
    place: Place,
) -> anyhow::Result<Vec<Diagnosis>> {
    let mut findings = Vec::new();
    if let Some((folder, state)) = &located.setup {
        findings.extend([configuration(kubelet, folder, state, place), bundle(folder, state, place)]);
    }
    match Store::from_files(located.files.clone()) {
        Ok(store) => {
            findings.extend(certificates::serving(&located.files.tls_cert, kubelet.as_ref().ok()));
            findings.extend(certificates::node_ca(&located.files));
            findings.push(trust(store, upstream, located)?);
        }
        Err(error) => findings.push(certificates::unusable(&error, &located.files, place)),
    }
    Ok(findings)
}

/// `auto_would_work` says that `--auto-trust` would accept this node.
pub fn absent(
    kubelet: &anyhow::Result<KubeletSettings>,
    folder: &Folder,
    auto_would_work: bool,
    place: Place,
) -> Diagnosis {
    let shown = folder.path().display();
    let detail = format!("`hangup setup` has not prepared {shown}");
    match kubelet {
        Ok(kubelet) if kubelet.client_ca().is_ok_and(|setting| folder.is_bundle(&setting.path)) => SETUP.fail(
            format!("the kubelet's configuration names the bundle in {shown}, but `hangup setup`'s record there is gone"),
            format!("do not restart the kubelet yet; {}", setup::recovery_advice()),
        ),
        _ if auto_would_work => SETUP.fail(
            detail,
            "this worker needs none: start hangup with --auto-trust, which is the chart's trust=auto",
        ),
        Err(error) if place == Place::Node => {
            SETUP.fail(format!("{detail}, and cannot: {error:#}"), "mend that, and run this again as root")
        }
        Ok(_) | Err(_) => SETUP.fail(detail, format!("on the node, as root, run `{APPLY_AND_RESTART}`")),
    }
}

fn configuration(
    kubelet: &anyhow::Result<KubeletSettings>,
    folder: &Folder,
    state: &SetupRecord,
    place: Place,
) -> Diagnosis {
    let kubelet = match kubelet {
        Ok(kubelet) => kubelet,
        Err(error) => {
            return place.unchecked(
                SETUP,
                &format!("{error:#}"),
                "run this as root, or give --kubelet-config",
            );
        }
    };
    if !kubelet.client_ca().is_ok_and(|setting| folder.is_bundle(&setting.path)) {
        let fix = format!("on the node, run `{APPLY_AND_RESTART}`; `kubeadm upgrade` undoes the change");
        return SETUP.fail("the kubelet's configuration does not name the bundle", fix);
    }
    if (&kubelet.serving.0, &kubelet.serving.1, kubelet.upstream)
        != (&state.tls_cert, &state.tls_key, state.upstream)
    {
        return SETUP.fail(
            "the kubelet's certificate path or address has changed",
            "on the node, run `hangup setup`, then restart hangup",
        );
    }
    SETUP.ok(format!("the kubelet's configuration names {}", folder.bundle().display()))
}

fn bundle(folder: &Folder, state: &SetupRecord, place: Place) -> Diagnosis {
    let source = state.client_ca.display();
    if !folder.bundle().exists() {
        return BUNDLE.fail(
            format!(
                "{} is missing, and a kubelet that is to read it does not start",
                folder.bundle().display()
            ),
            "on the node, run `hangup setup` before the kubelet restarts",
        );
    }
    if !state.client_ca.exists() {
        return match place {
            Place::Pod => BUNDLE.warn(
                format!("the pod cannot see {source}, so the bundle will not follow a change of the cluster's CA"),
                format!(
                    "run `hangup setup` on the node at each step of a rotation; or, if {} holds no key, add it \
                     to the chart's hostPaths.certificates",
                    state.client_ca.parent().unwrap_or(Path::new("/")).display()
                ),
            ),
            Place::Node => BUNDLE.fail(
                format!("the cluster's CA file, {source}, is gone"),
                "put it back, or run `hangup setup --cluster-ca FILE` with its new place",
            ),
        };
    }
    match setup::authority::overlap(&state.client_ca, &folder.node_ca_cert())
        .and_then(|shared| Ok((shared, setup::bundle_is_current(folder, state)?)))
    {
        Ok((true, _)) => BUNDLE.fail(
            format!("the node's CA is in {source}, so its key works wherever that file is read"),
            format!("take it out of {source}; only the bundle should hold it"),
        ),
        Ok((false, false)) => BUNDLE.fail(
            format!("it does not hold what {source} and the node's CA now hold"),
            "on the node, run `hangup setup`; nothing needs a restart",
        ),
        Ok((false, true)) => BUNDLE.ok(format!("it holds {source} and the node's CA")),
        Err(error) => {
            BUNDLE.fail(format!("{error:#}"), "on the node, repair that file and run `hangup setup`")
        }
    }
}

/// The same request by which `serve` decides that it is ready.
fn trust(store: Store, upstream: SocketAddr, located: &Located) -> anyhow::Result<Diagnosis> {
    let upstream_mark = redirect::can_mark().then_some(redirect::MARK);
    let registry = Registry::new(Limits::default(), telemetry::Audit::default());
    let proxy = Proxy::new(
        proxy::ProxyConfig { upstream_mark, ..proxy::ProxyConfig::new(upstream) },
        Arc::new(store),
        registry,
    );
    let fix = match located.setup {
        Some(_) => format!("on the node, run `{APPLY_AND_RESTART}`"),
        None => {
            "see that the kubelet runs with the certificate of --tls-cert, and that its client CA file holds \
                 --node-ca-cert; never add that to a file that an apiserver reads"
                .into()
        }
    };
    Ok(match block_on(async { Ok(proxy.check_upstream().await) })? {
        Ok(()) => TRUST
            .ok(format!("the kubelet at {upstream} has our serving certificate and trusts the node's CA")),
        Err(why) => TRUST.fail(format!("at {upstream}: {why}"), fix),
    })
}
