//! Carries a followed log in a task of its own, which lists it, resumes it, and says why if it ends early.
//!
//! An apiserver ends its own response cleanly when ours breaks. So the only way to tell its client is a last line.

mod outlet;
mod source;
mod stamping;

use std::sync::Arc;

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH};
use http::{Response, request};
use hyper::body::Incoming;
use jiff::Timestamp;
use tokio::time::Instant;

use super::body::Body;
use super::client::Client;
use super::pool::PoolLease;
use super::raw_target::target;
use super::{Proxy, audit_line, within};
use crate::identity::Identity;
use crate::logs::{self, LogQuery, Setback};
use crate::model::{About, Reason, ResumeOutcome, Target};
use crate::telemetry::catalog;
use outlet::LogOutlet;
use source::{LogReply, LogSource, QUIET};

pub struct FollowedLog {
    proxy: Arc<Proxy>,
    client: Arc<Client>,
    about: Arc<About>,
    /// `None` if the request passes unchanged.
    source: Option<LogSource>,
}

impl FollowedLog {
    /// `None` for any other request. Makes `head` ask for timestamps if the log can then be resumed.
    pub async fn prepare(
        proxy: &Arc<Proxy>,
        client: &Arc<Client>,
        identity: &Identity,
        head: &mut request::Parts,
        bodiless: bool,
    ) -> Option<Box<Self>> {
        let (path, query) = target::path_and_query(head);
        let log = Target::parse_logs(&path).filter(|_| logs::follows(&query))?;
        // The kubelet redirects an unclean path, and would show the changed query in its answer.
        let clean =
            !path.contains(['%', '#']) && path.split('/').skip(1).all(|it| !["", ".", ".."].contains(&it));
        let usual = proxy.resume_logs && bodiless && clean && target::carried(head).is_none();
        let mut query = LogQuery::parse(&query, Timestamp::now()).filter(|_| usual);
        // No kubelet compresses a log, and a last line could not be added if one did.
        head.headers.remove(ACCEPT_ENCODING);
        if let Some(stamped) = query.as_ref().and_then(|query| query.stamped.as_ref()) {
            let exact = Box::pin(stamping::is_once_a_line(proxy, identity, &head.headers)).await;
            match source::with_query(&head.uri, stamped).filter(|_| exact) {
                Some(uri) => head.uri = uri,
                None => query = None,
            }
        }
        let (proxy, client) = (proxy.clone(), client.clone());
        let about = audit_line::about(log, &client, identity, &head.headers);
        let source = query.map(|query| LogSource {
            proxy: proxy.clone(),
            client: client.clone(),
            head: head.clone(),
            query,
        });
        Some(Box::new(Self { proxy, client, about, source }))
    }

    /// Takes the kubelet's 200.
    pub fn start(self: Box<Self>, mut response: Response<Incoming>, lease: PoolLease) -> Response<Body> {
        response.headers_mut().remove(CONTENT_LENGTH);
        let (outlet, body) = LogOutlet::new(self.proxy.registry.list_log(self.about.clone()));
        response.map(|incoming| {
            tokio::spawn(self.run(LogReply::new(incoming, lease), outlet));
            body
        })
    }

    async fn run(self: Box<Self>, reply: LogReply, outlet: LogOutlet) {
        let relay = async {
            match &self.source {
                Some(source) => relay_and_resume(source, reply, &outlet).await,
                None => relay(reply, &outlet).await,
            }
        };
        let cut = tokio::select! {
            biased;
            why = outlet.log().ended() => Some(why.to_owned()),
            () = self.proxy.cutting_logs.cancelled() => Some(Reason::Shutdown.message().into()),
            () = outlet.closed() => return,
            result = relay => result.inspect_err(count).err().map(|outcome| outcome.message().into()),
        };
        match cut {
            Some(why) => outlet.cut(&why, &self.client).await,
            None => outlet.finish().await,
        }
    }
}

async fn relay(mut reply: LogReply, outlet: &LogOutlet) -> Result<(), ResumeOutcome> {
    while let Some(bytes) = reply.next().await.map_err(|_| ResumeOutcome::NotTried)? {
        outlet.send(bytes).await;
    }
    Ok(())
}

/// A kubelet watches for a rotation only once it has read to the file's end, and a starting kubelet rotates. It may
/// therefore follow a file that nobody writes any more. So when a resumed log has caught up, its overlap must still
/// be in the current file.
async fn relay_and_resume(
    source: &LogSource,
    mut reply: LogReply,
    outlet: &LogOutlet,
) -> Result<(), ResumeOutcome> {
    let mut cursor = source.query.cursor();
    let mut unconfirmed_since: Option<Instant> = None;
    loop {
        let next = within(unconfirmed_since.map(|_| QUIET), reply.next()).await;
        let ended = matches!(next, Some(Ok(None)));
        let caught_up = match next {
            Some(Ok(Some(mut bytes))) => {
                while let Some(piece) = cursor.pass(&mut bytes) {
                    outlet.send(piece).await;
                }
                unconfirmed_since.is_some_and(|since| since.elapsed() >= QUIET)
                    && cursor.newest_time().is_some_and(is_recent)
            }
            Some(Ok(None)) | None => true,
            Some(Err(_)) if !cursor.has_overlap() => return Err(ResumeOutcome::NotTried),
            Some(Err(_)) => {
                drop((reply, cursor.take_held()));
                outlet.log().progress().resuming = true;
                reply = Box::pin(logs::until_resumed(|| source.find(&cursor, true))).await?;
                outlet.log().progress().resuming = false;
                count(&ResumeOutcome::Resumed);
                unconfirmed_since = Some(Instant::now());
                false
            }
        };
        if caught_up
            && unconfirmed_since.take().is_some()
            && Box::pin(source.find(&cursor, false)).await.err() == Some(Setback::NoOverlap)
        {
            return Err(ResumeOutcome::NoOverlap);
        }
        if ended {
            outlet.send(cursor.take_held()).await;
            return Ok(());
        }
    }
}

fn is_recent(time: Timestamp) -> bool {
    Timestamp::now().duration_since(time).unsigned_abs() < QUIET
}

fn count(outcome: &ResumeOutcome) {
    catalog::LOG_RESUMES.counter([outcome.label()]).increment(1);
}
