//! Names the user behind each session, from the requests that the apiserver logged.
//!
//! The apiserver passes on no id of a request. So a user is named only when nobody else's request fits.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use jiff::{SignedDuration, Timestamp};

use super::apiserver_log::{Asker, DELETE, LoggedRequest, PodName};
use super::past_session::{ApiUser, PastSession};
use crate::model::Via;
use crate::model::cause::Mishap;

/// How far the clocks of an apiserver and a node may differ.
const SKEW: SignedDuration = SignedDuration::from_secs(1);
/// How long an apiserver may take to pass a request on.
const DELAY: SignedDuration = SignedDuration::from_secs(10);
const POD_DELETED: &str = "pod_deleted";

/// One pod's requests, as a sweep through time meets them.
#[derive(Default)]
struct PodRequests {
    coming: VecDeque<LoggedRequest>,
    /// For each asker, when its requests were received and completed, oldest first.
    recent: BTreeMap<Asker, VecDeque<(Timestamp, Option<Timestamp>)>>,
    deletions: Vec<(Timestamp, ApiUser)>,
}

/// `requests` has the oldest first. `apiserver` is the name in the certificate that it shows to kubelets.
pub fn name(sessions: &mut [PastSession], requests: Vec<LoggedRequest>, apiserver: &str) {
    let mut pods = HashMap::<PodName, PodRequests>::new();
    for request in requests {
        let pod = pods.entry(request.pod.clone()).or_default();
        match request.asker.action == DELETE {
            true => pod.deletions.push((request.received, request.asker.user)),
            false => pod.coming.push_back(request),
        }
    }
    let mut in_order = Vec::from_iter(sessions);
    in_order.sort_by_cached_key(|session| session.requested());
    for session in in_order {
        let pod = pods.entry((session.namespace.clone(), session.pod.clone())).or_default();
        // Any other caller can forge the headers that a request is matched by.
        let direct = session.caller.as_deref() != Some(apiserver);
        session.users = if direct { Vec::new() } else { pod.users_of(session) };
        let matched = match session.users.len() {
            0 if direct => "direct",
            0 => "none",
            1 => "one",
            _ => "ambiguous",
        };
        session.matched = Some(matched.into());
        if let Some(user) = pod.deleter_during(session).filter(|_| session.cause == Mishap::Sigkill.label()) {
            session.cause = POD_DELETED.into();
            session.explanation = "the command was killed as its pod was deleted".into();
            session.killed_by = Some(user.to_string());
        }
    }
}

impl PodRequests {
    /// Sessions must come in order of time. Each request then enters `recent` once, and leaves it once.
    fn users_of(&mut self, session: &PastSession) -> Vec<ApiUser> {
        let since = |time| session.requested().duration_since(time);
        while let Some(request) = self.coming.pop_front_if(|request| since(request.received) >= -SKEW) {
            self.recent.entry(request.asker).or_default().push_back((request.received, request.completed));
        }
        let is_over = |(received, completed): &mut (Timestamp, Option<Timestamp>)| {
            since(*received) > DELAY || completed.is_some_and(|completed| since(completed) > SKEW)
        };
        self.recent.retain(|_, requests| {
            while requests.pop_front_if(is_over).is_some() {}
            !requests.is_empty()
        });
        let mut fitting = Vec::from_iter(self.recent.iter_mut().filter(|(asker, _)| fits(asker, session)));
        // A request opens one session, so the only one that fits this session is no other's.
        if let [(_, requests)] = &mut fitting[..]
            && requests.len() == 1
        {
            requests.clear();
        }
        Vec::from_iter(BTreeSet::from_iter(fitting.iter().map(|(asker, _)| asker.user.clone())))
    }

    fn deleter_during(&self, session: &PastSession) -> Option<&ApiUser> {
        let first = self.deletions.partition_point(|(time, _)| session.start.duration_since(*time) > SKEW);
        let (time, user) = self.deletions.get(first)?;
        (time.duration_since(session.end?) <= SKEW).then_some(user)
    }
}

fn fits(asker: &Asker, session: &PastSession) -> bool {
    let agree =
        |one: &Option<String>, other: &Option<String>| one.is_none() || other.is_none() || one == other;
    // An apiserver that translates WebSocket passes on none of the user's headers.
    let claims_fit = session.via != Via::Relay.label()
        || agree(&asker.address, &session.claimed_address)
            && agree(&asker.user_agent, &session.claimed_user_agent);
    let container_fits = asker.container.as_ref().is_none_or(|name| *name == session.container);
    asker.action == session.kind && asker.tty == session.tty && container_fits && claims_fit
}
