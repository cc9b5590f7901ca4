//! Finds the cluster and the operator's credentials for it.

use std::path::Path;

use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

/// Looks where kubectl would, unless `path` names a file.
pub async fn load(path: Option<&Path>, context: Option<&str>) -> Result<kube::Config, KubeconfigError> {
    let options = KubeConfigOptions { context: context.map(Into::into), ..KubeConfigOptions::default() };
    // Like kubectl, pass over the files of the list that do not exist.
    let list = std::env::var_os("KUBECONFIG");
    let listed: Vec<_> = list.iter().flat_map(std::env::split_paths).filter(|path| path.exists()).collect();
    let file = match path {
        Some(path) => Kubeconfig::read_from(path),
        None if listed.is_empty() => Kubeconfig::read(),
        None => {
            listed.iter().try_fold(Kubeconfig::default(), |all, path| all.merge(Kubeconfig::read_from(path)?))
        }
    };
    // Use the pod's service account only when no kubeconfig has been asked for.
    let asked = path.is_some() || context.is_some() || list.is_some();
    if file.is_err()
        && !asked
        && let Ok(config) = kube::Config::incluster()
    {
        return Ok(config);
    }
    kube::Config::from_custom_kubeconfig(file?, &options).await
}
