//! Ends sessions, on whichever nodes hold them.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};

use super::cluster::Cluster;
use super::nodes::Node;
use super::remote::{Ran, Reply, Round};
use crate::admin::kill::{FATE_PREFIX, UNKNOWN_ID};
use crate::admin::protocol::Session;
use crate::model::text;
use crate::usage::Usage;

/// The ids travel in the exec's URL.
const IDS_AT_ONCE: usize = 200;

/// For each node, the ids of the sessions to end there.
pub type Plan = BTreeMap<String, Vec<u64>>;

/// The sessions that one node has ended, each with what it says became of the command.
pub type Killed = BTreeMap<u64, Option<String>>;

/// Each node counts its ids on from its own clock, so two nodes can, rarely, share one.
pub fn plan(listed: &[(Node, Vec<Session>)], ids: &[u64], chosen: impl Fn(&Session) -> bool) -> Result<Plan> {
    let (mut plan, mut holders) = (Plan::new(), BTreeMap::new());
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
    pub async fn kill(&self, nodes: &[Node], plan: &Plan, hang_up: bool) -> Round<Killed> {
        let nodes: Vec<_> = nodes.iter().filter(|node| plan.contains_key(&node.name)).cloned().collect();
        self.ask_all(&nodes, async |node, pod| {
            let (mut killed, mut shortfall) = (Killed::new(), None);
            for ids in plan[&node.name].chunks(IDS_AT_ONCE) {
                let ids: Vec<_> = ids.iter().map(u64::to_string).collect();
                let mut arguments = vec!["kill"];
                arguments.extend(hang_up.then_some("--hang-up"));
                arguments.extend(ids.iter().map(String::as_str));
                let ran = self.run(pod, &arguments).await?;
                let (more, failure) = read(&ran);
                killed.extend(more);
                shortfall = shortfall.or(failure);
            }
            Ok((killed, shortfall))
        })
        .await
    }
}

/// Reads what `hangup kill` of any release prints. A session that has ended by itself meanwhile is no failure.
fn read(ran: &Ran) -> Reply<Killed> {
    let output = String::from_utf8_lossy(&ran.output);
    let ids = output.lines().filter_map(|line| line.strip_prefix("killed ")?.parse().ok());
    let mut killed: Killed = ids.map(|id| (id, None)).collect();
    let mut failure = None;
    for (line, message) in ran.errors.lines().zip(ran.messages()) {
        let about_a_session = || {
            let (id, fate) = line.strip_prefix(FATE_PREFIX)?.split_once(": ")?;
            Some((id.parse().ok()?, fate))
        };
        match about_a_session() {
            Some((id, fate)) => _ = killed.entry(id).and_modify(|it| *it = Some(text::printable(fate))),
            None if message.starts_with(UNKNOWN_ID) => {}
            None => _ = failure.get_or_insert_with(|| anyhow!("{}", text::printable(message))),
        }
    }
    let silent = ran.messages().next().is_none().then(|| ran.complaint());
    (killed, failure.or(silent).filter(|_| ran.code != 0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::asker::tests::session;

    #[test]
    fn an_id_that_two_nodes_share_ends_nothing() {
        let node = |name: &str| Node { name: name.into(), pods: Vec::new() };
        let listed = [
            (node("a"), vec![session(1, "dev/web", "sh"), session(2, "dev/db", "sh")]),
            (node("b"), vec![session(1, "prod/web", "sh"), session(3, "prod/db", "sh")]),
        ];
        let expected = |a: u64, b: u64| Plan::from([("a".into(), vec![a]), ("b".into(), vec![b])]);
        assert!(plan(&listed, &[1, 2], |_| true).unwrap_err().is::<Usage>());
        assert_eq!(plan(&listed, &[2, 3, 4], |_| true).unwrap(), expected(2, 3));
        assert_eq!(plan(&listed, &[], |session| session.pod == "web").unwrap(), expected(1, 1));
        let in_dev = plan(&listed, &[1], |session| session.namespace == "dev").unwrap();
        assert_eq!(in_dev, Plan::from([("a".into(), vec![1])]));
    }

    #[test]
    fn tells_a_commands_fate_from_a_failure() {
        let said = |code, errors: &str| {
            let (killed, failure) =
                read(&Ran { code, output: b"killed 1\nkilled 2\n".into(), errors: errors.into() });
            (killed, failure.map(|error| error.to_string()))
        };
        let fate = "hangup: session 1: its command may run on: two match\n";
        let killed = Killed::from([(1, Some("its command may run on: two match".into())), (2, None)]);
        assert_eq!(said(0, fate), (killed.clone(), None));
        let gone = format!("{fate}hangup: {UNKNOWN_ID} 3\n");
        assert_eq!(said(1, &gone), (killed.clone(), None));
        assert_eq!(said(1, &format!("{gone}hangup: no answer\n")), (killed, Some("no answer".into())));
        assert!(said(137, "").1.unwrap().contains("137"));
    }
}
