//! The caller's side of a followed log.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::proxy::body::Body;
use crate::proxy::client::Client;
use crate::session::{LogHandle, LogListing};

/// Pieces that may wait for the caller. Each is at most one read from the kubelet.
const QUEUE: usize = 2;
/// After this long, a caller that has not taken its last line no longer holds up a drain.
const LAST_LINE_PATIENCE: Duration = Duration::from_secs(5);
const UNSENT_POLL: Duration = Duration::from_millis(250);

pub struct LogOutlet {
    listing: LogListing,
    pieces: mpsc::Sender<Bytes>,
    mid_line: AtomicBool,
}

/// Its drop shows that hyper has written the text.
struct LastLine {
    text: String,
    _written: oneshot::Sender<()>,
}

impl LogOutlet {
    pub fn new(listing: LogListing) -> (Self, Body) {
        let (pieces, receiver) = mpsc::channel(QUEUE);
        (Self { listing, pieces, mid_line: AtomicBool::new(false) }, Body::fed_by(receiver))
    }

    pub fn log(&self) -> &LogHandle {
        &self.listing.log
    }

    /// Completes when the caller has gone.
    pub async fn closed(&self) {
        self.pieces.closed().await;
    }

    pub async fn send(&self, piece: Bytes) {
        let (len, Some(&last)) = (piece.len(), piece.last()) else { return };
        if let Err(TrySendError::Full(piece)) = self.pieces.try_send(piece) {
            self.log().progress().blocked = true;
            let _ = self.pieces.send(piece).await;
        }
        self.mid_line.store(last != b'\n', Ordering::Relaxed);
        let mut progress = self.log().progress();
        progress.bytes_out += len as u64;
        (progress.last_payload, progress.blocked) = (std::time::Instant::now(), false);
    }

    pub async fn finish(self) {
        drop(self.listing);
        let _ = self.pieces.send(Bytes::new()).await;
    }

    /// Writes the last line, and then breaks the response off, so that a direct caller sees a failure too.
    pub async fn cut(self, why: &str, client: &Client) {
        let Self { listing, pieces, mid_line } = self;
        drop(listing);
        let start = if mid_line.into_inner() { "\n" } else { "" };
        let text = format!("{start}hangup: this log is incomplete: {why}\n");
        // A break discards what hyper, h2 and rustls still hold, so it must wait for the line to have left them.
        let delivery = async {
            let (_written, written) = oneshot::channel();
            let _ = pieces.send(Bytes::from_owner(LastLine { text, _written })).await;
            let _ = written.await;
            while !client.multiplexed
                && !pieces.is_closed()
                && client.socket.health().is_some_and(|health| health.unsent > 0)
            {
                sleep(UNSENT_POLL).await;
            }
        };
        let mut delivery = std::pin::pin!(delivery);
        if timeout(LAST_LINE_PATIENCE, &mut delivery).await.is_err() {
            let _unread = client.unread_logs.clone();
            delivery.await;
        }
    }
}

impl AsRef<[u8]> for LastLine {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}
