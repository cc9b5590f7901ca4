//! The state that one connection shares with its requests, and the deadlines that are judged from it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

use super::capacity::CapacitySlot;
use super::{KUBELET_TIMEOUT, Proxy, UNWANTED_HANDSHAKE};
use crate::identity::Presented;
use crate::model::lock;
use crate::net::Socket;
use crate::session::{Opened, SocketLeg};

/// The kubelet's own limit on a connection with no request.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

/// What a connection's requests share.
pub struct Client {
    pub peer: SocketAddr,
    pub presented: Presented,
    pub slot: CapacitySlot,
    pub multiplexed: bool,
    pub header_bytes: usize,
    pub socket: Socket,
    pub activity: Mutex<ConnectionActivity>,
    pub accepted: Mutex<Option<Box<Accepted>>>,
    /// Held by each followed log that has been cut, and whose last line the client does not take.
    pub unread_logs: Arc<()>,
}

/// A session whose upstream has answered 101. The session starts once our 101 is written to the client.
pub struct Accepted {
    pub client: OnUpgrade,
    pub upstream: SocketLeg,
    pub session: Opened,
}

pub struct ConnectionActivity {
    in_flight: usize,
    served: bool,
    idle_since: Instant,
    /// More bytes than this, with no request in flight, are the start of a head.
    received_when_idle: u64,
    head_since: Option<Instant>,
}

/// A request, until its response has been sent or abandoned.
pub struct InFlight(Arc<Client>);

/// Why a connection is being ended.
#[derive(Clone, Copy)]
pub enum Disconnect {
    /// Close after the requests in flight, with a GOAWAY on HTTP/2.
    Retire,
    /// Close at once, with a RST. The label is for the count of connection errors.
    Drop(&'static str),
}

impl ConnectionActivity {
    /// The deadline for the first request's head counts from `started`.
    pub fn since(started: Instant) -> Self {
        Self {
            in_flight: 0,
            served: false,
            idle_since: started,
            received_when_idle: 0,
            head_since: Some(started),
        }
    }

    /// As in Go's server, the wait for the rest of an HTTP/1.1 head, or for the first one, is not idleness.
    fn idle_for(&self, multiplexed: bool) -> Duration {
        if self.head_since.is_some() && !multiplexed { Duration::ZERO } else { self.idle_since.elapsed() }
    }
}

impl Client {
    pub fn begin_request(self: &Arc<Self>) -> InFlight {
        let mut activity = lock(&self.activity);
        activity.in_flight += 1;
        (activity.served, activity.head_since) = (true, None);
        InFlight(self.clone())
    }

    pub fn accept(&self, accepted: Accepted) {
        *lock(&self.accepted) = Some(Box::new(accepted));
    }

    pub fn take_accepted(&self) -> Option<Box<Accepted>> {
        lock(&self.accepted).take()
    }

    /// Whether the connection should end now, and how.
    pub fn judge(&self, proxy: &Proxy) -> Option<Disconnect> {
        let health = self.socket.health().unwrap_or_default();
        if proxy.settings.dead_peer.is_some_and(|timeout| health.is_dead(timeout)) {
            return Some(Disconnect::Drop("dead_peer"));
        }
        let mut activity = lock(&self.activity);
        let unread_logs = Arc::strong_count(&self.unread_logs) - 1;
        if proxy.draining.is_cancelled() && (1..=unread_logs).contains(&activity.in_flight) {
            return Some(Disconnect::Drop("http"));
        }
        // HTTP/2 has traffic between requests, and a response that is still being read is not idleness.
        if activity.in_flight > 0 || health.unsent > 0 {
            activity.idle_since = Instant::now();
        } else if !self.multiplexed && self.socket.received() > activity.received_when_idle {
            activity.head_since.get_or_insert_with(Instant::now);
        }
        let unwanted = proxy.sends_clients_away();
        let head_timeout =
            [proxy.handshake_timeout, unwanted.then_some(UNWANTED_HANDSHAKE)].into_iter().flatten().min();
        if activity.head_since.zip(head_timeout).is_some_and(|(since, timeout)| since.elapsed() >= timeout) {
            return Some(Disconnect::Drop("handshake_timeout"));
        }
        let idle = activity.idle_for(self.multiplexed);
        // An HTTP/2 client can ignore our GOAWAY. But it may also have paused with the end of a response still in
        // h2's buffer, where we cannot see it.
        if idle >= if self.slot.is_proven() { KUBELET_TIMEOUT } else { IDLE_TIMEOUT * 2 } {
            return Some(Disconnect::Drop("http"));
        }
        // Retiring an HTTP/1.1 connection would lose a request on its way, or spoil the headers of a 101.
        let between_requests =
            activity.in_flight == 0 && activity.head_since.is_none() && lock(&self.accepted).is_none();
        (idle >= IDLE_TIMEOUT || (unwanted && activity.served && (self.multiplexed || between_requests)))
            .then_some(Disconnect::Retire)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut activity = lock(&self.0.activity);
        activity.in_flight -= 1;
        activity.idle_since = Instant::now();
        activity.received_when_idle = self.0.socket.received();
    }
}
