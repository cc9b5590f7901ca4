//! Starts plain threads, and runs async code from a thread that has no tokio runtime.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::runtime::{Builder, Runtime};

use crate::model::duration;

/// Runs `work` on this thread, and does not wait for a name lookup that `work` has given up on.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let executor = executor()?;
    let outcome = executor.block_on(work);
    executor.shutdown_background();
    outcome
}

/// For a caller whose connections must outlive one call.
pub fn executor() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

pub async fn within<T>(timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| anyhow!("no answer in {}", duration::format(timeout));
    tokio::time::timeout(timeout, work).await.map_err(late)?
}

pub fn spawn_thread(name: &str, job: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = std::thread::Builder::new().name(name.into()).spawn(job);
    spawned.map(drop).with_context(|| format!("cannot start the {name} thread"))
}
