//! The thread that keeps our CA in the kubelet's file for as long as that is safe, and no longer.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, anyhow};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tokio::time::Instant;

use super::authority::Authority;
use super::ca_file;
use super::decision::{TrustPlan, decide};
use super::facts::{Facts, Options};
use crate::blocking::spawn_thread;
use crate::file;
use crate::identity::{Inputs, PemSource, Store, Tenure};
use crate::model::Obstacle;

/// How often the node is looked at and the decision made anew,
const ROUND: Duration = Duration::from_secs(2);
/// and how often while something is out of order.
const RETRY: Duration = Duration::from_secs(1);
/// How often we make sure that our block is still there. Without it, requests through us wait.
const GLANCE: Duration = Duration::from_millis(100);
/// Lets the redirect go off, and requests on their way arrive, before the kubelet stops trusting us.
const WITHDRAWAL_NOTICE: Duration = Duration::from_millis(300);
/// The longest wait for callers' connections to close, and for a file that is being replaced.
const GRACE: Duration = Duration::from_secs(1);
const EXIT_PATIENCE: Duration = Duration::from_secs(3);

/// The result of the last check of the node.
#[derive(Clone, Default)]
pub struct TrustStatus {
    /// Once set, this is always the same store.
    pub identity: Option<Arc<Store>>,
    pub obstacle: Option<Obstacle>,
    pub uses_setup: bool,
    /// Where the kubelet's settings say that it listens.
    pub upstream: Option<SocketAddr>,
}

/// Dropping it takes our CA out of the file.
pub struct Keeper {
    stop: mpsc::Sender<()>,
    stopped: mpsc::Receiver<()>,
}

/// Dropping it withdraws the CA, so that not even a panic leaves that in a file which nobody watches.
struct Rounds<F: Fn(&TrustStatus)> {
    options: Options,
    standing: TrustStatus,
    report: F,
    grant: Option<Grant>,
    /// The file that we last had in view. Dead blocks are cleared from it whatever is decided.
    last_file: Option<PathBuf>,
    /// See [`Rounds::hold_file`].
    held: Option<File>,
}

/// A CA that is in a file, or on its way there.
struct Grant {
    ca: Authority,
    ca_file: PathBuf,
    serving: (PathBuf, PathBuf),
}

impl Keeper {
    pub fn start(options: Options, report: impl Fn(&TrustStatus) + Send + 'static) -> anyhow::Result<Self> {
        // No core file, and no debugger that lacks CAP_SYS_PTRACE, gets the CA's key.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .context("--auto-trust: cannot forbid core dumps")?;
        let ((stop, stopping), (done, stopped)) = (mpsc::channel(), mpsc::channel());
        let rounds = Rounds {
            options,
            standing: TrustStatus::default(),
            report,
            grant: None,
            last_file: None,
            held: None,
        };
        spawn_thread("trust", move || {
            let _done: mpsc::Sender<()> = done;
            rounds.run(&stopping);
        })?;
        Ok(Self { stop, stopped })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        // A block that stays has no key any more, and the next process clears it.
        let _ = self.stopped.recv_timeout(EXIT_PATIENCE);
    }
}

