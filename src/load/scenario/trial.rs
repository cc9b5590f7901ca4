//! One scenario under way: it starts the sessions, counts what they report and holds the clients that linger.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::stream::{self, StreamExt};
use hdrhistogram::Histogram;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Scenario, ScenarioPlan};
use crate::load::client::{ClientSession, ClientStyle, TargetPod};
use crate::load::program::PodProgram;
use crate::load::progress::LoadProgress;
use crate::load::results::{Latency, TrialCounts};
use crate::model::text;

const EXEC_LOOP_WIDTH: usize = 4;
/// How many sessions may be opening at once, outside the open loop.
const OPENING_AT_ONCE: usize = 32;
/// An open loop fails the sessions that come due while this many are under way.
const MAX_IN_FLIGHT: usize = 1000;
/// What abandoned processes and sockets get beyond the wait to settle.
const SPARE_TIME: Duration = Duration::from_secs(120);

pub struct Trial<'a> {
    pub pod: &'a TargetPod,
    pub plan: ScenarioPlan,
    pub style: ClientStyle,
    pub progress: &'a LoadProgress,
    pub counts: RefCell<TrialCounts>,
    pub first_error: RefCell<Option<String>>,
    /// How long the clients took, once they are done.
    pub worked: Cell<Duration>,
    /// In microseconds.
    latency: RefCell<Histogram<u64>>,
    lingerers: RefCell<JoinSet<()>>,
    opening: Semaphore,
    open_loop: Cell<bool>,
    arrived: Cell<u64>,
}

impl<'a> Trial<'a> {
    pub fn new(
        pod: &'a TargetPod,
        plan: ScenarioPlan,
        style: ClientStyle,
        progress: &'a LoadProgress,
    ) -> Result<Self> {
        Ok(Self {
            pod,
            plan,
            style: ClientStyle { protocol: plan.protocol, ..style },
            progress,
            counts: RefCell::default(),
            first_error: RefCell::default(),
            worked: Cell::default(),
            latency: RefCell::new(Histogram::new_with_max(3_600_000_000, 3)?),
            lingerers: RefCell::default(),
            opening: Semaphore::new(OPENING_AT_ONCE),
            open_loop: Cell::new(false),
            arrived: Cell::new(0),
        })
    }

    /// Runs the plan's sessions all at once, except in `exec-loop`, which runs a few at a time.
    pub async fn together<F: Future<Output = Result<()>>>(&self, session: impl Fn(u64) -> F) {
        let width = (self.plan.scenario == Scenario::ExecLoop).then_some(EXEC_LOOP_WIDTH);
        stream::iter(0..self.plan.sessions)
            .for_each_concurrent(width, |index| self.count(session(index)))
            .await;
    }

    /// Starts each session when it is due, however the earlier ones fare.
    pub async fn open_loop<F: Future<Output = Result<()>>>(&self, session: impl Fn(u64, Instant) -> F) {
        self.open_loop.set(true);
        let (start, room, session) = (Instant::now(), &Semaphore::new(MAX_IN_FLIGHT), &session);
        let arrivals = stream::iter(0..self.plan.sessions).then(|index| async move {
            let due = start + Duration::from_secs_f64(index as f64 / self.plan.rate);
            sleep_until(due).await;
            (index, due)
        });
        let attempt = |(index, due)| {
            self.count(async move {
                let _seat = room
                    .try_acquire()
                    .map_err(|_| anyhow!("{MAX_IN_FLIGHT} sessions were still under way"))?;
                session(index, due).await
            })
        };
        arrivals.for_each_concurrent(None, attempt).await;
    }

    async fn count(&self, session: impl Future<Output = Result<()>>) {
        self.counts.borrow_mut().sessions += 1;
        if let Err(error) = session.await {
            self.counts.borrow_mut().failed += 1;
            self.first_error.borrow_mut().get_or_insert_with(|| text::printable(&format!("{error:#}")));
        }
        if self.plan.units().is_none() {
            self.progress.advance(1);
        }
    }

    /// Counts bytes or keys towards the progress bar.
    pub fn advance(&self, count: usize) {
        if self.plan.units().is_some() {
            self.progress.advance(count as u64);
        }
    }

    pub async fn exec(&self, program: PodProgram) -> Result<ClientSession> {
        self.open(self.pod.exec(self.style, program)).await
    }

    /// Limits how many sessions open at once, except in an open loop, whose sessions must start when due.
    pub async fn open<T>(&self, opening: impl Future<Output = Result<T>>) -> Result<T> {
        let _turn = if self.open_loop.get() { None } else { Some(self.opening.acquire().await?) };
        // Boxed, so that the future's memory is freed once the session is open.
        Box::pin(opening).await
    }

    /// Counts a session that has reached the scenario's steady state, and says so after the last.
    pub fn arrive(&self, state: &str) -> bool {
        self.arrived.set(self.arrived.get() + 1);
        let last = self.arrived.get() == self.plan.sessions;
        if last {
            self.progress.note(&format!("{}: all sessions are {state}", self.plan.scenario.name()));
        }
        last
    }

    /// A process that outlasts the verdict, yet ends by itself should the sweep never come.
    pub fn sleeper(&self) -> PodProgram {
        PodProgram::Sleep { seconds: self.lifetime().as_secs() }
    }

    /// Keeps a client running until the trial is dropped.
    pub fn linger(&self, client: impl Future<Output = ()> + Send + 'static) {
        let (mut lingerers, lifetime) = (self.lingerers.borrow_mut(), self.lifetime());
        while lingerers.try_join_next().is_some() {}
        lingerers.spawn(async move { timeout(lifetime, client).await.unwrap_or(()) });
    }

    /// Ends the clients that linger.
    pub fn disconnect(&self) {
        self.lingerers.take();
    }

    fn lifetime(&self) -> Duration {
        self.plan.settle + SPARE_TIME
    }

    pub fn time(&self, since: Instant) {
        self.latency.borrow_mut().saturating_record(since.elapsed().as_micros() as u64);
    }

    /// Notes a transfer of which `got` bytes came.
    pub fn transfer(&self, wanted: u64, got: u64, whole: bool) {
        let mut counts = self.counts.borrow_mut();
        counts.bytes += got;
        counts.lost_bytes += wanted.saturating_sub(got);
        counts.damaged += u64::from(!whole || got != wanted);
    }

    /// Notes what the user would be told of a session that ended before its command did.
    pub fn cut(&self, session: &ClientSession) {
        let mut counts = self.counts.borrow_mut();
        counts.hidden_cuts += u64::from(session.looks_successful());
        counts.reported_cuts += u64::from(session.exit_code().is_some_and(|code| code != 0));
    }

    pub fn latency(&self) -> Option<Latency> {
        let histogram = self.latency.borrow();
        let at = |quantile| histogram.value_at_quantile(quantile) as f64 / 1e3;
        (!histogram.is_empty()).then(|| Latency {
            count: histogram.len(),
            p50_ms: at(0.5),
            p75_ms: at(0.75),
            p90_ms: at(0.9),
            p99_ms: at(0.99),
            p999_ms: at(0.999),
            max_ms: at(1.0),
        })
    }
}
