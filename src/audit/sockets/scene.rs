//! Socket tables for tests, with counters like those of a real kubelet and containerd.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::table::Table;
use crate::host::sock_diag::{Handle, Socket, State};

pub const KUBELET_PORT: u16 = 10250;
pub const KUBELET_CGROUP: u64 = 70;
const RUNTIME_PORT: u16 = 43715;

pub struct Scene {
    pub start: Instant,
    pub sessions: Vec<Session>,
    pub listeners: [Socket; 2],
}

/// Its leg's cookie and inode are its number, which counts from 1.
pub struct Session {
    pub near: Socket,
    pub far: Socket,
    pub client: Option<Socket>,
    pub proxy: Option<Socket>,
}

impl Default for Scene {
    fn default() -> Self {
        let start = Instant::now();
        let listener = |port| Socket { state: State::Listening, ..socket(port, 0, start) };
        let runtime = Socket { cgroup: Some(KUBELET_CGROUP + 1), ..listener(RUNTIME_PORT) };
        Self { start, sessions: Vec::new(), listeners: [listener(KUBELET_PORT), runtime] }
    }
}

impl Scene {
    /// Adds a session that began at this second, and whose process reads nothing.
    pub fn blocked(&mut self, second: u64) -> &mut Session {
        let number = self.sessions.len() as u16 + 1;
        let at = self.start + Duration::from_secs(second);
        self.sessions.push(Session {
            near: Socket {
                written: 6 << 20,
                unsent: 3 << 20,
                received: 210,
                ..socket(number, RUNTIME_PORT, at)
            },
            far: Socket { received: 3 << 20, unread: 1 << 20, ..socket(RUNTIME_PORT, number, at) },
            client: Some(Socket {
                written: 2500,
                received: 9 << 20,
                unread: 2 << 20,
                ..socket(KUBELET_PORT, 1000 + number, at)
            }),
            proxy: None,
        });
        self.sessions.last_mut().unwrap()
    }

    pub fn table(&self) -> Table {
        let sessions = (self.sessions.iter()).flat_map(|session| {
            [Some(&session.near), Some(&session.far), session.client.as_ref(), session.proxy.as_ref()]
        });
        Table::new(self.listeners.iter().chain(sessions.flatten()).cloned().collect())
    }
}

impl Session {
    /// Puts the client's own end on this node, and returns it.
    pub fn proxied(&mut self) -> &mut Socket {
        let client = self.client.as_ref().unwrap();
        self.proxy.insert(socket(client.remote.port(), KUBELET_PORT, client.last_sent))
    }
}

pub fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

fn socket(local: u16, remote: u16, at: Instant) -> Socket {
    Socket {
        handle: Handle::with_cookie(local.into()),
        local: loopback(local),
        remote: loopback(remote),
        state: State::Established,
        inode: local.into(),
        uid: 0,
        cgroup: Some(KUBELET_CGROUP),
        written: 0,
        unsent: 0,
        received: 0,
        unread: 0,
        last_sent: at,
        last_received: at,
        was_held_up: false,
    }
}
