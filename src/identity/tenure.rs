//! What auto-trust and the proxy tell each other about the node CA's place in the kubelet's file.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// How long a kubelet on a busy node may take to read a file that has changed.
const KUBELET_LAG: Duration = Duration::from_secs(5);
/// How long a refused request waits for the node CA to be back.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Tenure {
    /// `None` unless auto-trust keeps the CA in the file.
    sighting: watch::Sender<Option<CaSighting>>,
    connections: Arc<()>,
}

#[derive(Clone, Copy)]
struct CaSighting {
    /// The CA has been in the file at some moment since then.
    seen: Instant,
    written: Instant,
}

impl Tenure {
    /// The CA was in the file during a look that started at `began`, or was `written` to it by that look.
    pub fn confirm(&self, began: Instant, written: bool) {
        self.sighting.send_modify(|last| {
            let written = last.filter(|_| !written).map_or_else(Instant::now, |last| last.written);
            *last = Some(CaSighting { seen: began, written });
        });
    }

    pub fn end(&self) {
        self.sighting.send_replace(None);
    }

    /// To be held for as long as a connection may bring requests.
    pub fn rely(&self) -> Arc<()> {
        self.connections.clone()
    }

    pub fn is_relied_on(&self) -> bool {
        Arc::strong_count(&self.connections) > 1
    }

    /// Whether a stand-in's 401 may come from a lapse of the CA, which is over by the time this returns true.
    pub async fn lapsed(&self, first_refused: Instant) -> bool {
        let (refused, mut sighting) = (Instant::now(), self.sighting.subscribe());
        let next_look = sighting.wait_for(|it| it.is_none_or(|it| it.seen > refused));
        let found = timeout_at(first_refused + PATIENCE, next_look).await;
        found.ok().and_then(|it| *it.ok()?).is_some_and(|it| refused < it.written + KUBELET_LAG)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_recent_write_explains_a_refusal() {
        let tenure = Tenure::default();
        assert!(!tenure.lapsed(Instant::now()).await);
        tenure.confirm(Instant::now(), true);
        for (age, written, expected) in [(0, false, true), (60, false, false), (60, true, true)] {
            tokio::time::sleep(Duration::from_secs(age)).await;
            let look = async {
                tokio::time::sleep(Duration::from_secs(1)).await;
                tenure.confirm(Instant::now(), written);
            };
            assert_eq!(tokio::join!(tenure.lapsed(Instant::now()), look).0, expected);
        }
        let start = Instant::now();
        assert!(!tenure.lapsed(start).await && start.elapsed() == PATIENCE);
    }
}
