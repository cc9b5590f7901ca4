//! The phase of the process. Only the daemon changes it; the probes, the admin socket and the redirect watch it.

use std::sync::Arc;

use tokio::sync::watch;

use crate::model::Obstacle;
use crate::proxy::Proxy;

/// The proxy, `P`, is built once the certificates are there.
#[derive(Clone, Debug, PartialEq)]
pub enum ProcessPhase<P = Arc<Proxy>> {
    Starting,
    /// The kubelet does not trust this process, so new connections are left to the kubelet.
    Stock(Obstacle, Option<P>),
    /// Trusted and able to serve. `Readiness` also asks whether the kubelet answers.
    Ready(P),
    Draining(P),
}

pub type PhaseWatch = watch::Receiver<ProcessPhase>;

impl<P: Clone> ProcessPhase<P> {
    /// An obstacle to the kubelet's trust has come, changed or gone.
    pub fn on_trust(&mut self, obstacle: Option<Obstacle>) {
        *self = match (self.clone(), obstacle) {
            (Self::Starting | Self::Stock(_, None), None) => Self::Starting,
            (Self::Starting | Self::Stock(_, None), Some(obstacle)) => Self::Stock(obstacle, None),
            (Self::Ready(proxy) | Self::Stock(_, Some(proxy)), None) => Self::Ready(proxy),
            (Self::Ready(proxy) | Self::Stock(_, Some(proxy)), Some(it)) => Self::Stock(it, Some(proxy)),
            (Self::Draining(proxy), None | Some(_)) => Self::Draining(proxy),
        };
    }

    pub fn on_proxy_built(&mut self, proxy: P) {
        match self {
            Self::Starting => *self = Self::Ready(proxy),
            Self::Stock(_, place) => *place = Some(proxy),
            Self::Ready(_) | Self::Draining(_) => {}
        }
    }

    pub fn proxy(&self) -> Option<&P> {
        match self {
            Self::Starting | Self::Stock(_, None) => None,
            Self::Stock(_, Some(proxy)) | Self::Ready(proxy) | Self::Draining(proxy) => Some(proxy),
        }
    }

    pub fn is_draining(&self) -> bool {
        matches!(self, Self::Draining(_))
    }
}

pub async fn until_draining(mut phase: PhaseWatch) {
    // An error means that the daemon has ended.
    let _ = phase.wait_for(ProcessPhase::is_draining).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trust_comes_and_goes_until_the_drain() {
        let (obstacle, mut phase) = (Obstacle::Fault("why".into()), ProcessPhase::Starting);
        phase.on_trust(Some(obstacle.clone()));
        phase.on_proxy_built(1);
        assert_eq!(phase, ProcessPhase::Stock(obstacle.clone(), Some(1)));
        phase.on_trust(None);
        assert_eq!(phase, ProcessPhase::Ready(1));
        phase = ProcessPhase::Draining(1);
        phase.on_trust(Some(obstacle));
        assert!(phase.is_draining());
    }
}
