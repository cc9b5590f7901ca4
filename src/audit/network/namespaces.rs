//! The node's network namespaces and their addresses, which show whether a lease is in use.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, anyhow};
use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::host::files::{self, Confined};
use crate::host::mounts;
use crate::host::process::Process;

const NSFS_MAGIC: u64 = 0x6e73_6673;

#[derive(Debug, Default)]
pub struct Namespaces {
    /// By inode.
    pub all: HashMap<u64, NetworkNamespace>,
    /// The interfaces of the node's own namespace.
    pub host_links: BTreeSet<String>,
}

#[derive(Debug)]
pub struct NetworkNamespace {
    /// A process inside the namespace or, failing that, the mount that keeps the namespace alive.
    pub holder: String,
    pub occupied: bool,
    pub addresses: BTreeSet<IpAddr>,
}

/// Fails unless every process and every mounted namespace can be read.
pub fn scan() -> anyhow::Result<Namespaces> {
    let mut all = HashMap::new();
    for process in Process::all() {
        // A process that is ending fails in several ways, and then has no namespace.
        let has_ended =
            || matches!(files::unless_missing(inode_of(process)), Ok(None)) || !process.path("").exists();
        if let Err(error) = add_occupied(&mut all, process)
            && !has_ended()
        {
            return Err(error).with_context(|| format!("cannot read the network of {process}"));
        }
    }
    for mount in mounts::of("self")? {
        let is_network = mount.filesystem == "nsfs" && mount.root.to_string_lossy().starts_with("net:");
        if let Some(inode) =
            is_network.then(|| inode(&mount.point)).flatten().filter(|inode| !all.contains_key(inode))
        {
            let holder = mount.point.display().to_string();
            if let Some(addresses) =
                addresses_inside(&mount.point).with_context(|| format!("cannot look into {holder}"))?
            {
                all.insert(inode, NetworkNamespace { holder, occupied: false, addresses });
            }
        }
    }
    let links = fs::read_to_string("/proc/self/net/dev").context("cannot list the node's interfaces")?;
    let host_links = links.lines().filter_map(|line| Some(line.split_once(':')?.0.trim().into())).collect();
    Ok(Namespaces { all, host_links })
}

/// The namespace at a path, if there is one.
pub fn inode(path: &Path) -> Option<u64> {
    let is_namespace = u64::try_from(rustix::fs::statfs(path).ok()?.f_type) == Ok(NSFS_MAGIC);
    fs::metadata(path).ok().filter(|_| is_namespace).map(|file| file.ino())
}

/// Removes the mount and the empty file with which a runtime keeps a namespace alive.
pub fn unpin(path: &Path) -> anyhow::Result<()> {
    let (Some(dir), Some(name)) = (path.parent().filter(|dir| dir.ends_with("netns")), path.file_name())
    else {
        return Ok(());
    };
    if inode(path).is_some() {
        Confined::open(dir)?.unmount(name).with_context(|| format!("cannot unmount {}", path.display()))?;
    }
    if fs::symlink_metadata(path).is_ok_and(|file| file.is_file() && file.len() == 0) {
        files::remove(path)?;
    }
    Ok(())
}

fn add_occupied(all: &mut HashMap<u64, NetworkNamespace>, process: Process) -> io::Result<()> {
    if let Entry::Vacant(entry) = all.entry(inode_of(process)?) {
        let addresses = addresses(&process.path("net"))?;
        // The process may have moved to another namespace while we read.
        if inode_of(process)? == *entry.key() {
            entry.insert(NetworkNamespace { holder: process.to_string(), occupied: true, addresses });
        }
    }
    Ok(())
}

fn inode_of(process: Process) -> io::Result<u64> {
    Ok(fs::metadata(process.path("ns/net"))?.ino())
}

/// `None` if the namespace has been unmounted. A new thread calls `setns`, so that the caller stays where it is.
fn addresses_inside(path: &Path) -> anyhow::Result<Option<BTreeSet<IpAddr>>> {
    let Some(file) = files::unless_missing(File::open(path))? else { return Ok(None) };
    let visit = move || match move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)) {
        Ok(()) => addresses(Path::new("/proc/thread-self/net")).map(Some),
        Err(Errno::INVAL) => Ok(None),
        Err(errno) => Err(errno.into()),
    };
    Ok(std::thread::Builder::new().spawn(visit)?.join().map_err(|_| anyhow!("the thread panicked"))??)
}

fn addresses(net: &Path) -> io::Result<BTreeSet<IpAddr>> {
    let routes = fs::read_to_string(net.join("fib_trie"))?;
    let ipv6 = files::unless_missing(fs::read(net.join("if_inet6")))?.unwrap_or_default();
    Ok(parse_addresses(&routes, &String::from_utf8_lossy(&ipv6)))
}

/// Each IPv4 address has a local route, listed on a line below the address.
fn parse_addresses(routes: &str, ipv6: &str) -> BTreeSet<IpAddr> {
    let mut addresses = BTreeSet::new();
    let mut leaf = None;
    for line in routes.lines().map(str::trim) {
        if let Some(address) = line.strip_prefix("|-- ") {
            leaf = address.parse::<IpAddr>().ok();
        } else if line.starts_with("/32 host LOCAL") {
            addresses.extend(leaf);
        }
    }
    let ipv6 = ipv6.lines().filter_map(|line| u128::from_str_radix(line.get(..32)?, 16).ok());
    addresses.extend(ipv6.map(|bits| IpAddr::from(Ipv6Addr::from_bits(bits))));
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_own_addresses_and_not_routes() {
        let routes = "Main:\n  +-- 10.0.0.0/24 2 0 2\n     |-- 10.0.0.0\n        /24 link UNICAST\n     \
                      |-- 10.0.0.7\n        /32 link UNICAST\n        /32 host LOCAL\n     \
                      |-- 10.0.0.8\n        /32 link UNICAST\n";
        let found = parse_addresses(routes, "fd000000000000000000000000000002 02 40 00 80     eth0\n");
        assert_eq!(found, ["10.0.0.7", "fd00::2"].map(|address| address.parse().unwrap()).into());
    }

    #[test]
    fn tells_a_namespace_from_a_file() {
        assert!(inode(Path::new("/proc/self/ns/net")).is_some());
        assert_eq!(inode(tempfile::NamedTempFile::new().unwrap().path()), None);
    }
}
