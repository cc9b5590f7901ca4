//! Decides which pod to ask on each node.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use crate::usage::Usage;

/// The name of hangup's container in the chart.
pub(super) const CONTAINER: &str = "hangup";
/// The label that names the version of a DaemonSet's template, on its pods and on its ControllerRevisions.
pub(super) const REVISION: &str = "controller-revision-hash";
/// A younger pod that is not ready may still be starting.
const TIME_TO_START: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone)]
pub struct FleetNode {
    pub name: String,
    /// Best first. During an upgrade there are two, and either answers for both.
    pub pods: Vec<HangupPod>,
}

#[derive(Clone)]
pub struct HangupPod {
    pub namespace: String,
    pub name: String,
    /// Why no exec can run in the pod.
    pub obstacle: Option<String>,
    /// The pod has been deleted, and drains.
    pub leaving: bool,
    pub health: PodHealth,
    pub revision: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodHealth {
    Starting,
    Ready,
    Failing,
}

impl FleetNode {
    /// The chart leaves some nodes out by design, such as a control plane.
    pub fn has_pod(&self) -> bool {
        !self.pods.is_empty()
    }

    /// The pods that have not been deleted.
    pub fn staying(&self) -> impl Iterator<Item = &HangupPod> {
        self.pods.iter().filter(|pod| !pod.leaving)
    }
}

/// Every one of `names` and every node that has one of `pods`, in order.
pub(super) fn arrange(names: Vec<String>, mut pods: Vec<Pod>, now: Timestamp) -> Result<Vec<FleetNode>> {
    // Anyone who may create a pod can give it hangup's label, but few may use the host's network.
    pods.retain(|pod| pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)));
    let namespaces: BTreeSet<_> = pods.iter().filter_map(Pod::namespace).collect();
    if namespaces.len() > 1 {
        let namespaces = Vec::from_iter(namespaces).join(", ");
        bail!(Usage(format!("hangup's pods are in {namespaces}; choose one with --hangup-namespace")));
    }
    pods.sort_by_key(|pod| {
        (pod.metadata.deletion_timestamp.is_some(), std::cmp::Reverse(pod.creation_timestamp()))
    });
    let mut nodes: BTreeMap<_, _> = names.into_iter().map(|name| (name, Vec::new())).collect();
    for pod in &pods {
        if let Some(node) = node_of(pod) {
            let namespace = pod.namespace().unwrap_or_default();
            nodes.entry(node).or_default().push(HangupPod {
                namespace,
                name: pod.name_any(),
                obstacle: obstacle(pod),
                leaving: pod.metadata.deletion_timestamp.is_some(),
                health: health(pod, now),
                revision: pod.labels().get(REVISION).cloned(),
            });
        }
    }
    let node = |(name, mut pods): (String, Vec<HangupPod>)| {
        pods.sort_by_key(|pod| pod.obstacle.is_some());
        FleetNode { name, pods }
    };
    Ok(nodes.into_iter().map(node).collect())
}

/// A DaemonSet's pod that the scheduler has not placed names its node in its affinity.
fn node_of(pod: &Pod) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    spec.node_name.clone().or_else(|| {
        let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
        let required = affinity.required_during_scheduling_ignored_during_execution.as_ref()?;
        let fields = required.node_selector_terms.first()?.match_fields.as_ref()?;
        fields.first()?.values.as_ref()?.first().cloned()
    })
}

fn container(pod: &Pod) -> Option<&ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|container| container.name == CONTAINER)
}

fn health(pod: &Pod, now: Timestamp) -> PodHealth {
    let young = pod.creation_timestamp().is_some_and(|made| now.duration_since(made.0) < TIME_TO_START);
    let restarted = container(pod).is_some_and(|container| container.restart_count > 0);
    match obstacle(pod).as_deref() {
        None if container(pod).is_some_and(|container| container.ready) => PodHealth::Ready,
        None | Some("Pending" | "ContainerCreating" | "PodInitializing") if young && !restarted => {
            PodHealth::Starting
        }
        _ => PodHealth::Failing,
    }
}

