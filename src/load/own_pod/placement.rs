//! Chooses the node. Nodes are tried in order of name, so that the runs before and after an install meet the same kubelet.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::{ask, unless};

const FORBIDDEN: u16 = 403;
/// How many nodes are looked at, and how many of them may be full before the scheduler chooses.
const LISTED: u32 = 100;
const TRIED: usize = 3;

/// The nodes to try in turn: at least one. `None` stands for the scheduler's choice.
pub async fn nodes(client: &Client, wanted: Option<&str>) -> Result<Vec<Option<String>>> {
    let api = Api::<Node>::all(client.clone());
    if let Some(name) = wanted {
        // A pod for a node that does not exist would only wait.
        ask(async { unless(FORBIDDEN, api.get_metadata(name).await) }).await.context("--node")?;
        return Ok(vec![Some(name.into())]);
    }
    let linux = ListParams::default().labels("kubernetes.io/os=linux").limit(LISTED);
    let listed = ask(async { unless(FORBIDDEN, api.list(&linux).await) }).await?;
    let open = listed.into_iter().flatten().filter(takes_any_pod).take(TRIED);
    Ok(open.map(|node| Some(node.name_any())).chain([None]).collect())
}

/// Naming a node goes round the scheduler, so this respects what the scheduler would.
fn takes_any_pod(node: &Node) -> bool {
    let spec = node.spec.clone().unwrap_or_default();
    let tainted = spec.taints.iter().flatten().any(|taint| taint.effect != "PreferNoSchedule");
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let ready = conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True");
    ready && !tainted && spec.unschedulable != Some(true)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn passes_over_nodes_that_are_cordoned_tainted_or_not_ready() {
        let taint = |effect| json!({"taints": [{"key": "k", "effect": effect}]});
        for (spec, ready, open) in [
            (json!({}), "True", true),
            (taint("PreferNoSchedule"), "True", true),
            (taint("NoSchedule"), "True", false),
            (json!({"unschedulable": true}), "True", false),
            (json!({}), "Unknown", false),
        ] {
            let node = json!({"spec": spec, "status": {"conditions": [{"type": "Ready", "status": ready}]}});
            assert_eq!(takes_any_pod(&serde_json::from_value(node.clone()).unwrap()), open, "{node}");
        }
    }
}
