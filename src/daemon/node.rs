//! The daemon's jobs that look after the node rather than the traffic.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use tokio_util::sync::CancellationToken;

use super::config::{Config, NodeAudit};
use crate::admin::client;
use crate::admin::protocol::Guarding;
use crate::model::lock;
use crate::node::backstop::{self, Action, Backstop, Searched};
use crate::node::periodic;
use crate::session::{self, Errand, Pacing, Reach};

/// How long a backstop that only counts waits, when --blind-stall-timeout is off.
const COUNTING_GRACE: Duration = Duration::from_secs(300);
/// Enough to free the sockets of the sessions that the drain has just cut.
const OVERTIME: Duration = Duration::from_secs(2);

/// The backstop's thread, as the rest of the daemon sees it.
#[derive(Clone)]
pub struct Jobs {
    pub backstop: session::Backstop,
    guarding: Guarding,
    latest_search: Arc<Mutex<Option<Searched>>>,
    ended: CancellationToken,
}

impl Jobs {
    /// Both jobs block, so each gets a thread.
    pub fn start(config: &Config) -> anyhow::Result<Self> {
        let policy = &config.policy;
        let (action, obstacle) = match backstop::can_destroy() {
            _ if !config.backstop => (Action::Observe, Some("--backstop is off".into())),
            _ if policy.blind_stall.is_none() => (Action::Observe, Some("--blind-stall-timeout is 0".into())),
            Err(error) => (Action::Denied, Some(error.to_string())),
            Ok(()) if policy.observe => (Action::Observe, None),
            Ok(()) => (Action::Destroy, None),
        };
        let (errands, queue) = mpsc::channel();
        let jobs = Self {
            backstop: session::Backstop {
                errands,
                reach: if obstacle.is_none() { Reach::Frees } else { Reach::Sees },
            },
            guarding: Guarding {
                paces_all: policy.pacing == Pacing::Always,
                paces_none: policy.pacing == Pacing::Never,
                translates: policy.translate,
                obstacle,
            },
            latest_search: Arc::default(),
            ended: CancellationToken::new(),
        };
        let (grace, latest) = (policy.blind_stall.unwrap_or(COUNTING_GRACE), jobs.latest_search.clone());
        let ended = jobs.ended.clone().drop_guard();
        let (started, registered) = mpsc::channel();
        spawn("backstop", move || {
            let (backstop, _ended) = (Backstop::new(grace, action, latest), ended);
            drop::<mpsc::Sender<()>>(started);
            backstop.run(&queue);
        })?;
        // Its metrics must be in the first scrape.
        let _ = registered.recv();
        let socket = config.admin_socket.clone();
        if let Some(NodeAudit { interval, config }) = config.node_audit.clone() {
            spawn("node-audit", move || {
                periodic::run(&config, interval, &|| client::streams(socket.as_deref()))
            })?;
        }
        Ok(jobs)
    }

    pub fn guarding(&self) -> Guarding {
        let found_since = lock(&self.latest_search).and_then(Searched::obstacle).map(String::from);
        Guarding { obstacle: self.guarding.obstacle.clone().or(found_since), ..self.guarding }
    }

    /// Lets the backstop see to the sockets of ended sessions, until `deadline` completes.
    pub async fn finish(&self, deadline: impl Future<Output = ()>) {
        let _ = self.backstop.errands.send(Errand::Settle);
        let overdue = async {
            deadline.await;
            tokio::time::sleep(OVERTIME).await;
        };
        tokio::select! {
            () = self.ended.cancelled() => {}
            () = overdue => tracing::warn!("sockets may stay stranded; run `hangup node audit`"),
        }
    }
}

fn spawn(name: &str, job: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
    thread::Builder::new()
        .name(name.into())
        .spawn(job)
        .map(drop)
        .with_context(|| format!("cannot start the {name} thread"))
}
