//! What can be seen of a node. Nothing here decides or writes.

use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::reach;
use crate::file;
use crate::host::kubelet::Kubelet;
use crate::host::kubelet::settings::KubeletSettings;
use crate::host::process::Process;
use crate::identity::Files;
use crate::model::text::printable;
use crate::setup::{Folder, Sources};
use crate::usage::Usage;

const USUAL_MANIFESTS: &str = "/etc/kubernetes/manifests";
/// The name prefixes of the programs that can hold a kubelet or an apiserver.
const PROGRAMS: [&str; 8] =
    ["kube-apiserver", "kubelet", "kubelite", "hyperkube", "k3s", "rke2", "k0s", "microshift"];

#[derive(clap::Args)]
pub struct AutoTrust {
    /// On a kubeadm, EKS, GKE or AKS worker, keep a CA of this process in the kubelet's client CA file. It needs
    /// no `hangup setup` and no restart, and leaves any other node stock
    #[arg(long, env = "HANGUP_AUTO_TRUST", value_parser = clap::builder::BoolishValueParser::new())]
    auto_trust: bool,
    /// --auto-trust on another worker: its kubelet's client CA file. You vouch that no apiserver takes this file
    /// as its client CA
    #[arg(long, env = "HANGUP_AUTO_TRUST_FILE", value_name = "FILE")]
    auto_trust_file: Option<PathBuf>,
}

impl AutoTrust {
    pub fn is_on(&self) -> bool {
        self.auto_trust || self.auto_trust_file.is_some()
    }
}

/// What the operator has said.
#[derive(Clone)]
pub struct Options {
    /// `--auto-trust-file`.
    pub vouched: Option<PathBuf>,
    /// `--tls-cert` and `--tls-key`.
    pub serving: Option<(PathBuf, PathBuf)>,
    pub state_dir: Folder,
}

/// Each `Err` says why something could not be seen.
pub struct Facts {
    pub(super) programs: Vec<SeenProgram>,
    /// The kubelets that run as root, outside any container.
    pub(super) kubelets: Vec<SeenKubelet>,
    /// The file in question: the one vouched for, or else the kubelet's.
    pub(super) ca_file: Option<Result<CaFile, String>>,
    /// Each static pod's manifest, and its text.
    pub(super) manifests: Result<Vec<(PathBuf, String)>, String>,
    /// What `hangup setup` has made, if it has and that is in view.
    pub(super) setup: Option<Files>,
}

pub(super) struct SeenProgram {
    pub name: String,
    pub command_line: String,
    /// False only if the CA file is certainly out of its reach, as it is for a tenant's pod.
    pub may_read_file: bool,
}

pub(super) struct SeenKubelet {
    pub config: Option<PathBuf>,
    pub settings: Result<KubeletSettings, String>,
}

pub(super) struct CaFile {
    pub path: PathBuf,
    /// The file is a symbolic link, or has a second hard link.
    pub linked: bool,
    /// The file is the one that the kubelet's settings name, by inode.
    pub is_kubelets: bool,
    /// What shares its folder, or that of the file to which it links.
    pub neighbours: Vec<PathBuf>,
}

impl Options {
    pub fn new(flags: &AutoTrust, sources: &Sources) -> anyhow::Result<Self> {
        let needless = [
            ("--client-ca", &sources.client_ca),
            ("--node-ca-cert", &sources.node_ca_cert),
            ("--node-ca-key", &sources.node_ca_key),
        ];
        if let Some((flag, _)) = needless.iter().find(|(_, given)| given.is_some()) {
            return Err(Usage(format!(
                "{flag}: not with --auto-trust, which uses the kubelet's file and a CA of its own"
            ))
            .into());
        }
        if sources.tls_cert.is_none() && sources.tls_key.is_some() {
            return Err(Usage("--tls-key: with --auto-trust it needs --tls-cert".into()).into());
        }
        let serving =
            sources.tls_cert.clone().map(|cert| (cert.clone(), sources.tls_key.clone().unwrap_or(cert)));
        let vouched = flags
            .auto_trust_file
            .as_ref()
            .map(std::path::absolute)
            .transpose()
            .context("--auto-trust-file")?;
        Ok(Self { vouched, serving, state_dir: Folder::new(&sources.state_dir)? })
    }
}

