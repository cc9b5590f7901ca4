//! Ends sessions, on whichever nodes hold them.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;

use super::cluster::Cluster;
use super::nodes::FleetNode;
use super::pod_exec::Round;
use crate::admin::kill_client::KillReport;
use crate::admin::protocol::{Ended, Session};
use crate::model::text;
use crate::usage::Usage;

/// The ids travel in the exec's URL.
const IDS_AT_ONCE: usize = 200;
/// The exit code with which 0.2.0 rejects `kill --output`.
const WRONG_USAGE: u8 = 2;

/// For each node, the ids of the sessions to end there.
pub type KillPlan = BTreeMap<String, Vec<u64>>;

/// Each node counts its ids on from its own clock, so two nodes can, rarely, share one.
pub fn plan(
    listed: &[(FleetNode, Vec<Session>)],
    ids: &[u64],
    chosen: impl Fn(&Session) -> bool,
) -> Result<KillPlan> {
    let (mut plan, mut holders) = (KillPlan::new(), BTreeMap::new());
    for (node, sessions) in listed {
        let wanted = |session: &&Session| chosen(session) && (ids.is_empty() || ids.contains(&session.id));
        for session in sessions.iter().filter(wanted) {
            if let Some(other) = holders.insert(session.id, &node.name)
                && !ids.is_empty()
            {
                let (id, node) = (session.id, &node.name);
                bail!(Usage(format!("{other} and {node} each have a session {id}; choose one with --node")));
            }
            plan.entry(node.name.clone()).or_default().push(session.id);
        }
    }
    Ok(plan)
}

impl Cluster {
    /// A session that has ended by itself meanwhile is no failure.
    pub async fn kill(
        &self,
        nodes: &[FleetNode],
        plan: &KillPlan,
        hang_up: bool,
        reason: Option<&str>,
    ) -> Round<Vec<Ended>> {
        let by = format!("--by={}", self.own_name().await.as_deref().unwrap_or("kubectl hangup"));
        let reason = format!("--reason={}", reason.unwrap_or_default());
        let nodes: Vec<_> = nodes.iter().filter(|node| plan.contains_key(&node.name)).cloned().collect();
        self.ask_all(&nodes, async |node, pod| {
            let (mut killed, mut unanswered) = (Vec::new(), Vec::new());
            for ids in plan[&node.name].chunks(IDS_AT_ONCE) {
                let ids: Vec<_> = ids.iter().map(u64::to_string).collect();
                let mut arguments = vec!["kill", "--output=json", &by, &reason];
                arguments.extend(hang_up.then_some("--hang-up"));
                arguments.extend(ids.iter().map(String::as_str));
                let ran = self.run(pod, &arguments).await?;
                if ran.code == WRONG_USAGE {
                    let (exec, rest) =
                        (format!("exec -n {} {}", pod.namespace, pod.name), arguments[4..].join(" "));
                    bail!(
                        "its release is too old for this plugin; run `kubectl {exec} -- hangup kill {rest}`"
                    );
                }
                let (report, _) = ran.reply::<KillReport>()?;
                killed.extend(report.killed);
                unanswered.extend(report.unanswered);
            }
            Ok((killed, unanswered.first().map(|why| anyhow!("{}", text::printable(why)))))
        })
        .await
    }

    /// Who the apiserver takes us for. Every user may ask that, from Kubernetes 1.28 on.
    async fn own_name(&self) -> Option<String> {
        self.kubectl.json::<SelfSubjectReview>(&["auth", "whoami"]).await.ok()?.status?.user_info?.username
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::own_exec::tests::session;

    #[test]
    fn an_id_that_two_nodes_share_ends_nothing() {
        let node = |name: &str| FleetNode { name: name.into(), pods: Vec::new() };
        let listed = [
            (node("a"), vec![session(1, "dev/web", "sh"), session(2, "dev/db", "sh")]),
            (node("b"), vec![session(1, "prod/web", "sh"), session(3, "prod/db", "sh")]),
        ];
        let expected = |a: u64, b: u64| KillPlan::from([("a".into(), vec![a]), ("b".into(), vec![b])]);
        assert!(plan(&listed, &[1, 2], |_| true).unwrap_err().is::<Usage>());
        assert_eq!(plan(&listed, &[2, 3, 4], |_| true).unwrap(), expected(2, 3));
        assert_eq!(plan(&listed, &[], |session| session.pod == "web").unwrap(), expected(1, 1));
        let in_dev = plan(&listed, &[1], |session| session.namespace == "dev").unwrap();
        assert_eq!(in_dev, KillPlan::from([("a".into(), vec![1])]));
    }
}
