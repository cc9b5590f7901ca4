//! Which sockets are provably the kubelet's connections to a runtime. No other is ever destroyed.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::node::diag::Socket;
use crate::node::host::process::Process;
use crate::node::sockets::table::{Leg, Table, accepts};

/// Looking for the kubelet reads all of `/proc`, so the result is kept this long.
const REMEMBER: Duration = Duration::from_secs(60);
const ROOT_CGROUP: u64 = 1;

#[derive(Default)]
pub struct Prover(Option<Memory>);

#[derive(Clone, Copy)]
struct Memory {
    /// `None` if the kubelet's process is not in view.
    process: Option<Process>,
    listener_inode: u32,
    in_own_cgroup: bool,
    until: Instant,
}

/// The sockets of one list that may be the kubelet's, by cookie.
pub struct Candidates<'a> {
    pub legs: HashMap<u64, Leg<'a>>,
    pub kubelet: Kubelet,
    held: OnceCell<HashSet<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kubelet {
    /// It does not listen in our network namespace.
    Unseen,
    /// Only its listener shows, so its cgroup has to do as proof.
    Listener,
    Process(Process),
}

impl Prover {
    /// Whether no list of sockets could prove anything, which saves making one.
    pub fn is_hopeless(&self, now: Instant) -> bool {
        self.0.is_some_and(|memory| now < memory.until && memory.process.is_none() && !memory.in_own_cgroup)
    }

    pub fn candidates<'a>(&mut self, table: &'a Table, kubelet: SocketAddr, now: Instant) -> Candidates<'a> {
        let listener = table.listeners(kubelet.port()).find(|listener| accepts(listener, kubelet));
        let Some(listener) = listener else {
            return Candidates { legs: HashMap::new(), kubelet: Kubelet::Unseen, held: OnceCell::new() };
        };
        self.0.take_if(|memory| memory.listener_inode != listener.inode || now >= memory.until);
        let Memory { process, .. } = *self.0.get_or_insert_with(|| Memory {
            process: Process::kubelet(&[listener.inode]),
            listener_inode: listener.inode,
            in_own_cgroup: listener.cgroup > Some(ROOT_CGROUP),
            until: now + REMEMBER,
        });
        Candidates::new(table, listener, process)
    }
}

impl<'a> Candidates<'a> {
    fn new(table: &'a Table, listener: &Socket, process: Option<Process>) -> Self {
        let may_be_kubelets = |leg: &Leg<'_>| {
            let to_a_runtime =
                leg.near.remote.ip().is_loopback() && leg.near.remote.port() != listener.local.port();
            // A cgroup is proof only if it sets the kubelet apart from the runtime.
            let apart =
                leg.near.cgroup.is_some_and(|id| id > ROOT_CGROUP) && leg.near.cgroup != leg.listener.cgroup;
            let with_the_listener = (leg.near.uid, leg.near.cgroup) == (listener.uid, listener.cgroup);
            to_a_runtime && (process.is_some() || (apart && with_the_listener))
        };
        let legs =
            table.legs().into_iter().filter(may_be_kubelets).map(|leg| (leg.near.handle.cookie(), leg));
        Self {
            legs: legs.collect(),
            kubelet: process.map_or(Kubelet::Listener, Kubelet::Process),
            held: OnceCell::new(),
        }
    }

    /// Reads the kubelet's descriptors on the first call, since most lists need no proof.
    pub fn is_kubelets(&self, cookie: u64) -> bool {
        self.legs.get(&cookie).is_some_and(|leg| match self.kubelet {
            Kubelet::Process(process) => {
                self.held.get_or_init(|| process.sockets().unwrap_or_default()).contains(&leg.near.inode)
            }
            Kubelet::Listener | Kubelet::Unseen => true,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::sockets::scene::{KUBELET_CGROUP, Scene};

    fn proven(scene: &Scene, process: Option<Process>) -> bool {
        Candidates::new(&scene.table(), &scene.listeners[0], process).is_kubelets(1)
    }

    #[test]
    fn a_cgroup_is_proof_only_if_it_holds_the_kubelet_and_not_the_runtime() {
        for (socket, runtime, expected) in [(0, 1, true), (0, 0, false), (2, 1, false)] {
            let mut scene = Scene::default();
            scene.blocked(0).near.cgroup = Some(KUBELET_CGROUP + socket);
            scene.listeners[1].cgroup = Some(KUBELET_CGROUP + runtime);
            assert_eq!(proven(&scene, None), expected);
        }
    }

    #[test]
    fn a_kubelet_in_view_must_hold_the_socket() {
        let held = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut scene = Scene::default();
        scene.blocked(0);
        assert!(!proven(&scene, Some(Process::ours())));
        scene.sessions[0].near.inode = rustix::fs::fstat(&held).unwrap().st_ino as u32;
        assert!(proven(&scene, Some(Process::ours())));
    }
}