impl<F: Fn(&TrustStatus)> Rounds<F> {
    fn run(mut self, stopping: &mpsc::Receiver<()>) {
        let mut due = Instant::now();
        let mut wait = Duration::ZERO;
        while stopping.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
            let began = Instant::now();
            self.hold_file();
            if began >= due || self.block_has_gone() {
                self.round();
                let faulty = matches!(self.standing.obstacle, Some(Obstacle::Fault(_)));
                due = Instant::now() + if faulty { RETRY } else { ROUND };
            }
            if self.grant.is_some() && self.standing.obstacle.is_none() {
                self.tenure().inspect(|tenure| tenure.confirm(began, false));
            }
            wait = if self.grant.is_some() { GLANCE } else { RETRY };
        }
    }

    /// The kubelet renews its watch when the file's inode is freed. If the path is missing then, as it is while
    /// `install` replaces it, the kubelet sees no change for a minute. So we keep the old inode until a new one is there.
    fn hold_file(&mut self) {
        if let Some(Ok(file)) = self.grant.as_ref().map(|grant| File::open(&grant.ca_file)) {
            self.held = Some(file);
        }
    }

    fn tenure(&self) -> Option<&Tenure> {
        self.standing.identity.as_ref().map(|identity| &identity.tenure)
    }

    fn block_has_gone(&self) -> bool {
        let grant = self.grant.as_ref().filter(|_| self.standing.obstacle.is_none());
        grant.is_some_and(|grant| !grant.is_in_file())
    }

    fn round(&mut self) {
        // A file that is missing or empty is most likely being replaced, and the kubelet keeps its CAs meanwhile.
        if let Some(grant) = &self.grant {
            wait_while(|| !fs::metadata(&grant.ca_file).is_ok_and(|file| file.len() > 0));
        }
        let facts = Facts::gather(&self.options);
        let plan = decide(&facts, &self.options);
        self.standing.upstream = facts.upstream();
        self.standing.uses_setup = matches!(plan, Ok(TrustPlan::UseSetup(_)));
        let stays = |grant: &Grant| matches!(&plan, Ok(TrustPlan::Append { ca_file, .. }) if *ca_file == grant.ca_file);
        if self.grant.as_ref().is_some_and(|grant| !stays(grant)) {
            let changed = Obstacle::Fault("the kubelet's client CA file has changed".into());
            self.stand(Some(plan.as_ref().err().cloned().unwrap_or(changed)));
            std::thread::sleep(WITHDRAWAL_NOTICE);
            wait_while(|| self.tenure().is_some_and(Tenure::is_relied_on));
            self.withdraw();
        }
        self.last_file = facts.ca_path().map(Into::into).or(self.last_file.take());
        let outcome = plan.and_then(|plan| Ok(self.carry_out(plan)?));
        self.stand(outcome.err());
        if self.grant.is_none() {
            // A failure was logged when the CA was withdrawn, and what stays has no key.
            let _ = self.clear_dead_blocks();
        }
    }

    fn carry_out(&mut self, plan: TrustPlan) -> anyhow::Result<()> {
        let (ca_file, serving) = match plan {
            TrustPlan::UseSetup(files) => return self.standing.load(files.into()),
            TrustPlan::Append { ca_file, serving } => (ca_file, serving),
        };
        let ca = self.grant.take().map_or_else(Authority::new, |grant| Ok(grant.ca))?;
        let grant = self.grant.insert(Grant { ca, ca_file, serving });
        // Nothing is written before we are able to serve.
        self.standing.load(grant.sources())?;
        let began = Instant::now();
        let was_there = grant.is_in_file();
        let written = ca_file::update(&grant.ca_file, Some(&grant.ca.block))?;
        if !was_there {
            tracing::info!(file = %grant.ca_file.display(), "added our CA to the kubelet's client CA file");
        }
        // Loading the changed file makes the check of trust ask the kubelet at once.
        self.standing.load(grant.sources())?;
        self.tenure().inspect(|tenure| tenure.confirm(began, written));
        Ok(())
    }

    /// The key goes first, so that the CA is of no use even if the file cannot be written, or has been copied.
    fn withdraw(&mut self) {
        let Some(mut grant) = self.grant.take() else { return };
        self.held = None;
        self.tenure().inspect(|tenure| tenure.end());
        let forgotten = Authority::new().map(|unpublished| {
            grant.ca = unpublished;
            self.standing.identity.iter().for_each(|identity| identity.follow(grant.sources()));
        });
        self.last_file = Some(grant.ca_file.clone());
        drop(grant);
        match self.clear_dead_blocks().and(forgotten) {
            Ok(()) => tracing::info!("our CA is out of the kubelet's client CA file"),
            Err(error) => tracing::warn!(error = format!("{error:#}"), "our block may still be in the file"),
        }
    }

    fn clear_dead_blocks(&self) -> anyhow::Result<()> {
        self.last_file.as_ref().map_or(Ok(()), |path| ca_file::update(path, None).map(drop))
    }

    fn stand(&mut self, obstacle: Option<Obstacle>) {
        self.standing.obstacle = obstacle;
        (self.report)(&self.standing);
    }
}

impl<F: Fn(&TrustStatus)> Drop for Rounds<F> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.stand(Some(Obstacle::Fault("--auto-trust has failed; see the log".into())));
        }
        self.withdraw();
    }
}

fn wait_while(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + GRACE;
    while condition() && Instant::now() < deadline {
        std::thread::sleep(GLANCE / 4);
    }
}

impl TrustStatus {
    fn load(&mut self, sources: Inputs<PemSource>) -> anyhow::Result<()> {
        match &self.identity {
            Some(identity) => identity.follow(sources),
            None => {
                let identity =
                    Store::from_sources(sources).map_err(|error| anyhow!(error.while_waiting()))?;
                self.identity = Some(Arc::new(identity));
            }
        }
        Ok(())
    }
}

impl Grant {
    fn is_in_file(&self) -> bool {
        file::read(&self.ca_file).is_ok_and(|text| self.ca.block.is_in(&text))
    }

    /// Callers are checked against the very file that the kubelet reads.
    fn sources(&self) -> Inputs<PemSource> {
        Inputs {
            tls_cert: PemSource::File(self.serving.0.clone()),
            tls_key: PemSource::File(self.serving.1.clone()),
            client_ca: PemSource::File(self.ca_file.clone()),
            node_ca_cert: self.ca.certificate.clone(),
            node_ca_key: self.ca.key.clone(),
        }
    }
}
