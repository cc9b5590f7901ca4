//! The periodic sweep that destroys the sockets that are certainly stranded in the kubelet.
//!
//! Only a session that the kubelet relayed can leave one. A socket is destroyed when it is provably the
//! kubelet's ([`proof`]), and for a whole timeout has had no possible client and no reader ([`suspects`]).

mod proof;
mod suspects;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::sockets::table::Table;
use crate::host::process::Process;
use crate::host::sock_diag;
use crate::model::labels;
use crate::telemetry::{Family, Metric};
use proof::Kubelet;
use suspects::Suspects;

/// The least and the most time between sweeps.
const INTERVAL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

static VERDICTS: Metric<1> = Metric::new_counter(
    "hangup_node_backstop_total",
    [("outcome", Verdict::LABELS)],
    "The kubelet's blocked sockets that had no client, by what became of them.",
);
static WATCHED: Metric<1> = Metric::new_gauge(
    "hangup_node_backstop_sessions",
    [("state", &["watching"])],
    "The kubelet's blocked sockets that have no client.",
);

labels! {
    Verdict {
        /// It turned out not to be stranded, or the kubelet let go by itself.
        Clear = "clear",
        Destroyed = "destroyed",
        Denied = "denied",
        /// It would have been destroyed.
        Observed = "observed",
    }
}

pub struct Backstop {
    kubelet: SocketAddr,
    interval: Duration,
    observe: bool,
    suspects: Suspects,
}

impl Backstop {
    pub fn new(kubelet: SocketAddr, timeout: Duration, observe: bool) -> Self {
        VERDICTS.register();
        WATCHED.register();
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
        let table = Table::new(sock_diag::dump().context("cannot list sockets")?);
        let ours = Process::ours().sockets().context("cannot read hangup's own sockets")?;
        // A kubelet that is down holds no socket, and readiness already reports it.
        let kubelet = Kubelet::find(&table, self.kubelet, &ours)?;
        let stranded = kubelet.map(|kubelet| kubelet.stranded(&table, &ours)).unwrap_or_default();
        let review = self.suspects.review(&stranded, Instant::now());
        VERDICTS.counter([Verdict::Clear.label()]).increment(review.cleared as u64);
        for leg in review.overdue {
            let socket = format!("{} -> {}", leg.near.local, leg.near.remote);
            let verdict = match (!self.observe).then(|| sock_diag::destroy(&leg.near.handle)) {
                None => Verdict::Observed,
                Some(Ok(true)) => Verdict::Destroyed,
                Some(Ok(false)) => Verdict::Clear,
                Some(Err(_)) => Verdict::Denied,
            };
            tracing::info!(socket, outcome = verdict.label(), "a socket was stranded in the kubelet");
            VERDICTS.counter([verdict.label()]).increment(1);
        }
        WATCHED.gauge(["watching"]).set(stranded.len() as f64);
        Ok(())
    }
}
