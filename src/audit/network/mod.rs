//! Addresses that outlive their sandbox.

mod judge;
mod namespaces;
mod plugins;
mod pool;

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};

use super::cni::{Attachment, CniStore, NetworkClaim};
use super::remedy::Teardown;
use super::{AuditConfig, Finding, ReclaimOutcome};
use crate::host::cri::{Runtime, Sandbox};
use crate::host::process::Process;
use crate::host::{age, files};
use judge::SuspectClaim;
pub use pool::AddressPool;

const USUAL_PLUGIN_DIR: &str = "/opt/cni/bin";

/// The order of reading matters. A set-up writes the lease, then puts the address in a namespace,
/// then ends its plugin, and is listed last. Looking for a plugin before we look for the address, we
/// cannot miss both.
pub fn survey(config: &AuditConfig, runtime: &Runtime) -> anyhow::Result<(Vec<Finding>, Vec<AddressPool>)> {
    let store = CniStore::read(&config.cni_dir)?;
    let sandboxes = runtime.sandboxes()?;
    let server = runtime.pid().map(Process);
    let mut suspects = Vec::new();
    for (id, claim) in &store.claims {
        let known = match sandboxes.iter().find(|sandbox| sandbox.id == *id) {
            // Podman and nerdctl share these directories, and pass no pod UID.
            None if !claim.attachments.is_empty() && claim.argument("K8S_POD_UID").is_none() => continue,
            None => None,
            Some(sandbox) if sandbox.ready => continue,
            Some(sandbox) => match runtime.detail(sandbox)? {
                Some(detail) => Some((sandbox, detail)),
                None => continue,
            },
        };
        if store.is_host_local(claim)
            || known.as_ref().is_some_and(|(_, detail)| {
                detail.has_address && claim.attachments.iter().any(Attachment::has_address)
            })
        {
            let uid =
                known.as_ref().map(|(sandbox, _)| sandbox.uid.as_str()).or(claim.argument("K8S_POD_UID"));
            suspects.push(SuspectClaim {
                id,
                claim,
                known,
                own_namespace: claim.namespace().and_then(namespaces::inode),
                cache_unreadable: store.has_unreadable_cache(id),
                plugin_running: false,
                pod_moved_on: uid.is_some_and(|uid| pod_moved_on(config, &sandboxes, uid, claim)),
                runtime_started: server.and_then(Process::started),
            });
        }
    }

    let mut findings = Vec::new();
    let now = SystemTime::now();
    if !suspects.is_empty() {
        let busy = server.map(sandboxes_with_a_plugin).unwrap_or_default();
        let namespaces =
            server.context("the node's processes are not in view").and_then(|_| namespaces::scan());
        findings.extend(suspects.into_iter().map(|suspect| {
            SuspectClaim { plugin_running: busy.contains(suspect.id), ..suspect }
                .judge(namespaces.as_ref(), now)
        }));
    }
    findings.extend(
        store
            .unreadable
            .iter()
            .map(|file| Finding::unreadable(&file.path, age(now, file.written), &file.why)),
    );
    Ok((findings, pool::pools(&store, &runtime.network_configs())))
}

/// Every step can be repeated, and the cache entry that leads a later run here goes last.
pub fn reclaim(config: &AuditConfig, teardown: &Teardown) -> anyhow::Result<ReclaimOutcome> {
    let id = &teardown.sandbox;
    let runtime = Runtime::connect(&config.runtime)?;
    if teardown.through_runtime {
        runtime.stop_sandbox(id)?;
    }
    let Some(mut claim) = remaining(config, id)? else { return Ok(ReclaimOutcome::Reclaimed) };
    let namespace = claim.namespace().map(PathBuf::from);
    let own = namespace.as_deref().and_then(namespaces::inode);
    ensure_unused(&claim, own)?;

    // Once the lease is gone, DEL would undo rules for an address that may be another pod's by now.
    let leased =
        |attachment: &&Attachment| claim.leases.iter().any(|lease| lease.network == attachment.network);
    let dirs = plugin_dirs(config, &runtime);
    for attachment in claim.attachments.iter().filter(leased) {
        plugins::delete(id, attachment, namespace.as_deref().filter(|_| own.is_some()), &dirs)?;
    }
    let leases = remaining(config, id)?.unwrap_or_default().leases;
    if !leases.is_empty() {
        let bare = NetworkClaim { leases, attachments: Vec::new() };
        ensure_unused(&bare, None)?;
        bare.leases.iter().try_for_each(|lease| lease.release(id))?;
    }
    namespace.as_deref().map(namespaces::unpin).transpose()?;
    // Without a lease, only an entry that has an address marks the job as unfinished.
    claim.attachments.sort_by_key(Attachment::has_address);
    claim.attachments.iter().try_for_each(|attachment| files::remove(&attachment.path))?;
    Ok(ReclaimOutcome::Reclaimed)
}

/// Plugins with another address manager may key their state by pod, so we leave their entries alone.
fn remaining(config: &AuditConfig, id: &str) -> anyhow::Result<Option<NetworkClaim>> {
    let store = CniStore::read(&config.cni_dir)?;
    ensure!(!store.has_unreadable_cache(id), "its cache entry cannot be read");
    let mut claim = store.claims.get(id).filter(|claim| store.is_host_local(claim)).cloned();
    if let Some(claim) = &mut claim {
        claim.attachments.retain(|one| store.networks.contains(&one.network) || !one.has_address());
    }
    Ok(claim)
}

fn ensure_unused(claim: &NetworkClaim, own: Option<u64>) -> anyhow::Result<()> {
    match judge::in_use(claim, own, false, &namespaces::scan()?) {
        Some(why) => bail!(why),
        None => Ok(()),
    }
}

fn pod_moved_on(config: &AuditConfig, sandboxes: &[Sandbox], uid: &str, claim: &NetworkClaim) -> bool {
    let pods = config.kubelet_dir.join("pods");
    let forgotten = pods.is_dir() && pods.join(uid).try_exists().is_ok_and(|exists| !exists);
    forgotten
        || sandboxes
            .iter()
            .any(|sandbox| sandbox.uid == uid && sandbox.ready && sandbox.created > claim.written())
}

fn sandboxes_with_a_plugin(runtime: Process) -> HashSet<String> {
    let children = Process::all().filter(|process| process.parent() == Some(runtime));
    children.filter_map(|child| child.variable("CNI_CONTAINERID")).collect()
}

fn plugin_dirs(config: &AuditConfig, runtime: &Runtime) -> Vec<PathBuf> {
    let mut choices = [config.cni_bin_dirs.clone(), runtime.plugin_dirs()].into_iter();
    choices.find(|dirs| !dirs.is_empty()).unwrap_or_else(|| vec![USUAL_PLUGIN_DIR.into()])
}
