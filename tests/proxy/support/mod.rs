//! The real binary between a scripted client and a scripted kubelet. Nothing here comes from `src/`.

mod connection;
mod frames;
mod hangup;
mod http;
mod kubelet;
mod peer;
mod pki;
mod rig;

use std::time::{Duration, Instant};

pub use connection::{Connection, End, Head, dial};
pub use frames::{Frame, Wire, spdy_control, spdy_data, websocket_frame};
pub use futures_util::future::join_all;
pub use hangup::Hangup;
pub use http::{Aborted, Client, Incoming, Version};
pub use kubelet::{Kubelet, Request};
pub use peer::{Peer, Stream};
pub use pki::{Authority, Credential, Pki};
pub use rig::{Ask, Rig, Session, Via};
pub use serde_json::{Value, json};
pub use tokio::join;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Only a hang takes this long, however busy the machine is.
const PATIENCE: Duration = Duration::from_secs(40);

pub async fn patiently<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub async fn eventually<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    patiently(what, async {
        loop {
            match look().await {
                Some(found) => return found,
                None => pause(20).await,
            }
        }
    })
    .await
}

pub async fn pause(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis)).await;
}

/// Runs `background` for as long as `work` takes, even if it finishes first.
pub async fn during<T>(background: impl Future, work: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        value = work => value,
        () = async { background.await; std::future::pending().await } => unreachable!(),
    }
}

#[track_caller]
pub fn assert_waited(since: Instant, millis: u64) {
    let waited = since.elapsed();
    assert!(waited >= Duration::from_millis(millis), "took only {waited:?}, not {millis} ms");
}

/// Noise whose period is a prime, so that a lost or repeated frame shows.
pub fn pattern(len: usize) -> Vec<u8> {
    const PERIOD: usize = 65_521;
    let noise = |at: usize| ((at * at * 31 + at * 7919) >> 5) as u8;
    let mut bytes = (0..len.min(PERIOD)).map(noise).collect::<Vec<_>>().repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn assert_same(got: &[u8], sent: &[u8]) {
    assert_eq!(got.len(), sent.len(), "the lengths differ");
    assert!(got == sent, "the bytes differ");
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Every field of `expected` has that value in `line`.
#[track_caller]
pub fn assert_fields(line: &Value, expected: Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(line.get(name), Some(value), "{name} in {line}");
    }
}
