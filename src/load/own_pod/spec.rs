//! The pod that a run makes. It passes the restricted Pod Security level.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use crate::load::agenda::RunOptions;
use crate::model::random;

pub const CONTAINER: &str = "main";
const NOBODY: u32 = 65534;
/// The most that the pod takes to read what waits on its port, when it is deleted.
const DRAIN_SECONDS: u32 = 30;

/// The name is chosen here and not by the apiserver, so that we can delete a pod whose creation got no answer.
pub fn pod(image: &str, node: Option<&str>, request: &RunOptions) -> Result<Pod> {
    // If the run is killed outright, the pod ends by itself.
    let seconds = request.longest().as_secs().min(i32::MAX as u64);
    Ok(serde_json::from_value(json!({
        "metadata": {
            "name": format!("hangup-load-{:08x}", random()),
            "labels": {"app.kubernetes.io/name": "hangup-load", "sidecar.istio.io/inject": "false"},
            "annotations": {"linkerd.io/inject": "disabled"},
        },
        "spec": {
            "nodeName": node,
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "restartPolicy": "Never",
            "activeDeadlineSeconds": seconds,
            "terminationGracePeriodSeconds": DRAIN_SECONDS,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": NOBODY,
                "runAsGroup": NOBODY,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [{
                "name": CONTAINER,
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                "command": ["sh", "-c", script(seconds, request.sizes.deaf_port)],
                "resources": {
                    "requests": {"cpu": "50m", "memory": "64Mi"},
                    "limits": {"cpu": "1", "memory": "256Mi"},
                },
                "securityContext": {
                    "allowPrivilegeEscalation": false,
                    "readOnlyRootFilesystem": true,
                    "capabilities": {"drop": ["ALL"]},
                },
            }],
        },
    }))?)
}

/// The pod's first process. It lasts until SIGTERM, or for `seconds`.
///
/// Until then `deaf_port` accepts connections and reads nothing. Afterwards it reads them to their end, because
/// containerd 1.6 never lets go of a blocked port-forward whose server has died, and neither does the kubelet.
fn script(seconds: u64, deaf_port: Option<u16>) -> String {
    let timer = format!("sleep {seconds} & export timer=$!; trap 'kill $timer' TERM");
    // A signal ends the first wait before the timer is reaped.
    let wait = "wait $timer; wait $timer";
    let Some(port) = deaf_port else { return format!("{timer}; {wait}; exit 0") };
    let serve = "while kill -0 $timer; do sleep 1; done 2>/dev/null; exec cat >/dev/null";
    // Busybox is built with one of two `nc`s, and only one of them can be kept to loopback.
    let [local, any] =
        ["-s 127.0.0.1 ", ""].map(|flags| format!("nc {flags}-ll -p {port} -e sh -c '{serve}'"));
    // The states ESTABLISHED and CLOSE_WAIT.
    let connected = format!("grep -qs ':{port:04X} [0-9A-F:]* 0[18] ' /proc/net/tcp*");
    format!("{timer}; ({local} || {any}) 2>/dev/null & {wait}; while {connected}; do sleep 1; done")
}
