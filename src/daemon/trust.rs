//! How the daemon comes by its certificates: from flags, from `hangup setup`, or by `--auto-trust`.

use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::sync::watch;

use super::config::Config;
use super::phase::ProcessPhase;
use crate::identity::{Files, Store};
use crate::model::{Obstacle, StockCause};
use crate::setup::{APPLY_AND_RESTART, DEFAULT_UPSTREAM, Folder, Located, Sources};
use crate::telemetry::catalog;
use crate::trust::{Facts, Keeper, Options, TrustStatus};

const FILE_POLL: Duration = Duration::from_millis(250);

/// Where the certificates will come from, and the kubelet's address, as known at start-up.
pub struct CertificateSource {
    pub upstream: SocketAddr,
    /// Where `hangup setup` keeps a bundle that we should keep current, or may yet do so.
    pub folder: Option<Folder>,
    way: Way,
}

enum Way {
    Loaded(Arc<Store>),
    /// The kubelet has yet to write its serving certificate.
    Awaited(Files),
    AwaitingSetup(Sources),
    Auto(Options),
}

/// The work of getting the certificates and keeping them trusted. Keep it until the drain is over.
pub struct Trusting {
    /// `auto`, `setup` or `flags`, once that is known.
    pub way: watch::Receiver<Option<&'static str>>,
    standing: watch::Receiver<TrustStatus>,
    _keeper: Option<Keeper>,
}

impl CertificateSource {
    /// Fails on a mistake in the flags or the files that they name.
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let sources = &config.certificates;
        let (found, folder, way) = if config.auto_trust.is_on() {
            let options = Options::new(&config.auto_trust, sources)?;
            (Facts::gather(&options).upstream(), Some(options.state_dir.clone()), Way::Auto(options))
        } else if config.await_setup && sources.lack_setup()? {
            (None, Some(Folder::new(&sources.state_dir)?), Way::AwaitingSetup(sources.clone()))
        } else {
            let located = sources.locate()?;
            let way = load(&located)?.map_or(Way::Awaited(located.files.clone()), Way::Loaded);
            (Some(located.upstream()), located.setup.map(|(folder, _)| folder), way)
        };
        let upstream = config.upstream.or(found).unwrap_or(DEFAULT_UPSTREAM);
        Ok(Self { upstream, folder, way })
    }

    pub fn is_loaded(&self) -> bool {
        matches!(self.way, Way::Loaded(_))
    }

    /// From here on, `phase` is stock whenever something keeps the kubelet from trusting us.
    pub fn begin(self, phase: watch::Sender<ProcessPhase>) -> anyhow::Result<Trusting> {
        let (sender, standing) = watch::channel(TrustStatus::default());
        let usual = match (&self.way, &self.folder) {
            (Way::Auto(_), _) => "auto",
            (_, Some(_)) => "setup",
            (_, None) => "flags",
        };
        let (way_sender, way) = watch::channel(None);
        let report = move |standing: &TrustStatus| {
            way_sender.send_replace(Some(if standing.uses_setup { "setup" } else { usual }));
            if sender.borrow().obstacle != standing.obstacle {
                phase.send_modify(|phase| phase.on_trust(standing.obstacle.clone()));
                announce(standing.obstacle.as_ref());
            }
            sender.send_replace(standing.clone());
        };
        let mut keeper = None;
        match self.way {
            Way::Loaded(identity) => {
                report(&TrustStatus { identity: Some(identity), ..TrustStatus::default() })
            }
            Way::Awaited(files) => poll(report, move || loaded(files.clone(), None)),
            Way::AwaitingSetup(sources) => poll(report, move || after_setup(&sources)),
            Way::Auto(options) => keeper = Some(Keeper::start(options, report)?),
        }
        Ok(Trusting { way, standing, _keeper: keeper })
    }
}

impl Trusting {
    /// Waits until the certificates are there. `assumed` is the kubelet's address, unless a flag gave that.
    pub async fn identity(&mut self, assumed: Option<SocketAddr>) -> anyhow::Result<Arc<Store>> {
        let standing = self.standing.wait_for(|standing| standing.identity.is_some()).await?.clone();
        match (assumed, standing.upstream) {
            // The sockets and the redirect were made for the other address, and no session is open yet.
            (Some(assumed), Some(actual)) if assumed != actual => {
                Err(anyhow!("the kubelet turns out to listen at {actual}, not {assumed}; start hangup again"))
            }
            (_, _) => standing.identity.context("no certificates"),
        }
    }
}

fn announce(obstacle: Option<&Obstacle>) {
    for cause in StockCause::ALL {
        catalog::REFUSED
            .gauge([cause.label()])
            .set(u8::from(obstacle.and_then(Obstacle::cause) == Some(*cause)));
    }
    match obstacle {
        Some(Obstacle::Refusal { detail, fix, .. }) => {
            tracing::warn!(why = detail, fix, "leaving this node stock")
        }
        Some(Obstacle::Fault(why)) => tracing::warn!(why, "not ready"),
        None => {}
    }
}

/// `None` while the kubelet has yet to write its serving certificate.
fn load(located: &Located) -> anyhow::Result<Option<Arc<Store>>> {
    let files = &located.files;
    match Store::from_files(files.clone()) {
        Err(error) if located.kubelet_writes_serving && error.serving_certificate_is_missing() => {
            let others = [
                ("--client-ca", &files.client_ca),
                ("--node-ca-cert", &files.node_ca_cert),
                ("--node-ca-key", &files.node_ca_key),
            ];
            for (flag, path) in others {
                File::open(path).with_context(|| format!("{flag}: cannot read {}", path.display()))?;
            }
            Ok(None)
        }
        result => Ok(Some(Arc::new(result?))),
    }
}

fn after_setup(sources: &Sources) -> Result<TrustStatus, Obstacle> {
    if sources.lack_setup()? {
        let fix = format!("on the node, as root, run `{APPLY_AND_RESTART}`");
        return Err(Obstacle::refusal(
            StockCause::AwaitingSetup,
            "`hangup setup` has not run on this node",
            fix,
        ));
    }
    let located = sources.locate()?;
    loaded(located.files.clone(), Some(located.upstream()))
}

fn loaded(files: Files, upstream: Option<SocketAddr>) -> Result<TrustStatus, Obstacle> {
    let identity = Store::from_files(files).map_err(|error| Obstacle::Fault(error.while_waiting()))?;
    Ok(TrustStatus { identity: Some(Arc::new(identity)), upstream, ..TrustStatus::default() })
}

/// Calls `look` until it succeeds, whatever the error, since the kubelet may be caught between writing a certificate and its key.
fn poll(
    report: impl Fn(&TrustStatus) + Send + 'static,
    look: impl Fn() -> Result<TrustStatus, Obstacle> + Send + 'static,
) {
    tokio::spawn(async move {
        loop {
            match look() {
                Ok(standing) => return report(&standing),
                Err(obstacle) => report(&TrustStatus { obstacle: Some(obstacle), ..TrustStatus::default() }),
            }
            tokio::time::sleep(FILE_POLL).await;
        }
    });
}
