//! Frees the kubelet after a session that pacing could not guard.

mod watch;

use std::time::{Duration, Instant};

use tokio::sync::mpsc::Receiver;
use tokio::sync::mpsc::error::TryRecvError;

use super::host::process::Process;
use super::sockets::table::Table;
use super::sockets::{self, diag};
use crate::model::{Unguarded, labels};
use crate::telemetry::{Family, Metric};
use watch::{Holders, Step, Watch};

/// How often we look at the sockets, while there is a session to watch.
const POLL: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));
/// How often we empty the channel meanwhile.
const COLLECT: Duration = Duration::from_millis(100);

static VERDICTS: Metric<1> = Metric::new_counter(
    "hangup_node_backstop_total",
    [("outcome", Verdict::LABELS)],
    "Sessions that ended unguarded, by what became of the kubelet's socket.",
);
static WAITING: Metric<1> = Metric::new_gauge(
    "hangup_node_backstop_sessions",
    [("state", &["watching", "ambiguous"])],
    "Ended sessions whose socket may still be stranded in the kubelet.",
);

labels! {
    /// What became of a session's socket.
    Verdict {
        /// The kubelet let go by itself.
        Clear = "clear",
        Destroyed = "destroyed",
        Ambiguous = "ambiguous",
        Denied = "denied",
        /// It would have been destroyed.
        Observed = "observed",
        /// The kubelet is not in our network namespace, or sockets cannot be listed.
        Unseen = "unseen",
        Overflow = "overflow",
    }
}

pub struct Backstop {
    watch: Watch,
    poll: Duration,
    destroys: bool,
    warned: bool,
}

impl Backstop {
    /// A socket goes once the runtime has taken nothing from it for `grace`.
    pub fn new(grace: Duration, destroys: bool) -> Self {
        VERDICTS.register();
        WAITING.register();
        let poll = (grace / 8).clamp(POLL.0, POLL.1);
        Self { watch: Watch::new(grace), poll, destroys, warned: false }
    }

    /// Blocks until the channel closes, so it needs a thread of its own.
    pub fn run(mut self, mut ended: Receiver<Unguarded>) {
        while let Some(session) = ended.blocking_recv() {
            self.add(session);
            let mut next_look = Instant::now();
            while let Some(kubelet) = self.watch.kubelet() {
                if Instant::now() >= next_look {
                    self.look(kubelet.port());
                    next_look = Instant::now() + self.poll;
                }
                match ended.try_recv() {
                    Ok(session) => self.add(session),
                    Err(TryRecvError::Empty) => std::thread::sleep(COLLECT),
                    Err(TryRecvError::Disconnected) => return,
                }
            }
        }
    }

    fn add(&mut self, session: Unguarded) {
        if !self.watch.add(session, Instant::now()) {
            VERDICTS.counter([Verdict::Overflow.label()]).increment(1);
        }
    }

    fn look(&mut self, kubelet_port: u16) {
        let table = Table::new(diag::dump().unwrap_or_else(|error| {
            tracing::debug!(%error, "the backstop cannot list sockets");
            Vec::new()
        }));
        let holders = Holders {
            kubelet: sockets::kubelet(&table, kubelet_port).and_then(|kubelet| kubelet.sockets().ok()),
            ours: Process::ours().sockets().unwrap_or_default(),
        };
        for step in self.watch.step(&table, &holders, Instant::now()) {
            let (session, verdict) = match step {
                Step::Destroy { session, socket } => (session, self.destroy(&socket)),
                Step::Settle { session, verdict } => (session, verdict),
            };
            match verdict {
                Verdict::Destroyed => tracing::info!(session, "destroyed the kubelet's stranded socket"),
                Verdict::Observed => tracing::info!(session, "would destroy the kubelet's stranded socket"),
                Verdict::Ambiguous => {
                    tracing::info!(session, "a socket may be stranded; run `hangup node audit`")
                }
                Verdict::Clear | Verdict::Denied | Verdict::Unseen | Verdict::Overflow => {}
            }
            VERDICTS.counter([verdict.label()]).increment(1);
        }
        let (watching, ambiguous) = self.watch.counts();
        WAITING.gauge(["watching"]).set(watching as f64);
        WAITING.gauge(["ambiguous"]).set(ambiguous as f64);
    }

    fn destroy(&mut self, socket: &diag::Handle) -> Verdict {
        match self.destroys.then(|| diag::destroy(socket)) {
            None => Verdict::Observed,
            Some(Ok(true)) => Verdict::Destroyed,
            Some(Ok(false)) => Verdict::Clear,
            Some(Err(error)) => {
                if !std::mem::replace(&mut self.warned, true) {
                    tracing::warn!(%error, "stranded sockets are counted, but stay");
                }
                Verdict::Denied
            }
        }
    }
}
