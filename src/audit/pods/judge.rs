//! Which pods are stuck, and what may go from the directory of one that is gone.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::api::ListedPod;
use super::directory::Directory;
use crate::audit::remedy::Removal;
use crate::audit::{Finding, FindingKind, Remedy};
use crate::host::cri::Sandbox;
use crate::host::mounts::{self, Mount};
use crate::host::{age, some_of};

/// The volume plugins whose content is a copy of something in the apiserver.
const REMADE: [&str; 4] = [
    "kubernetes.io~secret",
    "kubernetes.io~configmap",
    "kubernetes.io~projected",
    "kubernetes.io~downward-api",
];
const SCRATCH: &str = "kubernetes.io~empty-dir";

#[derive(Default)]
pub struct Surroundings {
    pub mounts: Vec<Mount>,
    /// The kubelet's own mount table, where we can read it.
    pub kubelet_mounts: Option<Vec<Mount>>,
    /// Paths below `pods` that a process keeps open, and that process.
    pub open: Vec<(PathBuf, String)>,
}

/// A pod that is still Terminating after its grace period. The kubelet sets that period to zero when
/// it has done its part, and then only a finalizer can hold the pod.
pub fn stuck(pod: &ListedPod, sandboxes: &[Sandbox], now: SystemTime) -> Option<Finding> {
    let due = SystemTime::try_from(pod.metadata.deletion_timestamp?).ok()?;
    if due > now || pod.metadata.deletion_grace_period_seconds == Some(0) {
        return None;
    }
    let own = || sandboxes.iter().filter(|sandbox| sandbox.uid == pod.uid_on_node());
    let state = match (own().count(), own().any(|sandbox| sandbox.ready)) {
        (0, _) => "it has no sandbox".into(),
        (_, false) => "its sandbox has stopped".into(),
        (_, true) => format!(
            "its sandbox is up, with {} live containers",
            own().map(Sandbox::live_containers).sum::<usize>()
        ),
    };
    let (network, why) = if pod.spec.host_network {
        (
            "it is on the host network",
            "it has no network to tear down, and only the kubelet may end it; see the kubelet's log",
        )
    } else {
        (
            "it has a network of its own",
            "only the kubelet may end it; an address that it holds is a finding of its own",
        )
    };
    Some(Finding {
        pod: Some(format!("{}/{}", pod.metadata.namespace, pod.metadata.name)),
        evidence: vec!["it is still Terminating after its grace period".into(), network.into(), state],
        ..Finding::new(
            FindingKind::StuckPod,
            format!("pod {}", pod.metadata.uid),
            age(now, due),
            Remedy::Leave(why.into()),
        )
    })
}

pub fn is_gone(uid: &str, pods: &[ListedPod], sandboxes: &[Sandbox]) -> bool {
    // A static pod is named by a hash, and may run without the apiserver ever hearing of it.
    let is_static = uid.len() == 32 && uid.bytes().all(|byte| byte.is_ascii_hexdigit());
    let listed = pods.iter().any(|pod| pod.metadata.uid == uid || pod.uid_on_node() == uid);
    let running = sandboxes
        .iter()
        .any(|sandbox| sandbox.uid == uid && (sandbox.ready || sandbox.live_containers() > 0));
    !(is_static || listed || running)
}

