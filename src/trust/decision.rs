//! Decides whether our CA may go into the kubelet's client CA file. In any doubt it may not.

#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use super::facts::{CaFile, Facts, Options, SeenKubelet, SeenProgram};
use crate::host::kubelet::settings::KubeletSettings;
use crate::identity::Files;
use crate::model::{Obstacle, StockCause};
use crate::setup::APPLY_AND_RESTART;

/// The kubelet's `--config` and its client CA file, on workers where no other server takes that file for callers.
const WORKER_LAYOUTS: [(Option<&str>, &str); 5] = [
    // kubeadm and kind
    (Some("/var/lib/kubelet/config.yaml"), "/etc/kubernetes/pki/ca.crt"),
    // EKS on Amazon Linux 2023
    (Some("/etc/kubernetes/kubelet/config.json"), "/etc/kubernetes/pki/ca.crt"),
    // GKE on Container-Optimized OS
    (Some("/home/kubernetes/kubelet-config.yaml"), "/etc/srv/kubernetes/pki/ca-certificates.crt"),
    // AKS, with a configuration file and with flags alone
    (Some("/etc/default/kubeletconfig.json"), "/etc/kubernetes/certs/ca.crt"),
    (None, "/etc/kubernetes/certs/ca.crt"),
];
/// With an external CA there is no `ca.key`, but there are the others.
const CONTROL_PLANE_KEYS: [&str; 4] = ["ca.key", "ca-key.pem", "apiserver.key", "sa.key"];

#[derive(Debug, PartialEq, Eq)]
pub enum TrustPlan {
    /// Keep our CA in this file, and serve with this certificate and key.
    Append { ca_file: PathBuf, serving: (PathBuf, PathBuf) },
    /// The kubelet reads the bundle of `hangup setup`, so nothing needs to be written.
    UseSetup(Files),
}

pub fn decide(facts: &Facts, options: &Options) -> Result<TrustPlan, Obstacle> {
    if let Some(files) = set_up(facts) {
        return Ok(TrustPlan::UseSetup(files.clone()));
    }
    if let Some(sign) = sign_of_control_plane(facts) {
        let fix = match facts.kubelets[..] {
            [] => "leave it stock: `hangup setup` cannot reach this kind of kubelet either".into(),
            _ => format!(
                "leave it stock, or run `{APPLY_AND_RESTART}` on it; the chart then needs autoTrust.keepSetup"
            ),
        };
        return Err(Obstacle::refusal(
            StockCause::ControlPlane,
            format!("it may be a control plane node: {sign}"),
            fix,
        ));
    }
    let settings = match (&facts.kubelets[..], &options.vouched) {
        ([], _) if !facts.programs.iter().any(holds_kubelet) => {
            return Err(fault("no kubelet is running; a pod needs hostPID to see it"));
        }
        ([], None) => {
            return Err(unknown_layout("the kubelet runs in a container or inside another program"));
        }
        ([], Some(_)) => None,
        ([kubelet], None) => Some(known_worker(kubelet, options)?),
        ([kubelet], Some(_)) => Some(kubelet.settings.as_ref().map_err(out_of_view)?),
        (_, _) => return Err(fault("several kubelets are running")),
    };
    facts.manifests.as_ref().map_err(out_of_view)?;
    let file = facts.ca_file.as_ref().ok_or_else(|| fault("the kubelet has no client CA file"))?;
    let file = file.as_ref().map_err(out_of_view)?;
    let shown = file.path.display();
    if options.vouched.is_none() && file.linked {
        return Err(unknown_layout(&format!("{shown} is linked to another file")));
    }
    if let Some(settings) = settings.filter(|_| !file.is_kubelets) {
        let its = settings.client_ca().map_or("none".into(), |setting| setting.path.display().to_string());
        let detail = format!("--auto-trust-file is {shown}, but the kubelet's client CA file is {its}");
        return Err(Obstacle::refusal(
            StockCause::WrongFile,
            detail,
            "name the kubelet's file, if no apiserver takes it as its client CA",
        ));
    }
    let serving = options.serving.as_ref().or(settings.map(|settings| &settings.serving));
    let serving = serving
        .ok_or_else(|| fault("this kubelet's settings are out of view; give --tls-cert and --tls-key"))?;
    Ok(TrustPlan::Append { ca_file: file.path.clone(), serving: serving.clone() })
}

fn set_up(facts: &Facts) -> Option<&Files> {
    let [SeenKubelet { settings: Ok(settings), .. }] = &facts.kubelets[..] else { return None };
    facts.setup.as_ref().filter(|files| settings.client_ca().is_ok_and(|its| its.path == files.client_ca))
}

