//! Watches the kubelet's own count of its descriptors and goroutines.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep};

use super::client::TargetPod;
use super::progress::LoadProgress;
use super::results::{Gauge, Sample};
use super::verdict;

const READINGS_AT_REST: usize = 3;
/// Beyond this many samples, every second sample is dropped.
const MAX_SAMPLES: usize = 8192;

/// How a kubelet's gauges behave when nothing leaks.
#[derive(Clone, Copy)]
pub struct Noise {
    fds: u64,
    goroutines: u64,
    interval: Duration,
}

impl Noise {
    /// Probes, scrapes and the kubelet's own requests come and go.
    pub const REAL: Self = Self { fds: 4, goroutines: 25, interval: Duration::from_millis(500) };
    /// The only noise is the connection that scrapes the metrics.
    pub const SIMULATED: Self = Self { fds: 1, goroutines: 0, interval: Duration::from_millis(100) };
}

pub struct Gauges<'a> {
    pod: &'a TargetPod,
    noise: Noise,
    start: Instant,
    pub samples: Vec<Sample>,
    /// The readings for the scenario under way.
    pub fds: Option<Gauge>,
    pub goroutines: Option<Gauge>,
}

impl<'a> Gauges<'a> {
    pub fn new(pod: &'a TargetPod, noise: Noise, start: Instant) -> Self {
        Self { pod, noise, start, samples: Vec::new(), fds: None, goroutines: None }
    }

    pub async fn take_baseline(&mut self) -> Result<()> {
        let mut rest = Vec::new();
        for _ in 0..READINGS_AT_REST {
            sleep(self.noise.interval).await;
            rest.push(self.sample().await?);
        }
        self.fds = verdict::at_rest(rest.iter().map(|sample| sample.fds), self.noise.fds);
        self.goroutines =
            verdict::at_rest(rest.iter().filter_map(|sample| sample.goroutines), self.noise.goroutines);
        Ok(())
    }

    /// Samples until dropped. A scrape that fails under load only leaves a gap.
    pub async fn watch(&mut self, progress: &LoadProgress) -> std::convert::Infallible {
        loop {
            sleep(self.noise.interval * 2).await;
            if let Ok(sample) = self.sample().await {
                progress.status(format!("kubelet fds: {}", sample.fds));
            }
        }
    }

    /// Waits until both gauges are back within their allowance and have stopped falling, or for `patience`.
    pub async fn settle(&mut self, patience: Duration, progress: &LoadProgress) -> Result<()> {
        let deadline = Instant::now() + patience;
        progress.begin("settling".into(), patience.as_millis() as u64);
        let mut calm = 0;
        loop {
            let (began, previous) = (Instant::now(), self.fds.map(|fds| fds.after));
            sleep(self.noise.interval).await;
            let sample = self.sample().await;
            let allowed = sample.is_ok() && ![self.fds, self.goroutines].iter().flatten().any(Gauge::leaked);
            let excess = self.fds.map_or(0, |fds| fds.growth());
            calm = if allowed && self.fds.map(|fds| fds.after) >= previous { calm + 1 } else { 0 };
            if (allowed && excess == 0) || calm == READINGS_AT_REST || Instant::now() >= deadline {
                return sample.map(drop);
            }
            progress.advance(began.elapsed().as_millis() as u64);
            progress.status(format!("the kubelet holds {excess} fds more than before"));
        }
    }

    pub async fn sample(&mut self) -> Result<Sample> {
        let page = self.pod.kubelet_page("/metrics").await.context("reading the kubelet's metrics")?;
        let page = String::from_utf8_lossy(&page);
        let sample = Sample {
            at_s: self.start.elapsed().as_millis() as f64 / 1e3,
            fds: value(&page, "process_open_fds")
                .context("the kubelet's metrics have no process_open_fds")?,
            goroutines: value(&page, "go_goroutines"),
        };
        for (gauge, reading) in [(&mut self.fds, Some(sample.fds)), (&mut self.goroutines, sample.goroutines)]
        {
            if let (Some(gauge), Some(reading)) = (gauge, reading) {
                (gauge.after, gauge.peak) = (reading, gauge.peak.max(reading));
            }
        }
        if self.samples.len() == MAX_SAMPLES {
            self.samples = self.samples.iter().step_by(2).copied().collect();
        }
        self.samples.push(sample);
        Ok(sample)
    }
}

fn value(page: &str, name: &str) -> Option<u64> {
    let rest = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
    rest.split_whitespace().next()?.parse::<f64>().ok().map(|value| value as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_named_series_only() {
        let page = "# TYPE process_open_fds gauge\nprocess_open_fds_total 9\nprocess_open_fds 5.6e+04\n";
        assert_eq!((value(page, "process_open_fds"), value(page, "go_goroutines")), (Some(56_000), None));
    }
}
