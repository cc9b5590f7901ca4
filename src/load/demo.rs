//! The demo's acts: the same clients against two simulated nodes, one of them behind hangup.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep, timeout};

use super::client::{ClientStyle, STEP_TIMEOUT, TargetPod};
use super::program::PodProgram;
use super::progress::LoadProgress;
use super::scenario::{Scenario, Sizes, Trial, run_clients};
use super::sim::{ANY_PORT, DEAF_PORT, IDLE_TIMEOUT, Pki, Relay, SimNode};
use super::size;
use super::stream::Protocol;
use crate::takeover::Guards;

/// kubectl pings every 5 s. The demo runs faster, in step with its deadlines.
const PING_INTERVAL: Duration = Duration::from_millis(250);
/// Both kubelets get at least this long to let go, and up to `PATIENCE` while hangup or its kubelet has not.
const MIN_WAIT: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(18);
const POLL: Duration = Duration::from_millis(100);
const UPLOAD: usize = 2_000_000;

pub struct Act {
    pub story: &'static str,
    pub measure: Measure,
    relay: Relay,
    protocol: Protocol,
    sessions: u64,
}

#[derive(Clone, Copy)]
pub enum Measure {
    SocketsLeft(Scenario),
    OutputLost,
    ExitCodeAfterCrash,
    /// Only the takeover keeps this promise.
    SessionAfterRestart,
}

/// What one node showed.
pub struct Reading {
    pub text: String,
    pub healthy: bool,
}

const fn act(story: &'static str, measure: Measure, relay: Relay, protocol: Protocol, sessions: u64) -> Act {
    Act { story, measure, relay, protocol, sessions }
}

pub static ACTS: [Act; 8] = {
    use Measure::{ExitCodeAfterCrash, OutputLost, SessionAfterRestart, SocketsLeft};
    use Protocol::{Spdy, WebSocket};
    use Relay::{Current, Old};
    [
        act("50 short execs, on the relay before 1.12", SocketsLeft(Scenario::ExecLoop), Old, Spdy, 50),
        act("5 execs killed while stdin is blocked", SocketsLeft(Scenario::BlockedStdin), Current, Spdy, 5),
        act("5 port-forwards killed while blocked", SocketsLeft(Scenario::BlockedForward), Current, Spdy, 5),
        act("5 upgrades that never open a stream", SocketsLeft(Scenario::SilentUpgrade), Current, Spdy, 5),
        act("5 forgotten shells that keep pinging", SocketsLeft(Scenario::IdlePings), Current, WebSocket, 5),
        act("2 slow readers of 3 MB each", OutputLost, Current, WebSocket, 2),
        act("the runtime crashes in mid-command", ExitCodeAfterCrash, Current, Spdy, 1),
        act("the kubelet restarts in mid-upload", SessionAfterRestart, Current, Spdy, 1),
    ]
};

impl Act {
    /// The readings without hangup and with it.
    pub async fn play(&self, pki: &Arc<Pki>, guards: &Arc<Guards>) -> Result<[Reading; 2]> {
        let mut direct = SimNode::start(ANY_PORT, self.relay, pki.clone(), None)?;
        let mut guarded = SimNode::start(ANY_PORT, self.relay, pki.clone(), None)?;
        guarded.start_proxy(guards.clone())?;
        let pods = [direct.pod().await?, guarded.pod().await?];
        match self.measure {
            Measure::SocketsLeft(scenario) => {
                // Clients that keep their socket live as long as their trial.
                let _trials = self.run_on_both(scenario, &pods).await?;
                let start = Instant::now();
                while start.elapsed() < if left_open(&guarded).healthy { MIN_WAIT } else { PATIENCE } {
                    sleep(POLL).await;
                }
                Ok([left_open(&direct), left_open(&guarded)])
            }
            Measure::OutputLost => Ok(self.run_on_both(Scenario::SlowDownload, &pods).await?.map(|trial| {
                let counts = trial.counts.take();
                Reading { text: size::format(counts.lost_bytes), healthy: counts.damaged == 0 }
            })),
            Measure::ExitCodeAfterCrash => {
                Ok([self.crash(&direct, &pods[0]).await?, self.crash(&guarded, &pods[1]).await?])
            }
            Measure::SessionAfterRestart => {
                Ok([self.restart(&mut direct, &pods[0]).await?, self.restart(&mut guarded, &pods[1]).await?])
            }
        }
    }

    async fn run_on_both<'a>(&self, scenario: Scenario, pods: &'a [TargetPod; 2]) -> Result<[Trial<'a>; 2]> {
        let sizes = Sizes {
            sessions: Some(self.sessions),
            size: Some(3_000_000),
            idle_timeout: Some(IDLE_TIMEOUT),
            deaf_port: Some(DEAF_PORT),
            ..Sizes::default()
        };
        let plan = scenario.plan(self.protocol, sizes).map_err(anyhow::Error::msg)?;
        let trial = |pod| Trial::new(pod, plan, self.style(), &LoadProgress::SILENT);
        let trials = [trial(&pods[0])?, trial(&pods[1])?];
        tokio::join!(run_clients(&trials[0]), run_clients(&trials[1]));
        if let Some(error) = trials.iter().find_map(|trial| trial.first_error.take()) {
            bail!("a client failed: {error}");
        }
        Ok(trials)
    }

    async fn crash(&self, node: &SimNode, pod: &TargetPod) -> Result<Reading> {
        let mut session = pod.exec(self.style(), PodProgram::Cat).await?;
        session.echo(b"working").await?;
        node.crash_runtime();
        while session.read().await?.is_some() {}
        let code = session.exit_code();
        let shown = match code {
            Some(code) => code.to_string(),
            None if session.status_began() => "garbled".into(),
            None => "none".into(),
        };
        let said = if session.stderr().is_empty() { "silently" } else { "and why" };
        Ok(Reading { text: format!("{shown}, {said}"), healthy: code.is_some_and(|code| code != 0) })
    }

    async fn restart(&self, node: &mut SimNode, pod: &TargetPod) -> Result<Reading> {
        let half = vec![0; UPLOAD / 2];
        let mut session = pod.exec(self.style(), PodProgram::Count { bytes: UPLOAD as u64 }).await?;
        session.queue(&half);
        timeout(STEP_TIMEOUT, session.flush()).await??;
        node.restart_kubelet().await?;
        session.queue(&half);
        let whole = session.output().await.is_ok_and(|counted| counted.trim().parse() == Ok(UPLOAD));
        // The new kubelet must serve too. A command that ends could lose its output to a ping.
        pod.exec(self.style(), PodProgram::Cat).await?.echo(b"back").await?;
        Ok(Reading { text: if whole { "whole, exit 0" } else { "cut" }.into(), healthy: whole })
    }

    fn style(&self) -> ClientStyle {
        ClientStyle { protocol: self.protocol, ping_interval: PING_INTERVAL, always_v5: false }
    }
}

/// A session that was taken over has no socket in the kubelet, but it must not stay in hangup either.
fn left_open(node: &SimNode) -> Reading {
    match (node.sockets(), node.proxied_sessions()) {
        (0, held @ 1..) => Reading { text: format!("{held} in hangup"), healthy: false },
        (sockets, _) => Reading { text: sockets.to_string(), healthy: sockets == 0 },
    }
}
