//! Asks the cluster what it runs, what kubectl would speak to it, and whether hangup is on the node.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::agenda::{RunOptions, Survey};
use super::client::{ClientStyle, FoundHangup, RefusedUpgrade, TargetPod};
use super::program::PodProgram;
use super::results::KubectlPath;
use super::scenario::Scenario;
use super::stream::Protocol;
use crate::model::text;
use crate::wire::dialect::{V4, V5};

/// The first minor version whose kubectl tries WebSocket.
const WEBSOCKET_SINCE: u32 = 30;
const RUNNING: &str = "running `env` and `sh` in the pod";

/// Fails if the scenarios cannot run in the pod.
pub async fn take(pod: &TargetPod, request: &RunOptions) -> Result<Survey> {
    let mut survey = Survey { versions: pod.versions().await, ..Survey::default() };
    let mut hangup = None;
    if pod.behind_apiserver() {
        match follow_kubectl(pod, request.style, survey.versions.apiserver.as_deref()).await {
            Ok((path, found)) => (survey.kubectl, hangup) = (Some(path), found),
            Err(error) if request.follows_kubectl => return Err(error.context(RUNNING)),
            // The protocol that the user has chosen may still work.
            Err(_) => {}
        }
    }
    let style = request.style_for(&survey);
    let missing = pod.output(style, PodProgram::MissingTools).await.context(RUNNING)?;
    let missing = missing.split_whitespace().collect::<Vec<_>>().join(", ");
    ensure!(missing.is_empty(), "the pod lacks {}; use a busybox image", text::printable(&missing));

    if hangup.is_none() || style.protocol == Protocol::Spdy {
        hangup = match find_hangup(pod, style).await {
            // A run in the user's pod outwaits hangup's deadlines anyway. A run in its own pod must know them.
            Err(_) if !request.own_pod => None,
            answer => answer.context("asking whether hangup is on the node")?,
        };
    }
    (survey.hangup, survey.versions.hangup) = hangup.map(|found| (found.deadlines, found.version)).unzip();
    if let Some(port) = request.sizes.deaf_port.filter(|_| request.own_pod) {
        survey.deaf_port_closed = pod.output(style, PodProgram::Listeners { port }).await?.is_empty();
    }
    survey.kubelet_idle = kubelet_idle(pod, request).await;
    Ok(survey)
}

pub async fn kubelet_idle(pod: &TargetPod, request: &RunOptions) -> Option<Duration> {
    if request.sizes.idle_timeout.is_some() || !request.scenarios.contains(&Scenario::IdlePings) {
        return None;
    }
    pod.idle_timeout().await.ok()
}

/// Does what a kubectl of the apiserver's version does. A translator writes its own 101, which shows no hangup.
async fn follow_kubectl(
    pod: &TargetPod,
    style: ClientStyle,
    apiserver: Option<&str>,
) -> Result<(KubectlPath, Option<FoundHangup>)> {
    if !tries_websocket(apiserver) {
        return Ok((KubectlPath::Spdy, None));
    }
    match pod.probe(ClientStyle { protocol: Protocol::WebSocket, ..style }, V5).await {
        Ok(None) => Ok((KubectlPath::Translated, None)),
        Ok(found) => Ok((KubectlPath::WebSocket, found)),
        Err(error) if error.is::<RefusedUpgrade>() => Ok((KubectlPath::Spdy, None)),
        Err(error) => Err(error),
    }
}

fn tries_websocket(version: Option<&str>) -> bool {
    let minor = version.and_then(|version| version.split('.').nth(1)?.parse::<u32>().ok());
    minor.is_none_or(|minor| minor >= WEBSOCKET_SINCE)
}

/// An apiserver passes the node's 101 on only where it does not translate, so this asks for version 4.
async fn find_hangup(pod: &TargetPod, style: ClientStyle) -> Result<Option<FoundHangup>> {
    match pod.probe(ClientStyle { protocol: Protocol::Spdy, ..style }, V4).await {
        Err(_) if style.protocol == Protocol::WebSocket => pod.probe(style, V4).await,
        answer => answer,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kubectl_known_to_be_old_does_without_websocket() {
        assert!(!tries_websocket(Some("v1.29.15-eks-1a2b3c")));
        for version in [Some("v1.30.0"), Some("v1.100.1+k3s1"), Some("nightly"), None] {
            assert!(tries_websocket(version), "{version:?}");
        }
    }
}
