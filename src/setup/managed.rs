//! The distributions that own the kubelet's configuration, and what they do about an edit.

use std::path::Path;

pub enum Owner {
    /// The edit works until the file is written anew. This says when.
    Reverts(&'static str),
    /// The edit harms the node. This says how.
    Forbids(&'static str),
}

pub fn owner(config: &Path) -> Option<Owner> {
    let is_in = |places: &[&str]| places.iter().any(|place| config.starts_with(place));
    if is_in(&["/etc/kubernetes/kubelet.conf", "/etc/openshift"]) {
        Some(Owner::Forbids(
            "OpenShift's Machine Config Operator owns this file, and an edit degrades the node",
        ))
    } else if is_in(&["/etc/kubernetes/kubelet/config.json", "/etc/kubernetes/kubelet/config.json.d"]) {
        Some(Owner::Reverts("EKS writes this file anew at each boot"))
    } else if is_in(&["/home/kubernetes"]) {
        Some(Owner::Reverts("GKE writes this file anew at each boot"))
    } else if is_in(&["/var/lib/rancher"]) {
        Some(Owner::Reverts("RKE2 writes this file anew at each start"))
    } else {
        None
    }
}
