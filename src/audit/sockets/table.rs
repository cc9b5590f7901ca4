//! Which of the kubelet's connections to the runtime can still belong to a client.
//!
//! ```text
//! apiserver or hangup --client--> kubelet --leg--> runtime
//! ```
//!
//! Nothing in the kernel ties a client to its leg, so we reason by elimination. A client may own a
//! leg unless its counters rule that out, and only a leg that no client may own is stranded.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::host::sock_diag::{SocketInfo, TcpState};

/// The kubelet adds a request head, and frames of its own where it translates WebSocket.
const ADDED_INPUT: u64 = 256 << 10;
/// Bounds on TLS overhead: the factor by which one-byte records grow the output, and the size of a handshake.
const OUTPUT_FACTOR: u64 = 100;
const ADDED_OUTPUT: u64 = 1 << 20;
/// The kubelet passes on the runtime's output at once. This close in time, two sockets look like a pair,
const TOGETHER: Duration = Duration::from_millis(100);
/// and this far apart they do not.
const APART: Duration = Duration::from_secs(2);

pub struct SocketTable {
    sockets: Vec<SocketInfo>,
    by_ends: HashMap<(SocketAddr, SocketAddr), usize>,
}

/// A connection between two processes of this node, from the side that dialled.
#[derive(Clone, Copy)]
pub struct RuntimeLeg<'a> {
    pub near: &'a SocketInfo,
    pub far: &'a SocketInfo,
    pub listener: &'a SocketInfo,
}

/// The connections to the kubelet whose client has not closed.
pub struct Clients<'a>(Vec<KubeletClient<'a>>);

struct KubeletClient<'a> {
    socket: &'a SocketInfo,
    /// Some leg last heard from the runtime just as the kubelet last wrote to this client.
    paired: bool,
}

impl SocketTable {
    pub fn new(sockets: Vec<SocketInfo>) -> Self {
        let by_ends =
            sockets.iter().enumerate().map(|(index, socket)| ((socket.local, socket.remote), index));
        Self { by_ends: by_ends.collect(), sockets }
    }

    pub fn get(&self, local: SocketAddr, remote: SocketAddr) -> Option<&SocketInfo> {
        self.by_ends.get(&(local, remote)).map(|index| &self.sockets[*index])
    }

    pub fn sockets(&self) -> impl Iterator<Item = &SocketInfo> {
        self.sockets.iter()
    }

    pub fn listeners(&self, port: u16) -> impl Iterator<Item = &SocketInfo> {
        self.in_state(TcpState::Listening).filter(move |socket| socket.local.port() == port)
    }

    pub fn legs(&self) -> Vec<RuntimeLeg<'_>> {
        let listeners: Vec<_> = self.in_state(TcpState::Listening).collect();
        let legs = self.in_state(TcpState::Established).filter(|near| near.inode != 0).filter_map(|near| {
            let far = self.get(near.remote, near.local)?;
            let listener = listeners.iter().find(|listener| accepts(listener, near.remote))?;
            Some(RuntimeLeg { near, far, listener })
        });
        legs.collect()
    }

    /// `legs` must hold all of the kubelet's legs, stuck or not. `may_hold` tells the kubelet's sockets
    /// from those of a redirecting hangup, whose clients' sockets have the kubelet's port too.
    pub fn clients(
        &self,
        kubelet_port: u16,
        legs: &[RuntimeLeg<'_>],
        may_hold: impl Fn(&SocketInfo) -> bool,
    ) -> Clients<'_> {
        let mut legs = legs.to_vec();
        legs.sort_by_key(|leg| leg.near.last_received);
        let inbound = (self.sockets.iter())
            .filter(|socket| socket.local.port() == kubelet_port && socket.state != TcpState::Listening);
        let clients = inbound.filter(|socket| may_hold(socket) && self.is_connected(socket)).map(|socket| {
            let first = legs.partition_point(|leg| leg.near.last_received + TOGETHER < socket.last_sent);
            let mut together =
                legs[first..].iter().take_while(|leg| leg.near.last_received <= socket.last_sent + TOGETHER);
            KubeletClient { socket, paired: together.any(|leg| carried_enough(socket, leg.near)) }
        });
        Clients(clients.collect())
    }

    /// A FIN cannot pass unread input, so for a client on this node we look at its own end.
    fn is_connected(&self, socket: &SocketInfo) -> bool {
        match self.get(socket.remote, socket.local) {
            Some(theirs) => theirs.inode != 0,
            None => socket.state == TcpState::Established,
        }
    }

    fn in_state(&self, state: TcpState) -> impl Iterator<Item = &SocketInfo> {
        self.sockets.iter().filter(move |socket| socket.state == state)
    }
}

impl RuntimeLeg<'_> {
    pub fn is_stuck(&self) -> bool {
        self.near.unsent > 0
    }

    /// Moves whenever the runtime reads or writes, even while TCP's window stays shut.
    pub fn progress(&self) -> u64 {
        self.far.consumed() + self.near.received
    }

    pub fn last_moved(&self) -> Instant {
        self.near.last_sent.max(self.near.last_received)
    }
}

impl<'a> Clients<'a> {
    pub fn is_stranded(&self, leg: &RuntimeLeg<'_>) -> bool {
        leg.is_stuck() && self.possible_owners(leg).next().is_none()
    }

