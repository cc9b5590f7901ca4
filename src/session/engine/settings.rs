//! The operator's deadlines and switches. `None` turns a deadline off.

use std::time::Duration;

use crate::model::{Kind, Target};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How long the client of an exec or attach may take to ask for a stream. A runtime allows 30 s.
    pub upgrade: Option<Duration>,
    /// How long the kubelet or the runtime may take to answer. On a stock node only the caller decides that.
    pub answer: Option<Duration>,
    pub dead_peer: Option<Duration>,
    pub half_close: Option<Duration>,
    pub blind_stall: Option<Duration>,
    pub stall: Option<Duration>,
    pub idle: Idle,
    /// How often a quiet session sends something each way.
    pub keepalive: Option<Duration>,
    /// Report idle and stall deadlines instead of acting on them.
    pub observe: bool,
    /// Begin the status early, so that a client fails if the rest never comes.
    pub require_status: bool,
    /// End WebSocket v5 and the port-forward tunnel here, and speak SPDY to the kubelet.
    pub translate: bool,
    /// Keep a runtime's report of one reset connection from ending a whole port-forward.
    pub withhold_resets: bool,
}

/// A kind of session with no timeout of its own has the general one. Zero turns its timeout off.
#[derive(Clone, Copy, Debug)]
pub struct Idle {
    pub general: Option<Duration>,
    pub tty: Option<Duration>,
    pub exec: Option<Duration>,
    pub attach: Option<Duration>,
    pub port_forward: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        let seconds = |count| Some(Duration::from_secs(count));
        Self {
            upgrade: seconds(30),
            answer: None,
            // Linux stops retransmitting after about 15 minutes, and a stock node waits for that.
            dead_peer: seconds(15 * 60),
            half_close: seconds(30),
            blind_stall: seconds(5 * 60),
            stall: None,
            idle: Idle::all(seconds(4 * 3600)),
            keepalive: seconds(15),
            observe: false,
            require_status: true,
            translate: true,
            withhold_resets: true,
        }
    }
}

impl Idle {
    pub fn all(general: Option<Duration>) -> Self {
        Self { general, tty: None, exec: None, attach: None, port_forward: None }
    }

    /// The timeout, and the flag that it comes from.
    pub(super) fn of(&self, target: &Target) -> (Option<Duration>, &'static str) {
        let (own, flag) = match target.kind {
            Kind::Exec | Kind::Attach if target.tty => (self.tty, "--idle-timeout-tty"),
            Kind::Exec | Kind::Other => (self.exec, "--idle-timeout-exec"),
            Kind::Attach => (self.attach, "--idle-timeout-attach"),
            Kind::PortForward => (self.port_forward, "--idle-timeout-port-forward"),
        };
        if own.is_some() { (own, flag) } else { (self.general, "--idle-timeout") }
    }
}
