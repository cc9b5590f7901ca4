//! Each distribution's layout, as its provisioning sources describe it.

use super::*;
use crate::host::kubelet::Invocation;
use crate::setup::{Folder, StateDir};

const KUBEADM_CA: &str = "/etc/kubernetes/pki/ca.crt";
const WRITES: &str = "writes";

#[derive(Clone, Copy)]
struct Distribution {
    /// Each is a process's name, and then its arguments.
    processes: &'static [&'static str],
    /// Whether a process named `kubelet` runs on the host itself.
    on_host: bool,
    config: Option<&'static str>,
    ca_file: &'static str,
    beside: &'static [&'static str],
    manifests: &'static [(&'static str, &'static str)],
}

const KUBEADM: Distribution = Distribution {
    processes: &["kubelet"],
    on_host: true,
    config: Some("/var/lib/kubelet/config.yaml"),
    ca_file: KUBEADM_CA,
    beside: &[],
    manifests: &[],
};
const AKS: Distribution = Distribution {
    config: None,
    ca_file: "/etc/kubernetes/certs/ca.crt",
    beside: &["apiserver.crt", "client.crt", "client.key", "kubeletserver.crt", "kubeletserver.key"],
    ..KUBEADM
};
const K3S: Distribution = Distribution {
    processes: &["k3s-agent /usr/local/bin/k3s agent"],
    on_host: false,
    ca_file: "/var/lib/rancher/k3s/agent/client-ca.crt",
    beside: &["server-ca.crt", "client-kubelet.key", "serving-kubelet.key"],
    ..KUBEADM
};
const RKE2: Distribution = Distribution {
    processes: &["rke2 agent", "kubelet"],
    on_host: true,
    config: None,
    ca_file: "/var/lib/rancher/rke2/agent/client-ca.crt",
    ..K3S
};
const TALOS: Distribution = Distribution { on_host: false, ..KUBEADM };
const MICROK8S: Distribution = Distribution {
    processes: &["kubelite --start-control-plane=false"],
    on_host: false,
    ca_file: "/var/snap/microk8s/current/certs/ca.remote.crt",
    beside: &["ca.crt", "ca.key", "kubelet.key", "server.key", "serviceaccount.key"],
    ..KUBEADM
};

impl Distribution {
    fn facts(self) -> Facts {
        let words = |line: &str| line.split(' ').map(String::from).collect::<Vec<_>>();
        let arguments = words(&format!("kubelet --client-ca-file={}", self.ca_file));
        let settings =
            KubeletSettings::started_as(&Invocation { arguments, ..Invocation::default() }).unwrap();
        let kubelet = SeenKubelet { config: self.config.map(Into::into), settings: Ok(settings) };
        let program = |line: &&str| SeenProgram {
            name: words(line).remove(0),
            command_line: (*line).into(),
            may_read_file: true,
        };
        let path = PathBuf::from(self.ca_file);
        let neighbours =
            self.beside.iter().map(|name| path.with_file_name(name)).chain([path.clone()]).collect();
        Facts {
            programs: self.processes.iter().map(program).collect(),
            kubelets: self.on_host.then_some(kubelet).into_iter().collect(),
            ca_file: Some(Ok(CaFile { path, linked: false, is_kubelets: self.on_host, neighbours })),
            manifests: Ok(self.manifests.iter().map(|(name, text)| (name.into(), (*text).into())).collect()),
            setup: None,
        }
    }
}

fn options(vouched: Option<&str>) -> Options {
    Options {
        vouched: vouched.map(Into::into),
        serving: vouched.map(|_| ("/serving.crt".into(), "/serving.key".into())),
        state_dir: Folder::new(&StateDir { state_dir: "/var/lib/hangup".into() }).unwrap(),
    }
}

/// By itself, and with the operator vouching for the file.
fn outcomes(facts: &Facts) -> [&'static str; 2] {
    [None, Some(facts.ca_path().and_then(Path::to_str).unwrap_or("/ca.crt"))].map(|vouched| {
        match decide(facts, &options(vouched)) {
            Ok(TrustPlan::Append { .. }) => WRITES,
            Ok(TrustPlan::UseSetup(_)) => "uses setup",
            Err(obstacle) => obstacle.cause().map_or("fault", StockCause::label),
        }
    })
}

fn changed(change: impl FnOnce(&mut Facts)) -> [&'static str; 2] {
    let mut facts = KUBEADM.facts();
    change(&mut facts);
    outcomes(&facts)
}

fn file(facts: &mut Facts) -> &mut CaFile {
    facts.ca_file.as_mut().unwrap().as_mut().unwrap()
}

#[test]
fn writes_on_known_workers() {
    let gke = Distribution {
        config: Some("/home/kubernetes/kubelet-config.yaml"),
        ca_file: "/etc/srv/kubernetes/pki/ca-certificates.crt",
        manifests: &[("kube-proxy.manifest", "kube-proxy --master=https://10.0.0.2")],
        ..KUBEADM
    };
    for (name, node) in [
        ("kubeadm, kind", KUBEADM),
        (
            "a local balancer",
            Distribution { manifests: &[("kube-apiserver-proxy.yaml", "kube-apiserver")], ..KUBEADM },
        ),
        ("EKS", Distribution { config: Some("/etc/kubernetes/kubelet/config.json"), ..KUBEADM }),
        ("GKE", gke),
        ("AKS", AKS),
        ("AKS with a file", Distribution { config: Some("/etc/default/kubeletconfig.json"), ..AKS }),
    ] {
        assert_eq!(outcomes(&node.facts()), [WRITES; 2], "{name}");
    }
    let serving = ("/var/lib/kubelet/pki/kubelet.crt".into(), "/var/lib/kubelet/pki/kubelet.key".into());
    assert_eq!(
        decide(&KUBEADM.facts(), &options(None)),
        Ok(TrustPlan::Append { ca_file: KUBEADM_CA.into(), serving })
    );
}

