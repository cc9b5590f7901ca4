//! What CNI keeps on disk: host-local's leases, and the runtime's cache of each `ADD`.
//!
//! ```text
//! networks/NETWORK/ADDRESS            SANDBOX-ID, CR LF, INTERFACE
//! networks/NETWORK/lock               held with flock while host-local works
//! results/NETWORK-SANDBOX-INTERFACE   JSON: the configuration, the arguments and the result
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use base64::Engine;
use serde::Deserialize;
use serde_json::Value;

use crate::host::files;

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct CniStore {
    /// The networks that have a host-local directory.
    pub networks: BTreeSet<String>,
    /// By sandbox id.
    pub claims: BTreeMap<String, NetworkClaim>,
    pub unreadable: Vec<Unreadable>,
}

/// The leases and cache entries of one sandbox.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NetworkClaim {
    pub leases: Vec<AddressLease>,
    pub attachments: Vec<Attachment>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AddressLease {
    pub path: PathBuf,
    pub network: String,
    pub address: IpAddr,
    pub written: SystemTime,
}

/// One interface of one sandbox, with all that it takes to remove it.
#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub path: PathBuf,
    pub network: String,
    pub interface: String,
    pub config: Value,
    pub arguments: Vec<(String, String)>,
    pub capabilities: Value,
    pub result: Value,
    pub written: SystemTime,
}

pub struct Unreadable {
    pub path: PathBuf,
    pub why: String,
    pub written: SystemTime,
    /// Set for a lease, which takes up an address whether or not it can be read.
    pub lease: Option<(String, IpAddr)>,
}

impl CniStore {
    pub fn read(cni_dir: &Path) -> anyhow::Result<Self> {
        ensure!(cni_dir.is_dir(), "{} is not a directory (--cni-dir)", cni_dir.display());
        let mut store = Self::default();
        for dir in files::subdirs(&cni_dir.join("networks"))? {
            let network = files::name(&dir);
            for file in files::list(&dir.path())? {
                let Ok(address) = files::name(&file).parse() else { continue };
                let path = file.path();
                if let Some((id, written)) = store.load(&path, Some((network.clone(), address)), parse_lease)
                {
                    let lease = AddressLease { path, network: network.clone(), address, written };
                    store.claims.entry(id).or_default().leases.push(lease);
                }
            }
            store.networks.insert(network);
        }
        for file in files::list(&cni_dir.join("results"))? {
            let path = file.path();
            if let Some(((id, attachment), written)) = store.load(&path, None, parse_attachment) {
                store.claims.entry(id).or_default().attachments.push(Attachment {
                    path,
                    written,
                    ..attachment
                });
            }
        }
        Ok(store)
    }

    /// Every address that host-local will not hand out in this network.
    pub fn leased(&self, network: &str) -> Vec<IpAddr> {
        let leases =
            self.claims.values().flat_map(|claim| &claim.leases).map(|lease| (&lease.network, lease.address));
        let junk = self
            .unreadable
            .iter()
            .filter_map(|file| file.lease.as_ref())
            .map(|(name, address)| (name, *address));
        leases.chain(junk).filter(|(name, _)| *name == network).map(|(_, address)| address).collect()
    }

    pub fn has_unreadable_cache(&self, sandbox: &str) -> bool {
        let named =
            |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().contains(sandbox));
        self.unreadable.iter().any(|file| file.lease.is_none() && named(&file.path))
    }

    /// Whether host-local hands out the addresses of this claim, or did.
    pub fn is_host_local(&self, claim: &NetworkClaim) -> bool {
        !claim.leases.is_empty() || claim.attachments.iter().any(|one| self.networks.contains(&one.network))
    }

    fn load<T>(
        &mut self,
        path: &Path,
        lease: Option<(String, IpAddr)>,
        parse: fn(&[u8]) -> anyhow::Result<T>,
    ) -> Option<(T, SystemTime)> {
        let bytes = files::unless_missing(files::read(path)).transpose()?;
        // Taken after the content, so that a file that was just replaced looks young.
        let written =
            files::unless_missing(files::modified(path)).transpose()?.unwrap_or(SystemTime::UNIX_EPOCH);
        let parsed = bytes.map_err(Into::into).and_then(|bytes| parse(&bytes));
        let note = |error| {
            self.unreadable.push(Unreadable { path: path.into(), why: format!("{error:#}"), written, lease })
        };
        Some((parsed.map_err(note).ok()?, written))
    }
}

impl NetworkClaim {
    pub fn written(&self) -> SystemTime {
        let leases = self.leases.iter().map(|lease| lease.written);
        leases.chain(self.attachments.iter().map(|one| one.written)).max().unwrap_or(SystemTime::UNIX_EPOCH)
    }

    pub fn argument(&self, name: &str) -> Option<&str> {
        let mut arguments = self.attachments.iter().flat_map(|attachment| &attachment.arguments);
        arguments.find(|(key, value)| key == name && !value.is_empty()).map(|(_, value)| value.as_str())
    }

    pub fn namespace(&self) -> Option<&Path> {
        self.attachments.iter().find_map(|attachment| attachment.inner_interface()).map(|(_, path)| path)
    }
}

