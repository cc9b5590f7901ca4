//! The runtime that moves bytes.

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

pub struct DataPlane {
    pub handle: Handle,
    stop: oneshot::Sender<()>,
    thread: std::thread::JoinHandle<()>,
}

impl DataPlane {
    pub fn start(threads: usize) -> std::io::Result<Self> {
        let mut builder =
            if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
        let runtime = builder.worker_threads(threads).thread_name("proxy").enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new()
            .name("proxy".into())
            .spawn(move || drop(runtime.block_on(stopped)))?;
        Ok(Self { handle, stop, thread })
    }

    /// Drops every task, so that each session that is left records its close.
    pub fn stop(self) {
        drop(self.stop);
        // A panic there has been logged.
        let _ = self.thread.join();
    }
}
