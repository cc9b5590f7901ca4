//! The flags that say where the load goes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use kube::config::KubeConfigOptions;

use crate::cli::kubernetes_name;
use crate::host::kubelet;
use crate::kubeconfig;
use crate::load::client::{Credentials, Dialer, PodAddress, TargetPod};
use crate::load::own_pod::{DEFAULT_IMAGE, Site};
use crate::load::sim::{ANY_PORT, Pki, Relay, SimNode};
use crate::takeover::{Guards, Pacing};
use crate::usage::Usage;

#[derive(clap::Args)]
#[command(next_help_heading = "Target")]
pub struct LoadTargetArgs {
    /// The image of the run's own pod: busybox, or one with the same small tools
    #[arg(long, value_name = "IMAGE", value_parser = image, default_value = DEFAULT_IMAGE)]
    #[arg(conflicts_with_all = ["pod", "simulated"])]
    image: String,
    /// The node of the run's own pod [default: the first that is ready and has no taint]
    #[arg(long, value_name = "NAME", value_parser = kubernetes_name, conflicts_with_all = ["pod", "simulated"])]
    node: Option<String>,
    /// Use this running pod, and make none. It needs sh and the usual small tools, as busybox has
    #[arg(long, value_name = "NAME", value_parser = kubernetes_name)]
    pod: Option<String>,
    /// The pod's namespace [default: the context's, or "default"]
    #[arg(long, short, value_name = "NAME", value_parser = kubernetes_name)]
    namespace: Option<String>,
    /// The container of --pod [default: the one that kubectl picks]
    #[arg(long, short, value_name = "NAME", value_parser = kubernetes_name, requires = "pod")]
    #[arg(conflicts_with_all = ["image", "node"])]
    container: Option<String>,
    /// As for kubectl [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// As for kubectl [default: the current context]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,

    /// Dial this kubelet, not the apiserver
    #[arg(long, value_name = "HOST[:PORT]", value_parser = host_and_port, conflicts_with_all = ["kubeconfig", "context"])]
    #[arg(requires_all = ["trust", "pod"], conflicts_with_all = ["image", "node"])]
    kubelet: Option<String>,
    /// What signed the kubelet's certificate
    #[arg(long, value_name = "FILE", requires = "kubelet", group = "trust")]
    certificate_authority: Option<PathBuf>,
    /// Accept any certificate from the kubelet
    #[arg(long, requires = "kubelet", group = "trust")]
    insecure_skip_tls_verify: bool,
    /// The name in the kubelet's certificate, if it is not HOST
    #[arg(long, value_name = "NAME", requires = "kubelet")]
    tls_server_name: Option<String>,
    /// A certificate to show the kubelet
    #[arg(long, value_name = "FILE", requires = "kubelet")]
    client_certificate: Option<PathBuf>,
    /// Its key [default: in the certificate's file]
    #[arg(long, value_name = "FILE", requires = "client_certificate")]
    client_key: Option<PathBuf>,
    /// A bearer token to show the kubelet
    #[arg(long, value_name = "FILE", requires = "kubelet")]
    token_file: Option<PathBuf>,

    /// Start a simulated kubelet on loopback and use that
    #[arg(long, conflicts_with_all = ["pod", "namespace", "container", "kubeconfig", "context", "kubelet"])]
    simulated: bool,
    /// The simulated kubelet's relay [default: current]
    #[arg(long, value_enum, conflicts_with = "pod")]
    relay: Option<Relay>,
    /// Put hangup, with deadlines of seconds, in front of the simulated kubelet
    #[arg(long, conflicts_with = "pod")]
    pub with_hangup: bool,
}

#[expect(clippy::large_enum_variant, reason = "there is one in a run")]
pub enum LoadTarget {
    OwnPod(Site),
    UsersPod(TargetPod),
    /// The node must outlive the pod.
    Simulated(TargetPod, SimNode),
}

