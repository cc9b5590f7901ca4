//! Asks the kubelet for a log again, as the caller who first asked for it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{StatusCode, Uri, request};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use rustls::pki_types::UnixTime;

use crate::logs::{Cursor, LogQuery, Missed, Setback};
use crate::proxy::Proxy;
use crate::proxy::ask::ask_once;
use crate::proxy::body::Body;
use crate::proxy::client::Client;
use crate::proxy::pool::PoolLease;

/// A kubelet that sends nothing for this long has probably read to the file's end.
pub const QUIET: Duration = Duration::from_secs(1);
/// Most overlaps lie within this many entries of the end, which spares the kubelet sending the whole file.
const RECENT_ENTRIES: u32 = 2000;

pub struct LogSource {
    pub proxy: Arc<Proxy>,
    pub client: Arc<Client>,
    pub head: request::Parts,
    pub query: LogQuery,
}

/// The body of one 200.
pub struct LogReply {
    /// What came after the overlap, in the same read.
    early: Option<Bytes>,
    body: Incoming,
    _lease: PoolLease,
}

impl LogSource {
    /// A reply that goes on exactly where `cursor` stands.
    pub async fn find(&self, cursor: &Cursor, follow: bool) -> Result<LogReply, Setback> {
        match self.find_within(cursor, follow, Some(RECENT_ENTRIES)).await {
            Err(Setback::NoOverlap) => self.find_within(cursor, follow, None).await,
            found => found,
        }
    }

    async fn find_within(
        &self,
        cursor: &Cursor,
        follow: bool,
        tail: Option<u32>,
    ) -> Result<LogReply, Setback> {
        // A quiet log that lacks the overlap shows that only to a request that ends.
        let missed = async {
            if follow {
                tokio::time::sleep(QUIET).await;
                if self.replay(cursor, false, tail).await.err() == Some(Setback::NoOverlap) {
                    return;
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            found = self.replay(cursor, follow, tail) => found,
            () = missed => Err(Setback::NoOverlap),
        }
    }

    async fn replay(&self, cursor: &Cursor, follow: bool, tail: Option<u32>) -> Result<LogReply, Setback> {
        // The caller's certificate may have expired, or lost its CA, since the log began.
        let identity = self.proxy.identity.identify(&self.client.presented, UnixTime::now());
        let identity = identity.map_err(|_| Setback::Unreachable)?;
        let mut head = self.head.clone();
        head.uri = with_query(&head.uri, &self.query.again(follow, tail)).ok_or(Setback::NoOverlap)?;
        let answer = ask_once(&self.proxy, &identity, head, Body::default()).await;
        let (response, lease) = answer.map_err(|_| Setback::Unreachable)?;
        if response.status() != StatusCode::OK {
            return Err(Setback::Status(response.status().as_u16()));
        }
        let (mut reply, mut replay) =
            (LogReply::new(response.into_body(), lease), cursor.replay(tail.is_some()));
        loop {
            let mut bytes =
                reply.next().await.map_err(|_| Setback::Unreachable)?.ok_or(Setback::NoOverlap)?;
            if replay.skip(&mut bytes).map_err(|Missed| Setback::NoOverlap)? {
                return Ok(LogReply { early: Some(bytes), ..reply });
            }
        }
    }
}

impl LogReply {
    pub fn new(body: Incoming, lease: PoolLease) -> Self {
        Self { early: None, body, _lease: lease }
    }

    /// `None` at the proper end. Dropping the future loses nothing.
    pub async fn next(&mut self) -> hyper::Result<Option<Bytes>> {
        match self.early.take() {
            Some(early) => Ok(Some(early)),
            None => {
                Ok(self.body.frame().await.transpose()?.map(|frame| frame.into_data().unwrap_or_default()))
            }
        }
    }
}

pub fn with_query(uri: &Uri, query: &str) -> Option<Uri> {
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(format!("{}?{query}", uri.path()).try_into().ok()?);
    Uri::from_parts(parts).ok()
}
