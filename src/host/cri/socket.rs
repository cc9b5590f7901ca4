//! Finds the CRI socket that the kubelet uses.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use crate::host::kubelet::{self, Kubelet};

/// The first is the kubelet's default.
const USUAL_SOCKETS: [&str; 3] =
    ["/run/containerd/containerd.sock", "/run/k3s/containerd/containerd.sock", "/run/crio/crio.sock"];

/// A node can have several runtimes, and one that the kubelet does not use would know none of its pods.
pub fn find(port: u16) -> anyhow::Result<PathBuf> {
    let Some(kubelet) = kubelet::listening_on(port).and_then(Kubelet::verify) else {
        return only_socket(Path::new("/"));
    };
    let endpoint =
        kubelet.runtime_endpoint().context("cannot learn the kubelet's runtime; set --runtime-endpoint")?;
    let kubelet = kubelet.process();
    let socket = match &endpoint {
        Some(endpoint) => endpoint.strip_prefix("unix://").unwrap_or(endpoint),
        None if kubelet.name() == "kubelet" => USUAL_SOCKETS[0],
        // k3s and its like configure the kubelet inside their own process.
        None => return only_socket(&kubelet.path("root")),
    };
    // /var/run is a link to /run, which would lead out of the kubelet's root.
    let socket = socket.strip_prefix("/var").filter(|rest| rest.starts_with("/run/")).unwrap_or(socket);
    let theirs = kubelet.sees(socket.as_ref());
    Ok(if theirs.exists() { theirs } else { socket.into() })
}

fn only_socket(root: &Path) -> anyhow::Result<PathBuf> {
    let present = USUAL_SOCKETS.iter().map(|socket| root.join(&socket[1..])).filter(|path| path.exists());
    match &present.collect::<Vec<_>>()[..] {
        [only] => Ok(only.clone()),
        [] => bail!("no runtime socket at {}; set --runtime-endpoint", USUAL_SOCKETS.join(", ")),
        [one, other, ..] => bail!(
            "{} and {} both exist, and no kubelet in view says which it uses; set --runtime-endpoint",
            one.display(),
            other.display()
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn does_not_choose_between_two_runtimes() {
        let root = tempfile::tempdir().unwrap();
        let add = |socket: &str| fs::create_dir_all(root.path().join(&socket[1..])).unwrap();
        add(USUAL_SOCKETS[2]);
        assert!(only_socket(root.path()).unwrap().ends_with("crio.sock"));
        add(USUAL_SOCKETS[0]);
        assert!(only_socket(root.path()).unwrap_err().to_string().contains("both exist"));
    }
}