pub fn orphan(dir: &Directory, around: &Surroundings, now: SystemTime) -> Finding {
    let path = dir.parent.join(&dir.uid);
    let inside = |table: &'_ [Mount]| -> Vec<Mount> {
        let relative = |mount: &Mount| {
            let mut mount = mount.clone();
            mount.point = mount.point.strip_prefix(&path).ok()?.into();
            Some(mount)
        };
        table.iter().filter_map(relative).collect()
    };
    let mounts = inside(&around.mounts);
    let holder = |point: &Path| {
        around.open.iter().find(|(open, _)| open.starts_with(path.join(point))).map(|(_, process)| process)
    };

    let mut evidence = vec!["the apiserver does not list this pod, and nothing of it runs".to_owned()];
    for mount in &mounts {
        let mut line = format!("{} is mounted ({})", mount.point.display(), mount.filesystem);
        if around.kubelet_mounts.as_ref().is_some_and(|table| !is_seen(&path.join(&mount.point), table)) {
            line += ", hidden from the kubelet's mount namespace";
        }
        if let Some(process) = holder(&mount.point) {
            line += &format!(", busy: held by {process}");
        }
        evidence.push(line);
    }
    // Removing such a mount point from here would pull the mount from under the kubelet.
    let mut kubelets_only = inside(around.kubelet_mounts.as_deref().unwrap_or_default());
    kubelets_only.retain(|theirs| {
        mounts.iter().all(|ours| (&ours.point, &ours.device) != (&theirs.point, &theirs.device))
    });

    let mut removal = Removal { parent: dir.parent.clone(), uid: dir.uid.clone(), ..Removal::default() };
    let mut explained = Vec::new();
    for volume in &dir.volumes {
        let parts = |table| parts_of(volume, table);
        let own = parts(&mounts);
        let why = match volume.iter().nth(1).and_then(|plugin| plugin.to_str()).unwrap_or_default() {
            SCRATCH if own.is_empty() => continue,
            SCRATCH => Some("is an emptyDir, which cannot be made again".into()),
            plugin if !REMADE.contains(&plugin) => Some("may be a persistent volume".into()),
            _ if !parts(&kubelets_only).is_empty() => {
                Some("is mounted in the kubelet's namespace only".into())
            }
            _ if !own.iter().all(|mount| is_expected(mount, volume, &dir.uid, &own)) => {
                Some("has a mount that is not the kubelet's".into())
            }
            _ => own
                .iter()
                .find_map(|mount| holder(&mount.point))
                .map(|process| format!("is busy: held by {process}")),
        };
        let mut points: Vec<_> = own.iter().map(|mount| mount.point.clone()).collect();
        explained.extend(points.clone());
        if let Some(why) = why {
            removal.kept.push(format!("{} {why}", volume.display()));
        } else {
            // Subpaths go first, since only their volume shows that they are safe to unmount.
            points.sort_by_key(|point| Reverse(point != volume));
            removal.unmount.extend(points);
            removal.volumes.push(volume.clone());
        }
    }
    let strangers = mounts.iter().chain(&kubelets_only).filter(|mount| !explained.contains(&mount.point));
    removal.kept.extend(strangers.map(|mount| {
        format!("{} is a mount of no volume that we know", Path::new(".").join(&mount.point).display())
    }));

    let remedy = match (removal.volumes.is_empty(), removal.kept.is_empty()) {
        _ if covers_a_volume(&mounts, &removal.volumes) => Remedy::Leave(some_of(&removal.kept)),
        (false, _) => Remedy::RemoveVolumes(removal),
        (true, false) => Remedy::Leave(some_of(&removal.kept)),
        (true, true) => Remedy::Leave(
            "it holds nothing that Kubernetes can make again; a running kubelet removes it".into(),
        ),
    };
    Finding {
        evidence,
        ..Finding::new(
            FindingKind::OrphanedDirectory,
            path.display().to_string(),
            age(now, dir.changed),
            remedy,
        )
    }
}

/// The mounts at or below a volume, and those of its subpaths.
fn parts_of<'a>(volume: &Path, mounts: &'a [Mount]) -> Vec<&'a Mount> {
    let subpaths = Path::new("volume-subpaths").join(volume.file_name().unwrap_or_default());
    mounts
        .iter()
        .filter(|mount| mount.point.starts_with(volume) || mount.point.starts_with(&subpaths))
        .collect()
}

/// The kubelet puts a whole tmpfs on the volume, and binds parts of the volume to subpaths.
fn is_expected(mount: &Mount, volume: &Path, uid: &str, siblings: &[&Mount]) -> bool {
    if mount.point.starts_with(volume) {
        return mount.point == volume && mount.filesystem == "tmpfs" && mount.root == Path::new("/");
    }
    let from_tmpfs = siblings.iter().any(|other| other.point == volume && other.device == mount.device);
    let from_disk = mount.root.ancestors().any(|source| source.ends_with(Path::new(uid).join(volume)));
    mount.point.components().count() == 4 && (from_tmpfs || from_disk)
}

/// What looks like a volume below someone's mount is really their data.
fn covers_a_volume(mounts: &[Mount], volumes: &[PathBuf]) -> bool {
    volumes
        .iter()
        .any(|volume| mounts.iter().any(|mount| *volume != mount.point && volume.starts_with(&mount.point)))
}