impl AddressLease {
    /// Removes the file, under host-local's lock, if it is still this sandbox's.
    pub fn release(&self, sandbox: &str) -> anyhow::Result<()> {
        let _lock = files::lock(&self.path.with_file_name("lock"), LOCK_TIMEOUT)?;
        match files::unless_missing(files::read(&self.path))? {
            Some(bytes) if parse_lease(&bytes)? == sandbox => files::remove(&self.path),
            _ => Ok(()),
        }
    }
}

impl Attachment {
    /// The interface's addresses, each with a prefix length. Loopback addresses are left out.
    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, u32)> {
        let ips = self.result["ips"].as_array().into_iter().flatten();
        ips.filter_map(|ip| parse_cidr(ip["address"].as_str()?)).filter(|(address, _)| !address.is_loopback())
    }

    pub fn has_address(&self) -> bool {
        self.addresses().next().is_some()
    }

    /// The node's end of the veth pair, which plugins list just before the sandbox's end.
    pub fn host_link(&self) -> Option<&str> {
        self.result["interfaces"][self.inner_interface()?.0.checked_sub(1)?]["name"].as_str()
    }

    fn inner_interface(&self) -> Option<(usize, &Path)> {
        self.result["interfaces"].as_array()?.iter().enumerate().find_map(|(index, interface)| {
            Some((index, Path::new(interface["sandbox"].as_str().filter(|path| path.starts_with('/'))?)))
        })
    }
}

pub fn parse_cidr(text: &str) -> Option<(IpAddr, u32)> {
    let (address, prefix) = text.split_once('/')?;
    Some((address.parse().ok()?, prefix.parse().ok()?))
}

/// Old versions of host-local wrote no interface.
fn parse_lease(bytes: &[u8]) -> anyhow::Result<String> {
    let id = str::from_utf8(bytes).ok().and_then(|text| text.lines().next()).unwrap_or_default().trim();
    ensure!(is_sandbox_id(id), "the lease names no sandbox");
    Ok(id.into())
}

/// As the CNI specification defines a container id.
fn is_sandbox_id(id: &str) -> bool {
    id.len() <= 256
        && id.starts_with(|c: char| c.is_ascii_alphanumeric())
        && id.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn parse_attachment(bytes: &[u8]) -> anyhow::Result<(String, Attachment)> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct CacheEntry {
        kind: String,
        container_id: String,
        config: String,
        if_name: String,
        network_name: String,
        cni_args: Option<Vec<(String, String)>>,
        #[serde(default)]
        capability_args: Value,
        #[serde(default)]
        result: Value,
    }
    let entry: CacheEntry = serde_json::from_slice(bytes).context("it is not a CNI cache entry")?;
    ensure!(entry.kind == "cniCacheV1", "its kind is not cniCacheV1");
    ensure!(is_sandbox_id(&entry.container_id), "it names no sandbox");
    let config = base64::engine::general_purpose::STANDARD.decode(&entry.config).ok();
    let config = config.and_then(|json| serde_json::from_slice(&json).ok()).filter(Value::is_object);
    let attachment = Attachment {
        path: PathBuf::new(),
        network: entry.network_name,
        interface: entry.if_name,
        config: config.context("its configuration is not a JSON object in base64")?,
        arguments: entry.cni_args.unwrap_or_default(),
        capabilities: entry.capability_args,
        result: entry.result,
        written: SystemTime::UNIX_EPOCH,
    };
    Ok((entry.container_id, attachment))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn reads_leases_of_every_vintage_and_sets_junk_aside() {
        let dir = files::tree(&[
            ("networks/n/10.0.0.2", "abc\r\neth0"),
            ("networks/n/fd00::2", "abc"),
            ("networks/n/10.0.0.3", "def\n"),
            ("networks/n/10.0.0.4", ""),
            ("networks/n/10.0.0.5", "\0\0\0\0"),
            ("networks/n/last_reserved_ip.0", "10.0.0.5"),
            ("networks/n/lock", ""),
            ("results/n-def-eth0", r#"{"kind":"cniCacheV1","containerId":"def","con"#),
        ]);
        let store = CniStore::read(dir.path()).unwrap();
        let leases: Vec<_> =
            store.claims.iter().map(|(id, claim)| (id.as_str(), claim.leases.len())).collect();
        assert_eq!(leases, [("abc", 2), ("def", 1)]);
        assert_eq!((store.unreadable.len(), store.leased("n").len()), (3, 5));
        assert!(store.has_unreadable_cache("def") && !store.has_unreadable_cache("abc"));
    }

    #[test]
    fn keeps_a_lease_that_has_changed_hands() {
        let dir = files::tree(&[("networks/n/10.0.0.2", "old\r\neth0"), ("networks/n/lock", "")]);
        let lease = &CniStore::read(dir.path()).unwrap().claims["old"].leases[0];
        fs::write(&lease.path, "new\r\neth0").unwrap();
        lease.release("old").unwrap();
        assert!(lease.path.exists());
        lease.release("new").unwrap();
        assert!(!lease.path.exists());
    }
}
