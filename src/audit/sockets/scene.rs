//! Socket tables for tests, with counters like those of a real kubelet and containerd.

use std::time::{Duration, Instant};

use super::table::SocketTable;
use crate::host::sock_diag::{SocketCookie, SocketInfo, TcpState};

pub const KUBELET_PORT: u16 = 10250;
pub const KUBELET_CGROUP: u64 = 70;
const RUNTIME_PORT: u16 = 43715;

pub struct SocketScene {
    pub start: Instant,
    pub sessions: Vec<SceneSession>,
    pub listeners: [SocketInfo; 2],
}

/// Sessions are numbered from 1, and the number is both the cookie and the inode of the session's leg.
pub struct SceneSession {
    pub near: SocketInfo,
    pub far: SocketInfo,
    pub client: Option<SocketInfo>,
    pub proxy: Option<SocketInfo>,
}

impl Default for SocketScene {
    fn default() -> Self {
        let start = Instant::now();
        let listener = |port| SocketInfo { state: TcpState::Listening, ..socket(port, 0, start) };
        let runtime = SocketInfo { cgroup: Some(KUBELET_CGROUP + 1), ..listener(RUNTIME_PORT) };
        Self { start, sessions: Vec::new(), listeners: [listener(KUBELET_PORT), runtime] }
    }
}

impl SocketScene {
    /// One blocked session, whose client has gone.
    pub fn departed() -> Self {
        let mut scene = Self::default();
        scene.blocked(0).client = None;
        scene
    }

    /// Adds a session that began at this second, and whose process reads nothing.
    pub fn blocked(&mut self, second: u64) -> &mut SceneSession {
        let number = self.sessions.len() as u16 + 1;
        let at = self.start + Duration::from_secs(second);
        self.sessions.push(SceneSession {
            near: SocketInfo {
                written: 6 << 20,
                unsent: 3 << 20,
                received: 210,
                ..socket(number, RUNTIME_PORT, at)
            },
            far: SocketInfo { received: 3 << 20, unread: 1 << 20, ..socket(RUNTIME_PORT, number, at) },
            client: Some(SocketInfo {
                written: 2500,
                received: 9 << 20,
                unread: 2 << 20,
                ..socket(KUBELET_PORT, 1000 + number, at)
            }),
            proxy: None,
        });
        self.sessions.last_mut().unwrap()
    }

    pub fn table(&self) -> SocketTable {
        let sessions = (self.sessions.iter()).flat_map(|session| {
            [Some(&session.near), Some(&session.far), session.client.as_ref(), session.proxy.as_ref()]
        });
        SocketTable::new(self.listeners.iter().chain(sessions.flatten()).cloned().collect())
    }
}

fn socket(local: u16, remote: u16, at: Instant) -> SocketInfo {
    SocketInfo {
        handle: SocketCookie::with_cookie(local.into()),
        local: ([127, 0, 0, 1], local).into(),
        remote: ([127, 0, 0, 1], remote).into(),
        state: TcpState::Established,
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