fn obstacle(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref();
    let state = container(pod).and_then(|container| container.state.as_ref());
    if state.is_some_and(|state| state.running.is_some()) {
        return None;
    }
    // Where there is an init container, that is the one which fails to get the image.
    let first = status.and_then(|status| status.init_container_statuses.as_ref()?.first()?.state.as_ref());
    let waiting = [first, state].into_iter().find_map(|state| state?.waiting.as_ref()?.reason.clone());
    let ended = || state?.terminated.as_ref()?.reason.clone();
    Some(waiting.or_else(ended).or_else(|| status?.phase.clone()).unwrap_or_else(|| "Pending".into()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(name: &str, minute: u8, change: impl FnOnce(&mut Value)) -> Pod {
        let mut pod = json!({
            "metadata": {"name": name, "namespace": "ops", "creationTimestamp": format!("2026-01-01T00:0{minute}:00Z")},
            "spec": {"nodeName": "a", "hostNetwork": true, "containers": []},
            "status": {"containerStatuses": [{"name": "hangup", "state": {"running": {}}}]},
        });
        change(&mut pod);
        serde_json::from_value(pod).unwrap()
    }

    fn arranged(pods: Vec<Pod>) -> Vec<String> {
        let describe =
            |pod: &HangupPod| format!("{} {}", pod.name, pod.obstacle.as_deref().unwrap_or("runs"));
        let line = |node: &FleetNode| {
            format!("{}: {}", node.name, Vec::from_iter(node.pods.iter().map(describe)).join(", "))
        };
        arrange(vec!["b".into(), "a".into()], pods, Timestamp::MIN).unwrap().iter().map(line).collect()
    }

    #[test]
    fn prefers_the_newest_pod_that_runs_and_is_not_leaving() {
        let crashing = json!({"waiting": {"reason": "CrashLoopBackOff"}});
        let pods = vec![
            pod("broken", 4, |pod| pod["status"]["containerStatuses"][0]["state"] = crashing),
            pod("leaving", 3, |pod| pod["metadata"]["deletionTimestamp"] = json!("2026-01-01T01:00:00Z")),
            pod("old", 1, |_| ()),
            pod("new", 2, |_| ()),
        ];
        assert_eq!(arranged(pods), ["a: new runs, old runs, leaving runs, broken CrashLoopBackOff", "b: "]);
    }

    #[test]
    fn a_pod_that_is_not_ready_is_failing_once_it_has_crashed_or_had_time_to_start() {
        let (running, waiting) = (json!({"running": {}}), |why| json!({"waiting": {"reason": why}}));
        for (minute, state, ready, restarts, expected) in [
            (1, running.clone(), true, 3, PodHealth::Ready),
            (5, running.clone(), false, 0, PodHealth::Starting),
            (5, waiting("ContainerCreating"), false, 0, PodHealth::Starting),
            (4, running.clone(), false, 0, PodHealth::Failing),
            (5, running, false, 1, PodHealth::Failing),
            (5, waiting("ErrImagePull"), false, 0, PodHealth::Failing),
            (5, json!({"terminated": {"reason": "Error"}}), false, 0, PodHealth::Failing),
        ] {
            let status =
                json!([{"name": "hangup", "state": state, "ready": ready, "restartCount": restarts}]);
            let pod = pod("a", minute, |pod| pod["status"]["containerStatuses"] = status.clone());
            assert_eq!(health(&pod, "2026-01-01T00:05:30Z".parse().unwrap()), expected, "{minute} {status}");
        }
    }

    #[test]
    fn a_pod_that_waits_for_the_scheduler_belongs_to_its_node() {
        let waiting = pod("waiting", 1, |pod| {
            let field = json!({"key": "metadata.name", "operator": "In", "values": ["b"]});
            let terms = json!({"nodeSelectorTerms": [{"matchFields": [field]}]});
            pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] = terms;
            pod["spec"]["nodeName"] = Value::Null;
            pod["status"] = json!({"phase": "Pending"});
        });
        assert_eq!(arranged(vec![waiting]), ["a: ", "b: waiting Pending"]);
    }

    #[test]
    fn a_pod_that_only_wears_the_label_does_not_speak_for_a_node() {
        let pretender = pod("pretender", 2, |pod| pod["spec"]["hostNetwork"] = json!(false));
        assert_eq!(arranged(vec![pod("real", 1, |_| ()), pretender]), ["a: real runs", "b: "]);
        let elsewhere = pod("other", 2, |pod| pod["metadata"]["namespace"] = json!("dev"));
        let error =
            arrange(Vec::new(), vec![pod("real", 1, |_| ()), elsewhere], Timestamp::MIN).err().unwrap();
        assert!(error.is::<Usage>() && error.to_string().contains("dev, ops"), "{error}");
    }
}