/// The path of the file proves nothing: on kubeadm the apiserver's has the same.
fn sign_of_control_plane(facts: &Facts) -> Option<String> {
    let file = facts.ca_file.iter().flatten();
    let key_beside = |file: &CaFile| {
        let is_sign = |other: &&PathBuf| is_key(other, file) && !is_microk8s_leftover(other, file, facts);
        file.neighbours.iter().find(is_sign).cloned()
    };
    let key = file.filter_map(key_beside).next();
    let process = facts.programs.iter().find(|program| program.may_read_file && holds_apiserver(program));
    let manifest = facts.manifests.iter().flatten().find(|(path, text)| {
        path.file_stem().is_some_and(|name| name == "kube-apiserver") || text.contains("--etcd-servers")
    });
    (key.map(|key| format!("{} is here", key.display())))
        .or(process.map(|program| format!("an apiserver is running, as {}", program.name)))
        .or(manifest.map(|(path, _)| format!("{} is an apiserver's manifest", path.display())))
}

fn is_key(other: &Path, file: &CaFile) -> bool {
    let own = file.path.with_extension("key");
    other.file_name() == own.file_name() || CONTROL_PLANE_KEYS.iter().any(|name| other.ends_with(name))
}

/// A MicroK8s node keeps the key of its first CA when it joins a cluster as a worker. It gets the cluster's CA under
/// another name, which only workers have, and no key for it.
fn is_microk8s_leftover(key: &Path, file: &CaFile, facts: &Facts) -> bool {
    let is_worker = |program: &SeenProgram| program.name == "kubelite" && !holds_apiserver(program);
    key.ends_with("certs/ca.key")
        && file.path.ends_with("certs/ca.remote.crt")
        && !file.linked
        && facts.programs.iter().any(is_worker)
}

fn holds_apiserver(program: &SeenProgram) -> bool {
    let says = |wanted| program.command_line.split(' ').any(|word| word == wanted);
    match &*program.name {
        "kubelet" => false,
        "kubelite" => !says("--start-control-plane=false"),
        "k3s-server" | "microshift" => true,
        name => {
            name.starts_with("kube-apiserver")
                || ["server", "controller", "apiserver", "kube-apiserver"].into_iter().any(says)
        }
    }
}

/// Seeing one shows that we see the node's processes, and so would see an apiserver.
fn holds_kubelet(program: &SeenProgram) -> bool {
    ["kubelet", "kubelite", "hyperkube", "k3s"].iter().any(|start| program.name.starts_with(start))
}

fn known_worker<'a>(kubelet: &'a SeenKubelet, options: &Options) -> Result<&'a KubeletSettings, Obstacle> {
    let config = kubelet.config.as_deref();
    let layouts = || WORKER_LAYOUTS.iter().filter(|(its, _)| its.map(Path::new) == config);
    if let Some(config) = config.filter(|_| layouts().next().is_none()) {
        return Err(unknown_layout(&format!("the kubelet's configuration is {}", config.display())));
    }
    let settings = kubelet.settings.as_ref().map_err(out_of_view)?;
    match settings.client_ca().map(|setting| &setting.path) {
        Ok(path) if layouts().any(|(_, its)| path == Path::new(its)) => Ok(settings),
        Ok(path) if *path == options.state_dir.bundle() => Err(Obstacle::refusal(
            StockCause::AwaitingSetup,
            format!(
                "the kubelet reads the bundle of `hangup setup`, but {} is not in view",
                options.state_dir.state_file().display()
            ),
            "set the chart's autoTrust.keepSetup, or run `hangup setup --undo` on the node and do as it says",
        )),
        Ok(path) => Err(unknown_layout(&format!("the kubelet's client CA file is {}", path.display()))),
        Err(_) => Err(Obstacle::refusal(
            StockCause::UnknownLayout,
            "the kubelet has no client CA file",
            "leave it stock, or give the kubelet an authentication.x509.clientCAFile",
        )),
    }
}

fn unknown_layout(what: &str) -> Obstacle {
    Obstacle::refusal(
        StockCause::UnknownLayout,
        format!("--auto-trust does not know this node's layout: {what}"),
        "if no apiserver takes the kubelet's client CA file as its client CA, name that file with \
         --auto-trust-file, which is the chart's autoTrust.file",
    )
}

fn out_of_view(why: &String) -> Obstacle {
    fault(&format!("{why}; for a pod, the chart's autoTrust.distribution and hostPaths say what is mounted"))
}

fn fault(detail: &str) -> Obstacle {
    Obstacle::Fault(detail.into())
}
