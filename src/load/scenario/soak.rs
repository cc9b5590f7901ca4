//! The soak's mix of workloads and faults.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::workloads::{ask_for_zeros, download, timed_exec, upload};
use super::{Trial, faults};
use crate::load::program::PodProgram;
use crate::load::stream::ZEROS;

/// More than the socket buffers on the way can hold.
const FLOOD: u64 = 64 << 20;
const FREEZE: Duration = Duration::from_secs(1);

/// Of every 100 sessions, 4 have a fault, 6 move data and the rest are short execs.
pub async fn session(trial: &Trial<'_>, index: u64, due: Instant) -> Result<()> {
    match index % 100 {
        5 => faults::block_stdin(trial).await,
        30 => faults::half_close(trial).await,
        55 => faults::upgrade_silently(trial).await,
        80 => {
            let _frozen_then_killed = ask_for_zeros(trial, FLOOD).await?;
            sleep(FREEZE).await;
            Ok(())
        }
        10 | 60 => download(trial).await,
        20 | 70 => upload(trial).await,
        40 | 90 => trial.exec(PodProgram::Cat).await?.echo(&ZEROS).await,
        _ => timed_exec(trial, due).await,
    }
}
