//! The runtime's streaming URLs. Each stands for one request that the kubelet has allowed, and is good once.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use http::Uri;

use crate::model::{lock, random};

/// The real runtime's limits.
const LIFE: Duration = Duration::from_secs(60);
const MAX_UNSPENT: usize = 1000;

#[derive(Default)]
pub struct Tokens(Mutex<HashMap<String, (Uri, Instant)>>);

impl Tokens {
    /// Stands for the kubelet's CRI call. Returns a path such as `/exec/TOKEN`.
    pub fn issue(&self, asked: Uri) -> Result<Uri> {
        let route = asked.path().split('/').nth(1).unwrap_or_default().to_lowercase();
        let path = format!("/{route}/{:08x}{:08x}", random(), random());
        let mut unspent = lock(&self.0);
        unspent.retain(|_, (_, issued)| issued.elapsed() < LIFE);
        ensure!(unspent.len() < MAX_UNSPENT, "maximum number of in-flight requests exceeded");
        unspent.insert(path.clone(), (asked, Instant::now()));
        Ok(path.parse()?)
    }

    /// Uses up the token in `path`, and returns the URI that the kubelet was asked for.
    pub fn spend(&self, path: &str) -> Option<Uri> {
        lock(&self.0).remove(path).filter(|(_, issued)| issued.elapsed() < LIFE).map(|(asked, _)| asked)
    }
}
