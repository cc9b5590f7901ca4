//! Pods that will not end, and the directories of pods that have.

mod api;
mod directory;
mod judge;

use std::path::Path;
use std::time::SystemTime;

use anyhow::Context;

use super::{AuditConfig, Finding, Freshness};
use crate::host::cri::Runtime;
use crate::host::kubelet::{self, Kubelet};
use crate::host::process::Process;
use crate::host::{files, mounts};
use directory::Directory;
pub use directory::reclaim;
use judge::Surroundings;

/// Directories are listed first, so that a pod which arrives meanwhile is not taken for gone.
pub fn survey(config: &AuditConfig, runtime: &Runtime, freshness: Freshness) -> anyhow::Result<Vec<Finding>> {
    let parent = config.kubelet_dir.join("pods");
    let parent =
        parent.canonicalize().with_context(|| format!("cannot open {} (--kubelet-dir)", parent.display()))?;
    let uids: Vec<_> = files::subdirs(&parent)?.iter().map(files::name).collect();
    let kubelet = kubelet::listening_on(config.runtime.kubelet_port);
    let pods = api::list(config, kubelet.and_then(Kubelet::verify).as_ref(), freshness)?;
    let sandboxes = runtime.sandboxes()?;

    let now = SystemTime::now();
    let mut findings: Vec<_> = pods.iter().filter_map(|pod| judge::stuck(pod, &sandboxes, now)).collect();
    let gone: Vec<_> = uids.iter().filter(|uid| judge::is_gone(uid, &pods, &sandboxes)).collect();
    if !gone.is_empty() {
        let around = surroundings(&parent, kubelet)?;
        for uid in gone {
            let Some(mut dir) = Directory::read(&parent, uid)? else { continue };
            let last =
                sandboxes.iter().filter(|sandbox| sandbox.uid == *uid).max_by_key(|sandbox| sandbox.created);
            let detail = last.map(|sandbox| runtime.detail(sandbox)).transpose()?.flatten();
            dir.changed = dir.changed.max(detail.and_then(|detail| detail.last_exit).unwrap_or(dir.changed));
            findings.push(Finding {
                pod: last.map(|sandbox| sandbox.pod.clone()),
                ..judge::orphan(&dir, &around, now)
            });
        }
    }
    Ok(findings)
}

fn surroundings(parent: &Path, kubelet: Option<Process>) -> anyhow::Result<Surroundings> {
    let open = Process::all().flat_map(|process| {
        let paths = process.open_paths().into_iter().filter(|path| path.starts_with(parent));
        paths.map(move |path| (path, process.to_string()))
    });
    Ok(Surroundings {
        mounts: mounts::of("self")?,
        kubelet_mounts: kubelet.map(|kubelet| mounts::of(kubelet.0)).transpose()?,
        open: open.collect(),
    })
}