#[test]
fn writes_on_other_workers_only_when_vouched_for() {
    let openshift = Distribution {
        config: Some("/etc/kubernetes/kubelet.conf"),
        ca_file: "/etc/kubernetes/kubelet-ca.crt",
        ..KUBEADM
    };
    for (name, node) in [
        ("Bottlerocket", Distribution { config: Some("/etc/kubernetes/kubelet/config"), ..KUBEADM }),
        ("k3s", K3S),
        ("RKE2", RKE2),
        ("Talos", TALOS),
        ("OpenShift", openshift),
        ("microk8s", MICROK8S),
        ("kubeadm with a file of its own", Distribution { ca_file: "/etc/pki/clients.crt", ..KUBEADM }),
    ] {
        assert_eq!(outcomes(&node.facts()), ["unknown_layout", WRITES], "{name}");
    }
    assert_eq!(changed(|facts| file(facts).linked = true), ["unknown_layout", WRITES]);
}

#[test]
fn any_one_sign_of_a_control_plane_refuses_even_a_vouched_file() {
    for (name, node) in [
        ("the CA's key", Distribution { beside: &["ca.key"], ..KUBEADM }),
        ("a key named like the file", Distribution { beside: &["client-ca.key"], ..K3S }),
        ("an external CA", Distribution { beside: &["apiserver.key"], ..KUBEADM }),
        ("a process", Distribution { processes: &["kubelet", "kube-apiserver"], ..KUBEADM }),
        ("a manifest", Distribution { manifests: &[("kube-apiserver.yaml", "")], ..KUBEADM }),
        (
            "a renamed manifest",
            Distribution { manifests: &[("api.json", "\"--etcd-servers=x\"")], ..KUBEADM },
        ),
        ("k3s", Distribution { processes: &["k3s-server"], ..K3S }),
        ("k3s, starting", Distribution { processes: &["k3s --debug server"], ..K3S }),
        ("RKE2", Distribution { processes: &["rke2 server", "kubelet"], ..RKE2 }),
        ("Talos", Distribution { processes: &["kubelet", "kube-apiserver"], ..TALOS }),
        ("microk8s", Distribution { processes: &["kubelite --start-control-plane=true"], ..MICROK8S }),
        ("microk8s, by default", Distribution { processes: &["kubelite"], ..MICROK8S }),
        ("microk8s, with kubelite down", Distribution { processes: &["kubelet"], ..MICROK8S }),
        (
            "microk8s's own CA",
            Distribution { ca_file: "/var/snap/microk8s/current/certs/ca.crt", ..MICROK8S },
        ),
        ("hyperkube", Distribution { processes: &["kubelet", "hyperkube apiserver"], ..KUBEADM }),
    ] {
        assert_eq!(outcomes(&node.facts()), ["control_plane"; 2], "{name}");
    }
}

#[test]
fn an_apiserver_that_cannot_reach_the_file_is_no_sign() {
    let tenants =
        SeenProgram { name: "kube-apiserver".into(), command_line: String::new(), may_read_file: false };
    assert_eq!(changed(|facts| facts.programs.push(tenants)), [WRITES; 2]);
}

#[test]
fn whatever_cannot_be_seen_is_a_fault() {
    let unseen = || "cannot read it".to_owned();
    assert_eq!(outcomes(&Distribution { processes: &[], ..TALOS }.facts()), ["fault"; 2]);
    assert_eq!(changed(|facts| facts.manifests = Err(unseen())), ["fault"; 2]);
    assert_eq!(changed(|facts| facts.ca_file = Some(Err(unseen()))), ["fault"; 2]);
    assert_eq!(changed(|facts| facts.kubelets[0].settings = Err(unseen())), ["fault"; 2]);
    assert_eq!(changed(|facts| facts.kubelets.extend(KUBEADM.facts().kubelets)), ["fault"; 2]);
}

#[test]
fn a_vouched_file_must_be_the_kubelets() {
    assert_eq!(changed(|facts| file(facts).is_kubelets = false)[1], "wrong_file");
}

#[test]
fn a_node_that_has_been_set_up_uses_that_even_on_a_control_plane() {
    const BUNDLE: &str = "/var/lib/hangup/kubelet-client-ca.crt";
    let setup = || Some(Files { client_ca: BUNDLE.into(), ..Files::default() });
    let mut facts = Distribution { ca_file: BUNDLE, ..KUBEADM }.facts();
    assert_eq!(outcomes(&facts)[0], "awaiting_setup");
    facts.setup = setup();
    facts.programs.push(SeenProgram {
        name: "kube-apiserver".into(),
        command_line: String::new(),
        may_read_file: true,
    });
    assert_eq!(outcomes(&facts), ["uses setup"; 2]);
    // `kubeadm upgrade` points the kubelet at the cluster's file again.
    assert_eq!(changed(|facts| facts.setup = setup()), [WRITES; 2]);
}
