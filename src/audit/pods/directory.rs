//! One pod's directory: what is in it, and the removal of volumes that Kubernetes can make again.
//!
//! ```text
//! pods/UID/volumes/PLUGIN/VOLUME
//! pods/UID/volume-subpaths/VOLUME/CONTAINER/INDEX    a bind mount of part of that volume
//! ```

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;

use crate::audit::ReclaimOutcome;
use crate::audit::remedy::Removal;
use crate::host::files::{self, Confined};
use crate::host::some_of;

pub struct Directory {
    pub uid: String,
    /// The kubelet's `pods` directory, with no link in its path.
    pub parent: PathBuf,
    /// Relative to the pod's directory.
    pub volumes: Vec<PathBuf>,
    /// Our own removals are deeper down, so they do not make a half-cleared directory young again.
    pub changed: SystemTime,
}

impl Directory {
    /// Never looks inside a volume, or even at one: a dead network mount would hang us.
    pub fn read(parent: &Path, uid: &str) -> anyhow::Result<Option<Self>> {
        let path = parent.join(uid);
        let Some(changed) = files::unless_missing(files::modified(&path))? else { return Ok(None) };
        let mut volumes = Vec::new();
        if files::subdirs(&path)?.iter().any(|entry| entry.file_name() == "volumes") {
            for plugin in files::subdirs(&path.join("volumes"))? {
                let relative = Path::new("volumes").join(plugin.file_name());
                volumes.extend(
                    files::subdirs(&plugin.path())?.iter().map(|volume| relative.join(volume.file_name())),
                );
            }
        }
        Ok(Some(Self { uid: uid.into(), parent: parent.into(), volumes, changed }))
    }
}

/// The rest of the directory is the kubelet's to remove, which it does once these are gone.
pub fn reclaim(removal: &Removal) -> anyhow::Result<ReclaimOutcome> {
    let root = Confined::open(&removal.parent)?;
    let act = |verb: &str, path: &Path, action: fn(&Confined, &std::ffi::OsStr) -> std::io::Result<()>| {
        let (dir, name) = path.parent().zip(path.file_name()).context("the path has no parent")?;
        files::unless_missing(
            root.enter(&Path::new(&removal.uid).join(dir)).and_then(|dir| action(&dir, name)),
        )
        .with_context(|| format!("cannot {verb} {}", path.display()))
    };
    for point in &removal.unmount {
        act("unmount", point, Confined::unmount)?;
    }
    for volume in &removal.volumes {
        act("remove", volume, Confined::remove_tree)?;
    }
    Ok(if removal.kept.is_empty() {
        ReclaimOutcome::Reclaimed
    } else {
        ReclaimOutcome::Partial(some_of(&removal.kept))
    })
}
