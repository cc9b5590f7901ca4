//! Decides what makes `status` fail, and what `status --wait` waits for.
//!
//! A DaemonSet's own counts go by each node's oldest pod, which may drain for a day. These rules go by the newest.

use anyhow::{Error, anyhow};
use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use kube::ResourceExt;

use super::nodes::{FleetNode, HangupPod, PodHealth, REVISION};
use super::summary::NodeSummary;

/// What one of the chart's DaemonSets is to run.
pub struct Rollout {
    name: String,
    /// Absent until the controller has seen the DaemonSet's last change.
    revision: Option<String>,
    nodes: usize,
}

impl Rollout {
    fn made(&self, pod: &HangupPod) -> bool {
        self.revision.is_some() && pod.revision == self.revision
    }
}

/// A rollback gives an earlier revision the highest number, and keeps the pods that still have that revision.
pub(super) fn rollouts(sets: &[DaemonSet], revisions: &[ControllerRevision]) -> Vec<Rollout> {
    let rollout = |set: &DaemonSet| {
        let status =
            set.status.as_ref().filter(|status| status.observed_generation >= set.metadata.generation);
        let owned = |it: &&ControllerRevision| {
            it.owner_references().iter().any(|owner| Some(&owner.uid) == set.metadata.uid.as_ref())
        };
        let newest = revisions.iter().filter(owned).max_by_key(|it| it.revision);
        Rollout {
            name: set.name_any(),
            revision: status.and(newest).and_then(|newest| newest.labels().get(REVISION).cloned()),
            nodes: status.map_or(0, |status| status.desired_number_scheduled.try_into().unwrap_or(0)),
        }
    };
    sets.iter().map(rollout).collect()
}

/// What the controller has still to do. `named` says that the operator chose these nodes from the cluster's.
pub fn unfinished(nodes: &[FleetNode], rollouts: &[Rollout], named: bool) -> Vec<Error> {
    if let Some(Rollout { name, .. }) = rollouts.iter().find(|rollout| rollout.revision.is_none()) {
        return vec![anyhow!("DaemonSet {name}: the controller has not seen its last change")];
    }
    let on_node = |node: &FleetNode| {
        let (new, old): (Vec<_>, Vec<_>) =
            node.staying().partition(|pod| rollouts.iter().any(|rollout| rollout.made(pod)));
        let why = match (new.iter().find(|pod| pod.health != PodHealth::Ready), old.first()) {
            (Some(pod), _) => not_ready(pod),
            (None, Some(pod)) => format!("pod {} is not replaced yet", pod.name),
            (None, None) if named && new.is_empty() => "it has no new pod".into(),
            (None, None) => return None,
        };
        Some(anyhow!("node {}: {why}", node.name))
    };
    // Only the controller knows which of the nodes that have no pod should get one.
    let short = |rollout: &Rollout| {
        let made = nodes.iter().filter(|node| node.staying().any(|pod| rollout.made(pod))).count();
        let Rollout { name, nodes: all, .. } = rollout;
        (made < *all && !named)
            .then(|| anyhow!("DaemonSet {name}: {made} of {all} nodes have its newest pod"))
    };
    nodes.iter().filter_map(on_node).chain(rollouts.iter().filter_map(short)).collect()
}

/// The nodes that keep a pod and that it does not protect. A pod is ready on a node that it refuses, too.
pub fn unprotected(answers: &[(FleetNode, NodeSummary)]) -> Vec<Error> {
    let kept: Vec<_> = answers.iter().filter(|(node, _)| node.staying().next().is_some()).collect();
    let on_node = |(node, summary): &&(FleetNode, NodeSummary)| {
        let why = summary.why_not.as_ref().or(summary.unready_process.as_ref())?;
        Some(anyhow!("node {}: {why}", node.name))
    };
    kept.iter().filter_map(on_node).chain(kept.is_empty().then(nobody)).collect()
}

/// What is wrong even in the middle of a rollout, and beside nodes that are left stock.
pub fn faults(answers: &[(FleetNode, NodeSummary)]) -> Vec<Error> {
    let mut faults = Vec::new();
    for (node, summary) in answers {
        let detail = summary.unready_process.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        let failing = node.staying().filter(|pod| pod.health == PodHealth::Failing);
        faults.extend(failing.map(|pod| anyhow!("node {}: {}{detail}", node.name, not_ready(pod))));
    }
    faults.extend(answers.iter().all(|(_, summary)| !summary.protected).then(nobody));
    faults
}

fn nobody() -> Error {
    anyhow!("no node is known to be protected")
}

