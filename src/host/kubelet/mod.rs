//! Finds the running kubelet.
//!
//! Any process can call itself `kubelet` or listen on a free port. hangup writes to the files that a
//! kubelet names, and runs its program and its kubeconfig's exec plugins as root. So a command line is
//! read only through a [`Kubelet`], which only [`Kubelet::verify`] makes.

pub mod config_file;
mod invocation;
pub mod settings;

use std::fs;

use super::mounts;
use super::process::Process;
use super::sock_diag::{self, SocketInfo, TcpState};
pub use invocation::Invocation;

/// Where a kubelet listens unless it is told otherwise.
pub const DEFAULT_PORT: u16 = 10250;

/// A kubelet whose process is root's, and outside any container.
pub struct Kubelet {
    process: Process,
    invocation: Invocation,
}

impl Kubelet {
    /// Reads only those parts of `/proc` that a pod with no capability can read.
    pub fn verify(process: Process) -> Option<Self> {
        let genuine = process.is_roots() && mounts::root(process.0)? == mounts::root(1)?;
        // A pod may not read this link. systemd starts a service in the root.
        let directory = fs::read_link(process.path("cwd")).unwrap_or("/".into());
        genuine
            .then(|| Self { process, invocation: Invocation { arguments: process.arguments(), directory } })
    }

    /// The kubelets that run as a program of their own, whether or not they listen yet.
    pub fn standalone() -> Vec<Self> {
        let is_named = |process: &Process| process.name() == "kubelet";
        // A child bears the kubelet's name until it has started its own program.
        let named =
            Process::all().filter(is_named).filter(|process| process.parent().filter(is_named).is_none());
        named.filter_map(Self::verify).filter(|kubelet| kubelet.invocation.serves()).collect()
    }

    pub fn process(&self) -> Process {
        self.process
    }

    pub fn invocation(&self) -> &Invocation {
        &self.invocation
    }
}

/// The [`holder`] of the sockets that listen on `port`.
pub fn listening_on(port: u16) -> Option<Process> {
    let sockets = sock_diag::dump().ok()?;
    holder(sockets.iter().filter(|socket| socket.state == TcpState::Listening && socket.local.port() == port))
}

/// The process of root's that holds one of these listeners, if root also opened that listener.
///
/// The process may be in a container, so only the kernel's account of its sockets and mounts can be trusted.
/// A hangup may share the kubelet's port on another address, and k3s runs the kubelet under its own name.
pub fn holder<'a>(listeners: impl IntoIterator<Item = &'a SocketInfo>) -> Option<Process> {
    let inodes: Vec<_> =
        listeners.into_iter().filter(|socket| socket.uid == 0).map(|socket| socket.inode).collect();
    if inodes.is_empty() {
        return None;
    }
    let ours = Process::ours().name();
    let mut candidates: Vec<_> = Process::all().filter(|process| process.name() != ours).collect();
    candidates.sort_by_cached_key(|process| process.name() != "kubelet");
    candidates.into_iter().find(|process| {
        process.sockets().is_ok_and(|held| inodes.iter().any(|inode| held.contains(inode)))
            && process.is_roots()
    })
}
