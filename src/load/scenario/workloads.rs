//! Clients that behave, for load and for latency.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::Trial;
use crate::load::client::{ClientSession, STEP_TIMEOUT};
use crate::load::program::{BLOCK, GREETING, PodProgram};
use crate::load::stream::{CHUNK, ZEROS};

/// How many held sessions move their data at once.
const WARMING_AT_ONCE: usize = 16;
/// The most that a held session has in flight.
const ECHO_BURST: u64 = 256 << 10;

pub async fn greet(trial: &Trial<'_>) -> Result<ClientSession> {
    let mut session = trial.exec(PodProgram::Greet).await?;
    let output = session.output().await?;
    if output != GREETING {
        trial.transfer(GREETING.len() as u64, output.len() as u64, false);
    }
    Ok(session)
}

pub async fn timed_exec(trial: &Trial<'_>, due: Instant) -> Result<()> {
    let result = greet(trial).await;
    // Failures count too, or a stall that ends in a timeout would vanish from the percentiles.
    trial.time(due);
    result.map(drop)
}

pub async fn download(trial: &Trial<'_>) -> Result<()> {
    let (session, wanted) = ask_for_zeros(trial, trial.plan.size).await?;
    trial.arrive("downloading");
    count_output(trial, session, wanted).await
}

pub async fn ask_for_zeros(trial: &Trial<'_>, size: u64) -> Result<(ClientSession, u64)> {
    let blocks = size.div_ceil(BLOCK);
    Ok((trial.exec(PodProgram::Zeros { blocks }).await?, blocks * BLOCK))
}

pub async fn count_output(trial: &Trial<'_>, mut session: ClientSession, wanted: u64) -> Result<()> {
    let mut got = 0;
    while got <= wanted
        && let Some(bytes) = session.read().await?
    {
        got += bytes.len() as u64;
        trial.advance(bytes.len());
    }
    conclude(trial, &session, wanted, got, true)
}

/// A command that says that it failed has lost nothing; one that is cut off has.
pub fn conclude(
    trial: &Trial<'_>,
    session: &ClientSession,
    wanted: u64,
    got: u64,
    intact: bool,
) -> Result<()> {
    if session.exit_code().is_some_and(|code| code != 0) {
        return Err(session.ending());
    }
    if got < wanted {
        trial.cut(session);
    }
    trial.transfer(wanted, got, intact && session.exit_code().is_some());
    Ok(())
}

pub async fn upload(trial: &Trial<'_>) -> Result<()> {
    let wanted = trial.plan.size;
    let mut session = trial.exec(PodProgram::Count { bytes: wanted }).await?;
    for offset in (0..wanted).step_by(CHUNK) {
        if offset % (4 * CHUNK as u64) == 0 {
            timeout(STEP_TIMEOUT, session.flush())
                .await
                .ok()
                .context("no input was taken for a minute")??;
        }
        session.queue(&ZEROS[..(wanted - offset).min(CHUNK as u64) as usize]);
        trial.advance(CHUNK);
    }
    let got = session.output().await?.trim().parse().context("wc printed no number")?;
    trial.transfer(wanted, got, true);
    Ok(())
}

pub async fn keystrokes(trial: &Trial<'_>) -> Result<()> {
    let mut session = trial.exec(PodProgram::Cat).await?;
    // The first echo includes the start of the process.
    session.echo(b" ").await?;
    let start = Instant::now();
    for (index, key) in (0..trial.plan.keystrokes).zip((b'a'..=b'z').cycle()) {
        if trial.plan.rate.is_finite() {
            sleep_until(start + Duration::from_secs_f64(index as f64 / trial.plan.rate)).await;
        }
        let pressed = Instant::now();
        session.echo(&[key]).await?;
        trial.time(pressed);
        trial.advance(1);
    }
    Ok(())
}

pub async fn hold(trial: &Trial<'_>) {
    let (warming, all_open) = (&Semaphore::new(WARMING_AT_ONCE), &CancellationToken::new());
    let burst = &vec![b'.'; trial.plan.size.min(ECHO_BURST) as usize];
    let open = async || -> Result<ClientSession> {
        let _turn = warming.acquire().await?;
        let mut session = trial.exec(PodProgram::Cat).await?;
        for offset in (0..trial.plan.size).step_by(burst.len()) {
            session.echo(&burst[..(trial.plan.size - offset).min(ECHO_BURST) as usize]).await?;
        }
        Ok(session)
    };
    let held = async |_| {
        let session = open().await;
        if trial.arrive("open") {
            all_open.cancel();
        }
        let mut session = session?;
        let over = async {
            all_open.cancelled().await;
            sleep(trial.plan.duration).await;
        };
        let lasted = tokio::select! {
            () = over => true,
            () = session.idle() => false,
        };
        ensure!(lasted, "cut while held: {}", session.ending());
        let pressed = Instant::now();
        session.echo(b"x").await?;
        trial.time(pressed);
        Ok(())
    };
    trial.together(&held).await;
}
