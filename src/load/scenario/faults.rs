//! Clients that misbehave. Dropping a session closes its socket as a SIGKILL would.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use aws_lc_rs::digest::{Context, Digest, SHA256};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Trial, workloads};
use crate::load::client::{ClientSession, ClientStyle};
use crate::load::program::{Numbers, PodProgram};
use crate::load::stream::{CHUNK, ChannelLink, LinkEvent, Protocol, ZEROS};
use crate::model::duration;

/// Input counts as blocked once nothing has been written for this long.
const BLOCKED_AFTER: Duration = Duration::from_secs(2);
/// Far more than every socket buffer on the way can hold.
const MAX_FLOOD: usize = 512 << 20;

pub async fn exec_and_linger(trial: &Trial<'_>) -> Result<()> {
    let start = Instant::now();
    let session = workloads::greet(trial).await?;
    trial.time(start);
    trial.linger(await_close(session.link));
    Ok(())
}

pub async fn block_stdin(trial: &Trial<'_>) -> Result<()> {
    flood(trial.exec(trial.sleeper()).await?).await
}

pub async fn block_forward(trial: &Trial<'_>) -> Result<()> {
    flood(trial.open(trial.pod.forward(trial.style, trial.plan.port)).await?).await
}

async fn flood(mut session: ClientSession) -> Result<()> {
    for _ in 0..MAX_FLOOD / CHUNK {
        session.queue(&ZEROS);
        match timeout(BLOCKED_AFTER, session.flush()).await {
            Ok(written) => written?,
            Err(_) => return Ok(()),
        }
    }
    bail!("the input never blocked: something reads it")
}

pub async fn half_close(trial: &Trial<'_>) -> Result<()> {
    let mut link = trial.exec(trial.sleeper()).await?.link;
    link.half_close().await?;
    trial.linger(await_close(link));
    Ok(())
}

pub async fn upgrade_silently(trial: &Trial<'_>) -> Result<()> {
    let upgrade =
        trial.pod.upgrade_exec(ClientStyle { protocol: Protocol::Spdy, ..trial.style }, PodProgram::Greet);
    trial.linger(await_close(trial.open(upgrade).await?));
    Ok(())
}

async fn await_close(mut link: ChannelLink) {
    while link.next_event(true).await.is_ok_and(|event| event != LinkEvent::Closed) {}
}

pub async fn freeze(trial: &Trial<'_>, killed: bool) -> Result<()> {
    let (session, wanted) = workloads::ask_for_zeros(trial, trial.plan.size).await?;
    trial.arrive("frozen");
    sleep(trial.plan.duration).await;
    if killed { Ok(()) } else { workloads::count_output(trial, session, wanted).await }
}

pub async fn slow_downloads(trial: &Trial<'_>) {
    let lines = trial.plan.size.div_ceil(Numbers::LINE).min(Numbers::MAX_LINES);
    let mut hash = Context::new(&SHA256);
    for chunk in Numbers::new(lines) {
        hash.update(chunk.as_bytes());
        tokio::task::yield_now().await;
    }
    let expected = hash.finish();
    trial.together(|index| slow_download(trial, index, lines, &expected)).await;
}

async fn slow_download(trial: &Trial<'_>, index: u64, lines: u64, expected: &Digest) -> Result<()> {
    let mut session = trial.exec(PodProgram::Numbers { lines }).await?;
    session.ping_after(ping_cycle(trial).mul_f64((index as f64 + 0.5) / trial.plan.sessions as f64));
    let (mut hash, mut got, wanted, start) =
        (Context::new(&SHA256), 0, lines * Numbers::LINE, Instant::now());
    while got <= wanted
        && let Some(bytes) = session.read().await?
    {
        hash.update(&bytes);
        got += bytes.len() as u64;
        trial.advance(bytes.len());
        sleep_until(start + Duration::from_secs_f64(got as f64 / trial.plan.read_rate as f64)).await;
    }
    workloads::conclude(trial, &session, wanted, got, hash.finish().as_ref() == expected.as_ref())
}

/// The time from one ping of a slow reader to its next, at most.
///
/// Output is lost when a ping comes just after the close. Readers that ping in step would all win that race or
/// all lose it, so they start at different points of this cycle, as downloads of different sizes would.
fn ping_cycle(trial: &Trial<'_>) -> Duration {
    match trial.plan.protocol {
        Protocol::WebSocket => trial.style.ping_interval,
        // The next ping waits for an echo, which may lie behind the whole download.
        Protocol::Spdy => Duration::from_secs_f64(trial.plan.size as f64 / trial.plan.read_rate as f64),
    }
}

pub async fn idle(trial: &Trial<'_>) -> Result<()> {
    let mut session = trial.exec(PodProgram::Terminal).await?;
    let (start, limit) = (Instant::now(), trial.plan.duration);
    session.echo(b"x").await?;
    if timeout(trial.plan.idle_wait, session.idle()).await.is_ok() {
        let lasted = start.elapsed();
        ensure!(lasted >= limit / 2, "cut after only {}: {}", duration::format(lasted), session.ending());
        trial.cut(&session);
    } else {
        trial.counts.borrow_mut().overstayed += 1;
        trial.linger(async move { session.idle().await });
    }
    Ok(())
}
