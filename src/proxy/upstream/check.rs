//! Learns from the kubelet itself whether it trusts our stand-ins, and which TLS it accepts.
//!
//! Its handshake names the CAs that it trusted at its start, and its configuration may be out of our sight or
//! newer than the process. Only its answers tell what holds now.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustls::AlertDescription::ProtocolVersion;
use rustls::pki_types::UnixTime;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::time::timeout_at;

use super::schedule::Schedule;
use super::{HTTP1, Upstream};
use crate::identity::Tls12Suites;

const PATIENCE: Duration = Duration::from_secs(3);
/// The kubelet authenticates before it authorizes, so any answer but a 401 shows trust. A 403 is the usual one.
const REQUEST: &str =
    "GET /healthz HTTP/1.1\r\nHost: localhost\r\nUser-Agent: hangup\r\nConnection: close\r\n\r\n";
const SILENT: &str = "the kubelet does not answer";

#[derive(Default)]
pub struct Checks {
    /// Whether the kubelet has refused a stand-in since we last asked.
    doubted: AtomicBool,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The generation of the certificate files to which the schedule applies.
    generation: u64,
    schedule: Schedule,
    /// The kubelet's latest answer.
    trusted: Option<bool>,
}

impl Upstream {
    /// Notes that the kubelet answered a stand-in certificate with a 401.
    pub fn doubt(&self) {
        self.checks.doubted.store(true, Ordering::Relaxed);
    }

    /// Makes one handshake, and more only when the schedule says so.
    pub async fn check(&self) -> Result<(), String> {
        let known = &mut *self.checks.known.lock().await;
        let deadline = tokio::time::Instant::now() + PATIENCE;
        timeout_at(deadline, self.check_tls(known))
            .await
            .unwrap_or_else(|_| Err(SILENT.into()))
            .inspect_err(|_| {
                // The kubelet may come back with other settings.
                known.schedule = Schedule::default();
            })?;
        if known.schedule.request_is_due(self.checks.doubted.load(Ordering::Relaxed), Instant::now()) {
            self.checks.doubted.store(false, Ordering::Relaxed);
            // Silence is no verdict: the kubelet may be waiting for the apiserver.
            let answer = timeout_at(deadline, self.is_trusted()).await.ok().flatten();
            known.schedule.requested(answer == Some(true), Instant::now());
            known.trusted = answer.or(known.trusted);
        }
        match known.trusted {
            Some(true) => Ok(()),
            Some(false) => Err("the kubelet does not trust the node CA; see `hangup doctor`".into()),
            None => Err("the kubelet does not answer requests".into()),
        }
    }

    async fn check_tls(&self, known: &mut Known) -> Result<(), String> {
        let tls = self.identity.without_certificate().map_err(|error| error.to_string())?;
        self.connect(&tls, &[HTTP1]).await.map_err(|refused| refused.to_string())?;
        let generation = self.identity.generation();
        if std::mem::replace(&mut known.generation, generation) != generation {
            known.schedule = Schedule::default();
        }
        if known.schedule.survey_is_due(Instant::now()) {
            let offer = self.survey().await.map_err(|error| format!("{SILENT}: {error}"))?;
            self.identity.follow_kubelet(offer).map_err(|error| error.to_string())?;
            known.schedule.surveyed(Instant::now());
        }
        Ok(())
    }

    /// Tries each of our TLS 1.2 suites on the kubelet.
    async fn survey(&self) -> io::Result<Tls12Suites> {
        let mut accepted = Vec::new();
        for (suite, tls) in self.identity.tls12_trials().map_err(io::Error::other)? {
            let Err(error) = self.handshake(&tls, &[HTTP1]).await else {
                accepted.push(suite);
                continue;
            };
            match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::AlertReceived(ProtocolVersion)) => return Ok(Tls12Suites::TLS13_ALONE),
                Some(rustls::Error::InvalidCertificate(_)) | None => return Err(error),
                Some(_) => {}
            }
        }
        Ok(if accepted.is_empty() { Tls12Suites::aes_gcm() } else { accepted.into_iter().collect() })
    }

    async fn is_trusted(&self) -> Option<bool> {
        let (tls, probe) = self.identity.probe(UnixTime::now()).ok()?;
        let mut stream = self.connect(&tls, &[HTTP1]).await.ok()?;
        if !probe.requested.load(Ordering::Relaxed) {
            return Some(true);
        }
        stream.write_all(REQUEST.as_bytes()).await.ok()?;
        stream.flush().await.ok()?;
        let mut start = [0; "HTTP/1.1 401".len()];
        stream.read_exact(&mut start).await.ok()?;
        start.starts_with(b"HTTP/1.").then(|| !start.ends_with(b" 401"))
    }
}