    pub fn possible_owners(&self, leg: &RuntimeLeg<'_>) -> impl Iterator<Item = &'a SocketInfo> {
        self.0.iter().filter(|client| client.may_own(leg.near)).map(|client| client.socket)
    }
}

impl KubeletClient<'_> {
    fn may_own(&self, leg: &SocketInfo) -> bool {
        let client = self.socket;
        let later = client.last_sent > leg.last_received + APART;
        let earlier = client.last_sent + APART < leg.last_received;
        // Such as the connection of a metrics scraper, which in time outgrows any session.
        let answers_requests =
            later && client.unread == 0 && client.written > leg.received * OUTPUT_FACTOR + ADDED_OUTPUT;
        // Timing says nothing once output has queued on either socket.
        let prompt = !client.was_held_up && client.unsent == 0 && leg.unread == 0;
        let pairs_with_another = self.paired && prompt && (later || earlier);
        carried_enough(client, leg) && !answers_requests && !pairs_with_another
    }
}

pub fn accepts(listener: &SocketInfo, address: SocketAddr) -> bool {
    let ip = listener.local.ip();
    listener.local.port() == address.port() && (ip.is_unspecified() || ip == address.ip())
}

/// Every byte that the kubelet wrote to a leg was first read from the client that owns the leg.
fn carried_enough(client: &SocketInfo, leg: &SocketInfo) -> bool {
    client.consumed() + ADDED_INPUT >= leg.written - leg.written / 8
}

#[cfg(test)]
mod tests {
    use super::super::scene::{KUBELET_PORT, SocketScene};
    use super::*;

    /// The sessions, by number, whose leg is stuck and has no possible owner.
    fn stranded(scene: &SocketScene) -> Vec<u16> {
        let table = scene.table();
        let legs: Vec<_> =
            table.legs().into_iter().filter(|leg| leg.near.remote.port() != KUBELET_PORT).collect();
        let clients = table.clients(KUBELET_PORT, &legs, |_| true);
        legs.iter().filter(|leg| clients.is_stranded(leg)).map(|leg| leg.near.local.port()).collect()
    }

    /// Session 1 has lost its client, and session 2 is alive and just as blocked.
    fn dead_and_live(seconds_apart: u64) -> SocketScene {
        let mut scene = SocketScene::departed();
        scene.blocked(seconds_apart);
        scene
    }

    #[test]
    fn an_open_client_protects_its_leg() {
        let mut scene = SocketScene::default();
        scene.blocked(0);
        assert_eq!(stranded(&scene), [0; 0]);
        scene.sessions[0].client.as_mut().unwrap().state = TcpState::Closing;
        assert_eq!(stranded(&scene), [1]);
    }

    #[test]
    fn a_local_client_counts_while_a_process_holds_its_end() {
        let mut scene = SocketScene::default();
        let session = scene.blocked(0);
        let client = session.client.clone().unwrap();
        session.proxy = Some(SocketInfo {
            local: client.remote,
            remote: client.local,
            state: TcpState::Closing,
            ..client
        });
        assert_eq!(stranded(&scene), [0; 0]);
        scene.sessions[0].proxy.as_mut().unwrap().inode = 0;
        assert_eq!(stranded(&scene), [1]);
    }

    #[test]
    fn timing_tells_sessions_apart_only_when_it_is_clear() {
        for (apart, last_sent, was_held_up, expected) in [
            (3, 3, false, &[1][..]),
            (1, 1, false, &[]),
            // A slow reader's last output left late, and by chance just when the other leg last heard anything.
            (30, 0, true, &[]),
            // A client that pairs with no leg may own any.
            (30, 39, false, &[]),
        ] {
            let mut scene = dead_and_live(apart);
            let client = scene.sessions[1].client.as_mut().unwrap();
            (client.last_sent, client.was_held_up) =
                (scene.start + Duration::from_secs(last_sent), was_held_up);
            assert_eq!(stranded(&scene), expected, "{apart} {last_sent}");
        }
    }

    #[test]
    fn small_clients_and_scrapers_protect_nothing() {
        for (received, written) in [(4000, 2500), (90 << 20, 900 << 20)] {
            let mut scene = dead_and_live(60);
            scene.sessions[1].near.unsent = 0;
            let client = scene.sessions[1].client.as_mut().unwrap();
            (client.received, client.unread, client.written, client.was_held_up) =
                (received, 0, written, true);
            assert_eq!(stranded(&scene), [1]);
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_live_session_is_never_stranded(
            sessions in proptest::collection::vec((0..8u64, 0..1900u64, 0..30u64, proptest::bool::ANY), 1..12),
        ) {
            let mut scene = SocketScene::default();
            for (start, delay, overhead, alive) in sessions {
                let session = scene.blocked(start);
                session.client = session.client.take().filter(|_| alive).map(|client| SocketInfo {
                    last_sent: client.last_sent + Duration::from_millis(delay),
                    received: client.received + (overhead << 20),
                    ..client
                });
            }
            for number in stranded(&scene) {
                proptest::prop_assert!(scene.sessions[usize::from(number) - 1].client.is_none());
            }
        }
    }
}
