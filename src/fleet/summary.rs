//! One node in one line, from what its processes say. This is the JSON of `hangup status`.

use serde::{Deserialize, Serialize};

use crate::admin::protocol::ProcessStatus;

#[derive(Serialize, Deserialize)]
pub struct NodeSummary {
    /// New sessions go through hangup.
    pub protected: bool,
    pub why_not: Option<String>,
    pub release: String,
    /// `takeover`, `unproven`, `pacer` or `none`. Empty for a process of 0.2.0.
    pub guard: String,
    /// Why sessions are not taken over.
    pub guard_obstacle: Option<String>,
    pub observes: bool,
    /// How the kubelet comes to trust hangup: `auto`, `setup` or `flags`.
    pub trust: Option<String>,
    /// Set when hangup leaves the node stock on purpose, to the cause that its metric names.
    pub refused: Option<String>,
    pub sessions: usize,
    /// Earlier processes that still hold sessions.
    pub draining_processes: usize,
    /// Why a process that is not draining does not protect the node, though another may.
    pub unready_process: Option<String>,
}

impl NodeSummary {
    /// Speaks for the process that gets the traffic. Absent if there is no process.
    pub fn new(processes: &[ProcessStatus], sessions: usize) -> Option<Self> {
        let process =
            processes.iter().min_by_key(|process| (why_not(process).is_some(), process.draining))?;
        let unready_process = processes.iter().filter(|process| !process.draining).find_map(why_not);
        let (why_not, handling) = (why_not(process), process.handling.as_ref());
        Some(Self {
            protected: why_not.is_none(),
            why_not,
            release: process.release.clone(),
            guard: handling.map(|handling| handling.guard.clone()).unwrap_or_default(),
            guard_obstacle: handling.and_then(|handling| handling.guard_obstacle.clone()),
            observes: process.observing,
            trust: process.trust.clone(),
            refused: process.refused.as_ref().map(|refused| refused.cause.clone()),
            sessions,
            draining_processes: processes.iter().filter(|process| process.draining).count(),
            unready_process,
        })
    }
}

fn why_not(process: &ProcessStatus) -> Option<String> {
    let (own, kubelets) = (process.addresses.listen.port(), process.addresses.upstream.port());
    match (&process.not_ready, process.redirect_active) {
        _ if process.draining => Some("hangup is draining".into()),
        (Some(why), _) => Some(why.clone()),
        (None, Some(true)) => None,
        (None, Some(false)) => Some("the redirect is off".into()),
        (None, None) => {
            (own != kubelets).then(|| format!("hangup does not steer port {kubelets} to its port {own}"))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A process that protects its node, but for `changes`.
    fn process(changes: Value) -> ProcessStatus {
        let mut process = json!({
            "addresses": {"listen": "0.0.0.0:10260", "upstream": "127.0.0.1:10250", "metrics": "127.0.0.1:10261"},
            "draining": false,
            "redirect_active": true,
            "release": "1",
            "observing": false,
        });
        process.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        serde_json::from_value(process).unwrap()
    }

    fn why(changes: &[Value]) -> Option<String> {
        let summary = NodeSummary::new(&Vec::from_iter(changes.iter().cloned().map(process)), 0).unwrap();
        assert_eq!(summary.protected, summary.why_not.is_none());
        summary.why_not
    }

    #[test]
    fn a_node_is_protected_only_while_its_traffic_comes_to_a_ready_process() {
        assert_eq!(why(&[json!({})]), None);
        assert_eq!(why(&[json!({"not_ready": "no trust"})]).unwrap(), "no trust");
        assert_eq!(why(&[json!({"redirect_active": false})]).unwrap(), "the redirect is off");
        assert!(why(&[json!({"redirect_active": null})]).unwrap().contains("does not steer"));
        assert!(why(&[json!({"draining": true})]).unwrap().contains("draining"));
        // During an upgrade, the process with the traffic speaks.
        assert_eq!(why(&[json!({"draining": true}), json!({})]), None);
        assert_eq!(why(&[json!({"not_ready": "starting"}), json!({})]), None);
        assert_eq!(why(&[json!({"draining": true}), json!({"not_ready": "no trust"})]).unwrap(), "no trust");
    }

    #[test]
    fn a_process_that_cannot_serve_shows_beside_one_that_can_unless_it_drains() {
        let beside =
            |other| NodeSummary::new(&[process(json!({})), process(other)], 0).unwrap().unready_process;
        assert_eq!(beside(json!({"not_ready": "no trust"})).unwrap(), "no trust");
        assert_eq!(beside(json!({"not_ready": "draining", "draining": true})), None);
    }

    #[test]
    fn a_refused_node_says_why_and_an_observing_one_says_so() {
        let refused = json!({"cause": "control_plane", "detail": "a CA's key", "fix": ""});
        let changes =
            json!({"refused": refused, "not_ready": "a CA's key", "observing": true, "release": "9"});
        let summary = NodeSummary::new(&[process(changes)], 0).unwrap();
        assert_eq!(summary.why_not.unwrap(), "a CA's key");
        assert_eq!(summary.refused.unwrap(), "control_plane");
        assert_eq!((summary.observes, summary.release.as_str()), (true, "9"));
    }
}
