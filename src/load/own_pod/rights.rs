//! Asks the apiserver for every right that the run will need, before anything is made.

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Client};

use super::ask;
use crate::load::agenda::RunOptions;
use crate::load::scenario::Scenario;
use crate::load::stream::Protocol;

const METRICS: &str = "nodes/proxy";

/// The error names each right that is missing.
pub async fn check(client: &Client, request: &RunOptions, namespace: &str, node: Option<&str>) -> Result<()> {
    let reviews = &Api::<SelfSubjectAccessReview>::all(client.clone());
    let lack = async |(verb, path): (&str, &str)| -> Result<Option<String>> {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            namespace: (path != METRICS).then(|| namespace.into()),
            name: node.filter(|_| path == METRICS).map(Into::into),
            ..ResourceAttributes::default()
        };
        let spec =
            SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let allowed =
            ask(reviews.create(&PostParams::default(), &review)).await?.status.is_some_and(|it| it.allowed);
        Ok((!allowed).then(|| match path {
            METRICS => format!(
                "{verb} {path}, for the kubelet's metrics (--no-metrics does without, and finds no leaks)"
            ),
            _ => format!("{verb} {path} in the namespace {namespace}"),
        }))
    };
    let lacks = try_join_all(needed(request).into_iter().map(lack)).await.context("checking your rights")?;
    let missing: Vec<_> = lacks.into_iter().flatten().collect();
    ensure!(missing.is_empty(), "you lack the right to {}", missing.join("; to "));
    Ok(())
}

fn needed(request: &RunOptions) -> Vec<(&'static str, &'static str)> {
    let mut rights = vec![("create", "pods"), ("get", "pods"), ("delete", "pods")];
    let forwards = request.metrics && request.scenarios.contains(&Scenario::BlockedForward);
    for stream in ["pods/exec"].into_iter().chain(forwards.then_some("pods/portforward")) {
        rights.push(("create", stream));
        rights.extend((request.style.protocol == Protocol::WebSocket).then_some(("get", stream)));
    }
    rights.extend(request.metrics.then_some(("get", METRICS)));
    rights
}
