//! How much memory this process may use.

use std::fs::read_to_string;
use std::path::Path;

use super::mounts::{self, Mount};

/// Version 1 of cgroups writes "no limit" as a number near 2^63.
const UNLIMITED: usize = usize::MAX / 4;

pub fn of_machine() -> usize {
    let info = rustix::system::sysinfo();
    (info.totalram as usize).saturating_mul(info.mem_unit as usize)
}

/// The limit of our own cgroup, which is a container or a systemd unit. Those above it are shared with others.
pub fn of_container() -> Option<usize> {
    limit(&read_to_string("/proc/self/cgroup").ok()?, &mounts::of("self").ok()?)
}

fn limit(cgroups: &str, mounts: &[Mount]) -> Option<usize> {
    cgroups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (filesystem, file) = match controllers {
            "" => ("cgroup2", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => ("cgroup", "memory.limit_in_bytes"),
            _ => return None,
        };
        mounts.iter().filter(|mount| mount.filesystem == filesystem).find_map(|mount| {
            let folder = mount.point.join(Path::new(path).strip_prefix(&mount.root).ok()?);
            read_to_string(folder.join(file)).ok()?.trim().parse().ok().filter(|bytes| *bytes < UNLIMITED)
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_limit_in_either_version_and_through_a_mount_of_a_subtree() {
        for (cgroups, filesystem, root, file, text, expected) in [
            ("0::/", "cgroup2", "/", "memory.max", "4096\n", Some(4096)),
            ("0::/unit", "cgroup2", "/", "unit/memory.max", "4096\n", Some(4096)),
            ("0::/unit", "cgroup2", "/", "memory.max", "4096\n", None),
            ("0::/", "cgroup2", "/", "memory.max", "max\n", None),
            ("5:cpu:/\n4:memory:/a:b\n0::/", "cgroup", "/a:b", "memory.limit_in_bytes", "4096\n", Some(4096)),
            ("4:memory:/", "cgroup", "/", "memory.limit_in_bytes", "9223372036854771712\n", None),
        ] {
            let point = tempfile::tempdir().unwrap();
            std::fs::create_dir(point.path().join("unit")).unwrap();
            std::fs::write(point.path().join(file), text).unwrap();
            let table = format!("2 1 0:1 {root} {} rw - {filesystem} none rw", point.path().display());
            assert_eq!(limit(cgroups, &mounts::parse(table.as_bytes()).unwrap()), expected, "{cgroups}");
        }
    }
}