impl Facts {
    pub fn gather(options: &Options) -> Self {
        let seen = |kubelet: Kubelet| SeenKubelet {
            config: kubelet.invocation().path("config"),
            settings: worded(kubelet.settings()),
        };
        let kubelets: Vec<_> = Kubelet::standalone().into_iter().map(seen).collect();
        let settings = kubelets.first().and_then(|kubelet| kubelet.settings.as_ref().ok());
        let kubelets_file = settings.and_then(|settings| Some(&*settings.client_ca().ok()?.path));
        let ca_file = options.vouched.as_deref().or(kubelets_file).map(|path| {
            CaFile::at(path, kubelets_file)
                .with_context(|| format!("cannot read {} and its folder", path.display()))
        });
        let file = ca_file.as_ref().and_then(|file| file.as_ref().ok());
        let programs = Process::all()
            .map(|process| (process.name(), process))
            .filter(|(name, _)| PROGRAMS.iter().any(|start| name.starts_with(start)))
            .map(|(name, process)| SeenProgram {
                name: printable(&name),
                command_line: process.command_line(),
                may_read_file: name == "kubelet"
                    || file.is_none_or(|file| reach::may_read(process, &file.path)),
            });
        let state = options.state_dir.state().ok().flatten();
        Self {
            programs: programs.collect(),
            ca_file: ca_file.map(worded),
            manifests: worded(manifests(settings.and_then(|settings| settings.static_pods.as_deref()))),
            setup: state.map(|state| options.state_dir.files(&state)),
            kubelets,
        }
    }

    /// Where the kubelet listens, if its settings can be read.
    pub fn upstream(&self) -> Option<SocketAddr> {
        Some(self.kubelets.first()?.settings.as_ref().ok()?.upstream)
    }

    pub(super) fn ca_path(&self) -> Option<&Path> {
        Some(&self.ca_file.as_ref()?.as_ref().ok()?.path)
    }
}

impl CaFile {
    fn at(path: &Path, kubelets: Option<&Path>) -> anyhow::Result<Self> {
        let (found, target) = (fs::metadata(path)?, fs::canonicalize(path)?);
        anyhow::ensure!(found.is_file(), "it is not a regular file");
        let mut neighbours = Vec::new();
        for folder in [path.parent(), target.parent()].into_iter().flatten() {
            neighbours.extend(entries(folder)?);
        }
        let kubelets = kubelets.and_then(|path| fs::metadata(path).ok());
        Ok(Self {
            path: path.into(),
            linked: path.is_symlink() || found.nlink() > 1,
            is_kubelets: kubelets.is_some_and(|its| (its.dev(), its.ino()) == (found.dev(), found.ino())),
            neighbours,
        })
    }
}

fn manifests(configured: Option<&Path>) -> anyhow::Result<Vec<(PathBuf, String)>> {
    let mut found = Vec::new();
    for place in
        configured.filter(|path| *path != USUAL_MANIFESTS).into_iter().chain([Path::new(USUAL_MANIFESTS)])
    {
        let paths = match entries(place) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) if error.kind() == ErrorKind::NotADirectory => vec![place.into()],
            paths => paths.with_context(|| format!("cannot read {}", place.display()))?,
        };
        for path in paths.into_iter().filter(|path| path.is_file()) {
            let bytes = file::load(&path)?;
            found.push((path, String::from_utf8_lossy(&bytes).into_owned()));
        }
    }
    Ok(found)
}

fn entries(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn worded<T>(result: anyhow::Result<T>) -> Result<T, String> {
    result.map_err(|error| format!("{error:#}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sees_through_links_to_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        fs::create_dir(path("pki")).unwrap();
        for name in ["pki/ca.crt", "pki/ca.key", "copy.crt"] {
            fs::write(path(name), "").unwrap();
        }
        let look = |name| CaFile::at(&path(name), Some(&path("pki/ca.crt"))).unwrap();
        assert!(!look("pki/ca.crt").linked && !look("copy.crt").is_kubelets);

        std::os::unix::fs::symlink("pki/ca.crt", path("soft.crt")).unwrap();
        let soft = look("soft.crt");
        assert!(soft.linked && soft.is_kubelets && soft.neighbours.iter().any(|it| it.ends_with("ca.key")));
        fs::hard_link(path("pki/ca.crt"), path("hard.crt")).unwrap();
        assert!(look("pki/ca.crt").linked && look("hard.crt").is_kubelets);
    }
}
