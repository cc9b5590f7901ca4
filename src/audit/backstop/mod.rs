//! The periodic sweep that destroys the sockets that are certainly stranded in the kubelet.
//!
//! Only a session that the kubelet relayed can leave one. A socket is destroyed when it is provably the
//! kubelet's ([`proof`]), and for a whole timeout has had no possible client and no reader ([`suspects`]).

mod proof;
mod suspects;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::sockets::table::SocketTable;
use crate::host::process::Process;
use crate::host::sock_diag;
use crate::telemetry::catalog::{self, BACKSTOP_OUTCOMES, BACKSTOP_WATCHED};
use proof::KubeletSockets;
use suspects::Suspects;

/// The least and the most time between sweeps.
const INTERVAL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

pub struct Backstop {
    kubelet: SocketAddr,
    interval: Duration,
    observe: bool,
    suspects: Suspects,
}

impl Backstop {
    pub fn new(kubelet: SocketAddr, timeout: Duration, observe: bool) -> Self {
        catalog::BACKSTOP.iter().for_each(|family| family.register());
        let interval = (timeout / 4).clamp(INTERVAL.0, INTERVAL.1);
        Self { kubelet, interval, observe, suspects: Suspects::new(timeout) }
    }

    /// After each sweep, `tell` hears why stranded sockets would stay, if they would.
    pub fn run(mut self, tell: impl Fn(Option<String>)) -> ! {
        let (refusal, mut logged) = (sock_diag::can_destroy().err().map(|error| error.to_string()), None);
        loop {
            let obstacle = self.sweep().err().map(|error| format!("{error:#}")).or_else(|| refusal.clone());
            if obstacle.is_some() && obstacle != logged {
                tracing::warn!(why = obstacle, "the backstop cannot free the kubelet's stranded sockets");
                logged.clone_from(&obstacle);
            }
            tell(obstacle);
            std::thread::sleep(self.interval);
        }
    }

    /// A sweep that cannot see leaves the suspects and the gauge as they were.
    fn sweep(&mut self) -> anyhow::Result<()> {
        let table = SocketTable::new(sock_diag::dump().context("cannot list sockets")?);
        let ours = Process::ours().sockets().context("cannot read hangup's own sockets")?;
        // A kubelet that is down holds no socket, and readiness already reports it.
        let kubelet = KubeletSockets::find(&table, self.kubelet, &ours)?;
        let stranded = kubelet.map(|kubelet| kubelet.stranded(&table, &ours)).unwrap_or_default();
        let (overdue, cleared) = self.suspects.review(&stranded, Instant::now());
        BACKSTOP_OUTCOMES.counter(["clear"]).increment(cleared as u64);
        for leg in overdue {
            let socket = format!("{} -> {}", leg.near.local, leg.near.remote);
            let outcome = match (!self.observe).then(|| sock_diag::destroy(&leg.near.handle)) {
                None => "observed",
                Some(Ok(true)) => "destroyed",
                Some(Ok(false)) => "clear",
                Some(Err(_)) => "denied",
            };
            tracing::info!(socket, outcome, "a socket was stranded in the kubelet");
            BACKSTOP_OUTCOMES.counter([outcome]).increment(1);
        }
        BACKSTOP_WATCHED.gauge(["watching"]).set(stranded.len() as f64);
        Ok(())
    }
}
