//! Ctrl-C, a pipeline's cancellation or a closed terminal.

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Once an `Interrupt` exists, SIGINT, SIGTERM and SIGHUP no longer end the process.
pub struct Interrupt([Signal; 3]);

impl Interrupt {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    /// Waits for a signal that no earlier call has reported.
    pub async fn next(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    }

    /// `None` if a signal comes before `work` is done.
    pub async fn race<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.next() => None,
            done = work => Some(done),
        }
    }
}
