//! The kubelet's sockets that are stuck towards the runtime, and the processes left behind them.

mod execs;
#[cfg(test)]
pub mod scene;
pub mod table;

use std::time::{Duration, Instant};

use anyhow::Context;

use super::{AuditConfig, Finding, FindingKind, ReclaimOutcome, Remedy, Sessions};
use crate::host::cri::Runtime;
use crate::host::process::Process;
use crate::host::{kubelet, sock_diag, some_of};
use crate::model::duration;
pub use execs::OpenSession;
use table::{Clients, RuntimeLeg, SocketTable};

const NEEDS: &str = "this needs root in the node's network and PID namespaces";

/// Returns the findings, and what it could not judge.
pub fn survey(
    config: &AuditConfig,
    runtime: &Runtime,
    sessions: Sessions<'_>,
) -> anyhow::Result<(Vec<Finding>, Vec<String>)> {
    let table = SocketTable::new(sock_diag::dump().context("cannot list sockets")?);
    let port = config.runtime.kubelet_port;
    let kubelet = kubelet::holder(table.listeners(port))
        .with_context(|| format!("no kubelet in view listens on port {port} (--kubelet-port); {NEEDS}"))?;
    let server =
        Process(runtime.pid().with_context(|| format!("the runtime's process is not in view; {NEEDS}"))?);
    let held =
        |process: Process| process.sockets().with_context(|| format!("cannot read the sockets of {process}"));
    let (kubelet_holds, runtime_holds) = (held(kubelet)?, held(server)?);

    let now = Instant::now();
    let (mut legs, others): (Vec<_>, _) =
        table.legs().into_iter().partition(|leg| runtime_holds.contains(&leg.listener.inode));
    // Such as conmon-rs, which serves streams itself.
    let blocked_elsewhere = others.iter().filter(|leg| {
        kubelet_holds.contains(&leg.near.inode)
            && leg.is_stuck()
            && now.saturating_duration_since(leg.last_moved()) >= config.min_age
    });
    let mut unjudged: Vec<_> = blocked_elsewhere
        .map(|leg| {
            format!("the kubelet is blocked writing to {}, where {server} does not listen", leg.near.remote)
        })
        .collect();
    // hangup holds the streams of the sessions that it has taken over, and those keep their commands too.
    let streams = legs.clone();
    legs.retain(|leg| kubelet_holds.contains(&leg.near.inode));
    let clients = table.clients(port, &legs, |socket| kubelet_holds.contains(&socket.inode));
    let stuck = legs.iter().filter(|leg| leg.is_stuck());
    let mut findings: Vec<_> = stuck.map(|leg| judge(leg, &clients, config.stall_timeout, now)).collect();
    findings.sort_by(|a, b| a.subject.cmp(&b.subject));
    let stranded = |leg: &RuntimeLeg<'_>| kubelet_holds.contains(&leg.near.inode) && clients.is_stranded(leg);
    let silences: Vec<_> =
        streams.iter().filter(|leg| !stranded(leg)).map(|leg| leg.near.last_received.elapsed()).collect();
    let (orphans, doubt) = execs::survey(runtime, server, &silences, &sessions(), config.min_age)?;
    findings.extend(orphans);
    unjudged.extend(doubt);
    Ok((findings, unjudged))
}

pub fn reclaim(socket: &sock_diag::SocketCookie) -> anyhow::Result<ReclaimOutcome> {
    Ok(if sock_diag::destroy(socket)? { ReclaimOutcome::Reclaimed } else { ReclaimOutcome::Gone })
}

fn judge(
    leg: &RuntimeLeg<'_>,
    clients: &Clients<'_>,
    stall_timeout: Option<Duration>,
    now: Instant,
) -> Finding {
    let age = now.saturating_duration_since(leg.last_moved());
    let mut owners = clients.possible_owners(leg).map(|client| client.remote).peekable();
    let destroy = Remedy::DestroySocket(leg.near.handle.clone());
    let (kind, client, remedy) = if owners.peek().is_none() {
        (FindingKind::StrandedSocket, "no open connection to the kubelet can be its client".into(), destroy)
    } else {
        let remedy = match stall_timeout {
            Some(timeout) if age >= timeout => destroy,
            Some(timeout) => {
                Remedy::Leave(format!("it has stalled for less than {}", duration::format(timeout)))
            }
            None => Remedy::Leave(
                "a dead client and a command that is slow to read look the same from the node; \
                 `reclaim --stall-timeout D` destroys those that have stalled for D"
                    .into(),
            ),
        };
        (
            FindingKind::StalledSocket,
            format!("its client may be {}, still connected", some_of(owners)),
            remedy,
        )
    };
    Finding {
        evidence: vec![
            format!("the kubelet has {} bytes that the runtime does not take", leg.near.unsent),
            client,
        ],
        progress: leg.progress(),
        ..Finding::new(kind, format!("{} -> {}", leg.near.local, leg.near.remote), age, remedy)
    }
}

#[cfg(test)]
mod tests {
    use super::scene::{KUBELET_PORT, SocketScene};
    use super::*;

    fn verdict(scene: &SocketScene, stall_timeout: Option<u64>) -> (FindingKind, bool) {
        let table = scene.table();
        let legs = table.legs();
        let (timeout, now) = (stall_timeout.map(Duration::from_secs), scene.start + Duration::from_secs(600));
        let finding = judge(&legs[0], &table.clients(KUBELET_PORT, &legs, |_| true), timeout, now);
        (finding.kind, finding.remedy.plan().is_ok())
    }

    #[test]
    fn a_connected_client_is_cut_only_by_a_stall_timeout_that_has_passed() {
        let mut scene = SocketScene::default();
        scene.blocked(0);
        assert_eq!(verdict(&scene, None), (FindingKind::StalledSocket, false));
        assert_eq!(verdict(&scene, Some(601)), (FindingKind::StalledSocket, false));
        assert_eq!(verdict(&scene, Some(600)), (FindingKind::StalledSocket, true));
        scene.sessions[0].client = None;
        assert_eq!(verdict(&scene, None), (FindingKind::StrandedSocket, true));
    }
}
