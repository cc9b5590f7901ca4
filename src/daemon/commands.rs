//! The threads that hang up abandoned commands, and free the sessions of those that have exited.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::config::Config;
use super::{NodeJobs, spawn_thread};
use crate::commands::{Commands, GRACE, Unblocker, has_grants};
use crate::session::{Order, Registry, Signaller};

/// Enough to hang up the commands of the sessions that the drain has just cut.
const OVERTIME: Duration = GRACE.saturating_add(Duration::from_secs(1));

pub struct CommandsThread {
    orders: Sender<Order>,
    ended: CancellationToken,
}

impl CommandsThread {
    /// The thread sleeps until a rule or `hangup kill --hang-up` gives it work.
    pub fn start(config: &Config, jobs: &NodeJobs, registry: &Arc<Registry>) -> anyhow::Result<Self> {
        let (orders, queue) = mpsc::channel();
        let (places, patience) = (jobs.audit.runtime.clone(), config.settings().blind_stall);
        let ended = CancellationToken::new();
        let guard = ended.clone().drop_guard();
        spawn_thread("commands", move || {
            Commands::new(places, patience).run(&queue);
            drop(guard);
        })?;
        registry.set_signaller(Signaller { orders: orders.clone(), observes: config.observe });
        if has_grants() && !config.observe {
            let (unblocker, registry) =
                (Unblocker::new(jobs.audit.runtime.clone()), Arc::downgrade(registry));
            spawn_thread("unblock", move || unblocker.run(&registry))?;
        }
        Ok(Self { orders, ended })
    }

    /// Lets the thread hang up the commands of ended sessions, until `deadline` completes.
    pub async fn finish(&self, deadline: impl Future<Output = ()>) {
        let _ = self.orders.send(Order::Settle);
        let overdue = async {
            deadline.await;
            tokio::time::sleep(OVERTIME).await;
        };
        tokio::select! {
            () = self.ended.cancelled() => {}
            () = overdue => tracing::warn!("abandoned commands may run on; run `hangup node audit`"),
        }
    }
}
