//! Which sockets are provably the kubelet's connections to a runtime. No other is ever destroyed.

use std::collections::HashSet;
use std::net::SocketAddr;

use anyhow::{Context, ensure};

use crate::audit::sockets::table::{RuntimeLeg, SocketTable, accepts};
use crate::host::kubelet;
use crate::host::process::Process;
use crate::host::sock_diag::SocketInfo;

const ROOT_CGROUP: u64 = 1;
const UNPROVEN: &str = "nothing proves which sockets are the kubelet's: that takes hostPID and SYS_PTRACE, or a \
                        cgroup v2 group that holds the kubelet and neither the runtime nor hangup";

/// The inodes of a process's sockets.
type Held = HashSet<u32>;

pub struct KubeletSockets<'a> {
    listener: &'a SocketInfo,
    /// `None` if the kubelet's process is not in view. The cgroup of its listener is then the proof.
    held: Option<Held>,
}

impl<'a> KubeletSockets<'a> {
    /// `None` if nothing listens at `address`.
    pub fn find(table: &'a SocketTable, address: SocketAddr, ours: &Held) -> anyhow::Result<Option<Self>> {
        let Some(listener) = table.listeners(address.port()).find(|it| accepts(it, address)) else {
            return Ok(None);
        };
        let held = kubelet::holder([listener]).map(Process::sockets).transpose();
        let kubelet = Self { listener, held: held.context("cannot read the kubelet's sockets")? };
        ensure!(kubelet.is_set_apart(table, ours), UNPROVEN);
        Ok(Some(kubelet))
    }

    /// The kubelet's sockets that are blocked towards a runtime, and that no connected client can own.
    pub fn stranded(&self, table: &'a SocketTable, ours: &Held) -> Vec<RuntimeLeg<'a>> {
        let mut legs = table.legs();
        // k3s runs the apiserver in the kubelet's process, so that process also dials itself and hangup.
        legs.retain(|leg| {
            let to_a_runtime = !self.holds(leg.listener) && !ours.contains(&leg.listener.inode);
            self.holds(leg.near) && self.is_inward(leg) && to_a_runtime
        });
        let clients = table.clients(self.listener.local.port(), &legs, |socket| self.holds(socket));
        legs.retain(|leg| clients.is_stranded(leg));
        legs
    }

    fn holds(&self, socket: &SocketInfo) -> bool {
        match &self.held {
            Some(held) => held.contains(&socket.inode),
            None => (socket.uid, socket.cgroup) == (self.listener.uid, self.listener.cgroup),
        }
    }

    fn is_inward(&self, leg: &RuntimeLeg<'_>) -> bool {
        leg.near.remote.ip().is_loopback() && leg.near.remote.port() != self.listener.local.port()
    }

    /// That the runtime shares the kubelet's cgroup shows only once a socket between them is blocked.
    fn is_set_apart(&self, table: &SocketTable, ours: &Held) -> bool {
        let within = |leg: &RuntimeLeg<'_>| {
            leg.is_stuck() && self.is_inward(leg) && self.holds(leg.near) && self.holds(leg.listener)
        };
        self.held.is_some()
            || (self.listener.cgroup > Some(ROOT_CGROUP)
                && !table.sockets().any(|socket| ours.contains(&socket.inode) && self.holds(socket))
                && !table.legs().iter().any(within))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::sockets::scene::{KUBELET_CGROUP, KUBELET_PORT, SocketScene};

    const LISTENER: u32 = KUBELET_PORT as u32;

    /// How many sockets are stranded, or `None` without proof.
    fn stranded(scene: &SocketScene, held: Option<&[u32]>, ours: &[u32]) -> Option<usize> {
        let (table, ours) = (scene.table(), ours.iter().copied().collect());
        let held = held.map(|held| held.iter().copied().collect());
        let kubelet = KubeletSockets { listener: &scene.listeners[0], held };
        kubelet.is_set_apart(&table, &ours).then(|| kubelet.stranded(&table, &ours).len())
    }

    #[test]
    fn a_cgroup_is_proof_only_if_it_holds_the_kubelet_and_neither_the_runtime_nor_hangup() {
        for (socket, runtime, expected) in [(0, 1, Some(1)), (0, 0, None), (2, 1, Some(0))] {
            let mut scene = SocketScene::departed();
            scene.sessions[0].near.cgroup = Some(KUBELET_CGROUP + socket);
            scene.listeners[1].cgroup = Some(KUBELET_CGROUP + runtime);
            assert_eq!(stranded(&scene, None, &[]), expected);
        }
        assert_eq!(stranded(&SocketScene::departed(), None, &[1]), None);
        for cgroup in [None, Some(ROOT_CGROUP)] {
            let mut scene = SocketScene::departed();
            (scene.listeners[0].cgroup, scene.sessions[0].near.cgroup) = (cgroup, cgroup);
            assert_eq!(stranded(&scene, None, &[]), None);
        }
    }

    #[test]
    fn a_kubelet_in_view_must_hold_the_socket_and_neither_it_nor_hangup_the_other_end() {
        let scene = SocketScene::departed();
        let server = scene.listeners[1].inode;
        assert_eq!(stranded(&scene, Some(&[LISTENER, 1]), &[]), Some(1));
        assert_eq!(stranded(&scene, Some(&[LISTENER]), &[]), Some(0));
        assert_eq!(stranded(&scene, Some(&[LISTENER, 1, server]), &[]), Some(0));
        assert_eq!(stranded(&scene, Some(&[LISTENER, 1]), &[server]), Some(0));
    }

    #[test]
    fn a_client_of_the_kubelet_protects_a_socket_and_one_that_was_redirected_to_hangup_does_not() {
        let mut scene = SocketScene::default();
        scene.blocked(0);
        assert_eq!(stranded(&scene, None, &[]), Some(0));
        scene.sessions[0].client.as_mut().unwrap().cgroup = Some(KUBELET_CGROUP + 2);
        assert_eq!(stranded(&scene, None, &[]), Some(1));
    }
}