impl LoadTargetArgs {
    pub async fn connect(&self) -> Result<LoadTarget> {
        if self.simulated {
            let mut node = SimNode::start(
                ANY_PORT,
                self.relay.unwrap_or(Relay::Current),
                Arc::new(Pki::generate()?),
                None,
            )?;
            if self.with_hangup {
                // The takeover would add a rule to the machine's firewall.
                node.start_proxy(Arc::new(Guards::start(false, Pacing::AsFallback)))?;
            }
            return Ok(LoadTarget::Simulated(node.pod().await?, node));
        }
        if self.with_hangup || self.relay.is_some() {
            return Err(Usage("--with-hangup and --relay need --simulated".into()).into());
        }
        let namespace = |default: &str| self.namespace.as_deref().unwrap_or(default).to_owned();
        let address = |pod: &str, default: &str| PodAddress {
            namespace: namespace(default),
            pod: pod.into(),
            container: self.container.clone(),
        };
        if let (Some(kubelet), Some(pod)) = (&self.kubelet, &self.pod) {
            let endpoint = Dialer::kubelet(kubelet, self.credentials()?)?;
            return Ok(LoadTarget::UsersPod(TargetPod::at_kubelet(endpoint, address(pod, "default")).await?));
        }
        let choice = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = kubeconfig::load(self.kubeconfig.as_deref(), &choice).await?;
        Ok(match &self.pod {
            Some(pod) => {
                let address = address(pod, &config.default_namespace);
                LoadTarget::UsersPod(
                    TargetPod::through_apiserver(Dialer::apiserver(&config)?, address).await?,
                )
            }
            None => LoadTarget::OwnPod(Site {
                namespace: namespace(&config.default_namespace),
                image: self.image.clone(),
                node: self.node.clone(),
                config,
            }),
        })
    }

    /// `None` leaves it to the run, which names itself by whether it finds hangup.
    pub fn label(&self) -> Option<String> {
        let simulated = if self.with_hangup { "simulated, with hangup" } else { "simulated" };
        self.pod.as_deref().or(self.simulated.then_some(simulated)).map(Into::into)
    }

    fn credentials(&self) -> Result<Credentials> {
        let read = |flag: &str, path: &Option<PathBuf>| {
            let read =
                |path: &Path| std::fs::read(path).with_context(|| format!("{flag} {}", path.display()));
            path.as_deref().map(read).transpose()
        };
        let certificate = read("--client-certificate", &self.client_certificate)?;
        let key = read("--client-key", &self.client_key)?.or_else(|| certificate.clone());
        let token = read("--token-file", &self.token_file)?
            .map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        let printable =
            |token: &String| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        anyhow::ensure!(token.iter().all(printable), "--token-file must hold one token and nothing else");
        Ok(Credentials {
            ca: read("--certificate-authority", &self.certificate_authority)?,
            certificate_and_key: certificate.zip(key),
            token,
            server_name: self.tls_server_name.clone(),
        })
    }
}

fn image(text: &str) -> Result<String, &'static str> {
    let plain = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    plain.then(|| text.into()).ok_or("write an image's name, such as busybox:1.37")
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    const USAGE: &str = "write HOST or HOST:PORT, with an IPv6 address in brackets";
    let authority: http::uri::Authority =
        text.strip_prefix("https://").unwrap_or(text).trim_end_matches('/').parse().map_err(|_| USAGE)?;
    match authority.port_u16() {
        _ if authority.host().is_empty() || authority.as_str().contains('@') => Err(USAGE),
        Some(_) => Ok(authority.to_string()),
        None if authority == authority.host() => Ok(format!("{authority}:{}", kubelet::DEFAULT_PORT)),
        None => Err(USAGE),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn never_guesses_at_a_malformed_address() {
        assert_eq!(host_and_port("node1").as_deref(), Ok("node1:10250"));
        assert_eq!(host_and_port("https://[::1]:10260/").as_deref(), Ok("[::1]:10260"));
        for text in
            ["", "::1", ":10250", "node1:99999", "node1:http", "user@node1:1", "http://node1", "node1/exec"]
        {
            assert!(host_and_port(text).is_err(), "{text}");
        }
    }
}