fn is_seen(point: &Path, table: &[Mount]) -> bool {
    table.iter().any(|mount| mount.point == point && mounts::is_reachable(mount, table))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    const SECRET: &str = "volumes/kubernetes.io~secret/s";
    const CONFIG: &str = "volumes/kubernetes.io~configmap/c";
    const CSI: &str = "volumes/kubernetes.io~csi/pv";

    /// From rows of device, root, point and file system.
    fn table(rows: &[(u32, &str, &str, &str)]) -> Vec<Mount> {
        let lines = rows.iter().zip(2..).map(|((device, root, point, filesystem), id)| {
            format!("{id} 1 0:{device} {root} /pods/u/{point} rw - {filesystem} none rw\n")
        });
        mounts::parse(lines.collect::<String>().as_bytes()).unwrap()
    }

    fn judge(volumes: &[&str], around: &Surroundings) -> Finding {
        let volumes = volumes.iter().map(PathBuf::from).collect();
        orphan(
            &Directory { uid: "u".into(), parent: "/pods".into(), volumes, changed: UNIX_EPOCH },
            around,
            UNIX_EPOCH,
        )
    }

    fn removal(volumes: &[&str], mounts: Vec<Mount>) -> Removal {
        match judge(volumes, &Surroundings { mounts, ..Default::default() }).remedy {
            Remedy::RemoveVolumes(removal) => removal,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn unmounts_subpaths_before_their_volume() {
        let (of_secret, of_config) = ("volume-subpaths/s/main/0", "volume-subpaths/c/main/1");
        let source = format!("/var/lib/kubelet/pods/u/{CONFIG}/..data/key");
        let mounts = table(&[
            (5, "/", SECRET, "tmpfs"),
            (5, "/key", of_secret, "tmpfs"),
            (1, &source, of_config, "ext4"),
        ]);
        let removal = removal(&[SECRET, CONFIG, "volumes/kubernetes.io~empty-dir/e"], mounts);
        assert_eq!(removal.unmount, [of_secret, SECRET, of_config].map(PathBuf::from));
        assert_eq!(removal.volumes, [SECRET, CONFIG].map(PathBuf::from));
        assert_eq!(removal.kept, [""; 0]);
    }

    #[test]
    fn keeps_persistent_volumes_and_strange_mounts() {
        let removal = removal(
            &[SECRET, CSI],
            table(&[(8, "/", &format!("{CSI}/mount"), "ext4"), (9, "/", "extra", "tmpfs")]),
        );
        assert_eq!((removal.unmount, removal.volumes), (vec![], vec![SECRET.into()]));
        assert_eq!(
            removal.kept,
            [
                format!("{CSI} may be a persistent volume"),
                "./extra is a mount of no volume that we know".into()
            ]
        );
    }

    #[test]
    fn a_secret_with_someone_elses_mount_stays() {
        for row in [
            (8, "/", SECRET, "ext4"),
            (8, "/data", SECRET, "tmpfs"),
            (8, "/", &format!("{SECRET}/inner"), "tmpfs"),
            (8, "/data", "volume-subpaths/s/main/0", "ext4"),
            (8, "/", "volumes", "ext4"),
            (8, "/", "", "ext4"),
        ] {
            let finding = judge(&[SECRET], &Surroundings { mounts: table(&[row]), ..Default::default() });
            assert!(finding.remedy.plan().is_err_and(|why| why.contains("mount")), "{row:?}");
        }
    }

    #[test]
    fn says_why_a_mount_stays() {
        let mounts = || table(&[(5, "/", SECRET, "tmpfs")]);
        let hidden = judge(
            &[SECRET],
            &Surroundings { mounts: mounts(), kubelet_mounts: Some(Vec::new()), open: Vec::new() },
        );
        assert!(hidden.evidence[1].contains("hidden from the kubelet") && hidden.remedy.plan().is_ok());

        let open = vec![(format!("/pods/u/{SECRET}/key").into(), "pid 7".into())];
        let busy = judge(&[SECRET], &Surroundings { mounts: mounts(), kubelet_mounts: Some(mounts()), open });
        assert_eq!(busy.remedy.plan(), Err(format!("{SECRET} is busy: held by pid 7").as_str()));

        let private =
            judge(&[SECRET], &Surroundings { kubelet_mounts: Some(mounts()), ..Default::default() });
        assert!(private.remedy.plan().unwrap_err().contains("kubelet's namespace only"));
    }

    #[test]
    fn a_pod_is_gone_only_when_nobody_knows_it() {
        let mut pod = ListedPod::default();
        pod.metadata.uid = "listed".into();
        let sandboxes = [("up", true, true), ("running", false, false), ("ended", false, true)]
            .map(|(uid, ready, exited)| Sandbox::with(uid, ready, &[exited]));
        let uids = ["listed", "up", "running", &"0a".repeat(16), "ended", "unheard"];
        assert_eq!(
            uids.map(|uid| is_gone(uid, std::slice::from_ref(&pod), &sandboxes)),
            [false, false, false, false, true, true]
        );
    }

    #[test]
    fn a_pod_is_stuck_from_the_end_of_its_grace_until_the_kubelet_is_done() {
        let mut pod = ListedPod::default();
        let age = |pod: &ListedPod, second| {
            stuck(pod, &[], UNIX_EPOCH + Duration::from_secs(second)).map(|finding| finding.age.as_secs())
        };
        assert_eq!(age(&pod, 100), None);
        pod.metadata.deletion_timestamp = Some(jiff::Timestamp::from_second(30).unwrap());
        pod.metadata.deletion_grace_period_seconds = Some(30);
        assert_eq!([age(&pod, 29), age(&pod, 100)], [None, Some(70)]);
        pod.metadata.deletion_grace_period_seconds = Some(0);
        assert_eq!(age(&pod, 100), None);
    }
}