fn not_ready(pod: &HangupPod) -> String {
    let state = pod.obstacle.as_ref().map(|state| format!(" ({state})")).unwrap_or_default();
    format!("pod {} is not ready{state}", pod.name)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// Each pod is named `REVISION`, `REVISION-starting`, `REVISION-failing` or `REVISION-leaving`.
    fn node(name: &str, pods: &str) -> FleetNode {
        let pod = |pod: &str| HangupPod {
            namespace: "ops".into(),
            name: pod.into(),
            obstacle: None,
            leaving: pod.ends_with("leaving"),
            health: match pod.split_once('-') {
                None => PodHealth::Ready,
                Some((_, "starting")) => PodHealth::Starting,
                Some(_) => PodHealth::Failing,
            },
            revision: pod.split('-').next().map(Into::into),
        };
        FleetNode { name: name.into(), pods: pods.split_whitespace().map(pod).collect() }
    }

    fn set(name: &str, seen: u8, nodes: u8) -> DaemonSet {
        let status = json!({"observedGeneration": seen, "desiredNumberScheduled": nodes});
        from_value(json!({"metadata": {"name": name, "uid": name, "generation": 3}, "status": status}))
            .unwrap()
    }

    fn lines(errors: Vec<Error>) -> String {
        Vec::from_iter(errors.iter().map(Error::to_string)).join("; ")
    }

    fn awaited(sets: &[DaemonSet], a: &str, b: &str, named: bool) -> String {
        let revisions =
            [("main", "new", 3), ("main", "old", 2), ("other", "theirs", 9)].map(|(set, hash, n)| {
                let metadata = json!({"labels": {REVISION: hash}, "ownerReferences": [{"uid": set}]});
                from_value(json!({"metadata": metadata, "revision": n})).unwrap()
            });
        lines(unfinished(&[node("a", a), node("b", b)], &rollouts(sets, &revisions), named))
    }

    #[test]
    fn waits_for_each_new_pod_and_for_no_pod_that_drains() {
        let on_b = |pods| awaited(&[set("main", 3, 2)], "new old-leaving", pods, false);
        let short = "DaemonSet main: 1 of 2 nodes have its newest pod";
        assert_eq!(on_b("new new-leaving"), "");
        assert_eq!(on_b("new-starting old"), "node b: pod new-starting is not ready");
        assert_eq!(on_b("new old"), "node b: pod old is not replaced yet");
        assert_eq!(on_b("old"), format!("node b: pod old is not replaced yet; {short}"));
        assert_eq!([on_b(""), on_b("new-leaving")], [short; 2]);
        assert!(awaited(&[set("main", 2, 2)], "new", "new", false).contains("has not seen"));
    }

    #[test]
    fn a_node_that_the_chart_leaves_out_holds_nothing_unless_it_is_named() {
        for pods in ["", "new-leaving"] {
            assert_eq!(awaited(&[set("main", 3, 1)], "new", pods, false), "");
            assert_eq!(awaited(&[set("main", 3, 5)], "new", pods, true), "node b: it has no new pod");
        }
    }

    #[test]
    fn each_daemonset_of_a_release_has_its_own_revision_and_count() {
        let sets = [set("main", 3, 1), set("other", 3, 1)];
        assert_eq!(awaited(&sets, "new", "theirs", false), "");
        assert_eq!(awaited(&sets, "new", "new", false), "DaemonSet other: 0 of 1 nodes have its newest pod");
    }

    /// What `status --wait` and plain `status` make of one node, which answers as 0.2.0 does but for `changes`.
    fn judged(pods: &str, changes: Value) -> [String; 2] {
        let mut summary = json!({
            "protected": changes["why_not"].is_null(), "release": "0.2.0", "guard": "socket",
            "observes": false, "sessions": 0, "draining_processes": 0,
        });
        summary.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let answers = [(node("a", pods), from_value(summary).unwrap())];
        [lines(unprotected(&answers)), lines(faults(&answers))]
    }

    #[test]
    fn an_old_pod_that_protects_its_node_hides_no_new_one_that_does_not() {
        let (stuck, nobody) = (json!({"unready_process": "no trust"}), nobody().to_string());
        assert_eq!(judged("new old-leaving", json!({})), ["", ""]);
        assert_eq!(judged("new-starting old", stuck.clone()), ["node a: no trust", ""]);
        assert_eq!(judged("new-failing old", stuck)[1], "node a: pod new-failing is not ready: no trust");
        assert_eq!(judged("new", json!({"why_not": "refused"})), ["node a: refused", &nobody]);
        assert_eq!(judged("old-leaving", json!({"why_not": "draining"})), [nobody.as_str(); 2]);
    }
}
