//! Whether a process may be able to read a file. In any doubt it may.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::file;
use crate::host::mounts::{self, Mount};
use crate::host::process::Process;

/// The starts of the names of file systems that can show the files of any other.
const RELAYS: [&str; 7] = ["fuse", "nfs", "9p", "virtiofs", "cifs", "smb", "ecryptfs"];

/// A mount table needs no capability to read, unlike `/proc/PID/root`.
pub fn may_read(process: Process, path: &Path) -> bool {
    let confined = || {
        let target = fs::canonicalize(path).ok()?;
        let status = file::read(&process.path("status")).ok()?;
        // In the host's PID namespace, `/proc/1/root` leads to every file.
        let own_pids = String::from_utf8_lossy(&status)
            .lines()
            .any(|line| line.starts_with("NSpid:") && line.split_whitespace().count() > 2);
        let (ours, its) = (mounts::of("self").ok()?, mounts::of(process.0).ok()?);
        Some(own_pids && fs::metadata(&target).ok()?.nlink() == 1 && !leads_to(&its, &target, &ours))
    };
    // A process that has ended has no mount table.
    let ended = || process.stat().map_or_else(|| !process.path("").exists(), |stat| stat.has_ended);
    !confined().unwrap_or_else(ended)
}

/// Whether the mounts `its` may show the file that the mounts `ours` have at `path`.
fn leads_to(its: &[Mount], path: &Path, ours: &[Mount]) -> bool {
    let places: Vec<_> = ours
        .iter()
        .filter_map(|mount| Some((&mount.device, mount.root.join(path.strip_prefix(&mount.point).ok()?))))
        .collect();
    let may_show = |mount: &Mount| {
        // The root of a mount of one file gains `//deleted` when that file is replaced.
        let related = |place: &Path| place.starts_with(&mount.root) || mount.root.starts_with(place);
        places.iter().any(|(device, place)| **device == mount.device && related(place))
            || RELAYS.iter().any(|relay| mount.filesystem.starts_with(relay))
            || (mount.filesystem == "proc" && !mount.point.starts_with("/proc"))
    };
    // Under chroot, a table leaves out the mount that holds the root.
    let whole = |table: &[Mount]| table.iter().any(|mount| mount.point == Path::new("/"));
    !whole(ours) || !whole(its) || its.iter().any(may_show)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_reaches_the_file_only_by_a_mount_that_may_hold_it() {
        let table = |text: &str| mounts::parse(text.as_bytes()).unwrap();
        let ours = table("1 0 0:50 / / rw - overlay o rw\n2 1 8:1 /etc/kubernetes/pki /pki rw - ext4 sda rw");
        let reaches = |its: &str| leads_to(&table(its), Path::new("/pki/ca.crt"), &ours);
        for (mount, expected) in [
            ("8:1 /var/lib/kubelet/pods/1/etc-hosts /etc/hosts rw - ext4", false),
            ("8:2 / /data rw - ext4", false),
            ("0:9 / /proc rw - proc", false),
            ("8:1 / /host rw - ext4", true),
            ("8:1 /etc/kubernetes /k rw - ext4", true),
            ("8:1 /etc/kubernetes/pki/ca.crt /ca rw - ext4", true),
            ("8:1 /etc/kubernetes/pki/ca.crt//deleted /ca rw - ext4", true),
            ("0:9 / /host/proc rw - proc", true),
            ("0:9 / /shared rw - nfs4", true),
        ] {
            assert_eq!(
                reaches(&format!("1 0 0:60 / / rw - overlay o rw\n2 1 {mount} x rw")),
                expected,
                "{mount}"
            );
        }
        assert!(reaches("2 1 0:9 / /proc rw - proc proc rw"));
    }
}
