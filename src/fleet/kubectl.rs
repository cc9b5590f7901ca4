//! Runs the operator's own kubectl, which makes every request of the plugin.
//!
//! So each kubeconfig, proxy, credential and right that works for kubectl works here. One `kubectl proxy` would be
//! cheaper, but it dials an exec directly even where the kubeconfig or `HTTPS_PROXY` names a proxy.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use super::credential_helper::CredentialHelper;
use crate::model::{duration, text};

/// Enough for a node's whole history, and for a list of 5,000 pods.
const MAX_OUTPUT: usize = 256 << 20;
const MAX_ERRORS: usize = 1 << 20;

/// Flags for kubectl, each as its long name and its value.
#[derive(Clone, Default)]
pub struct KubectlFlags(pub Vec<(&'static str, String)>);

impl KubectlFlags {
    /// As in kubectl, the last value counts, and an empty one is none.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|flag| flag.0 == name).map(|flag| flag.1.as_str()).filter(|it| !it.is_empty())
    }
}

pub(super) struct Kubectl {
    flags: KubectlFlags,
    timeout: Option<Duration>,
    helper: Option<CredentialHelper>,
    /// The namespace that kubectl uses when it is given none.
    pub namespace: String,
}

/// How a command ended.
pub(super) struct Ran {
    pub code: u8,
    pub output: Vec<u8>,
    pub errors: String,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Forbidden(String);

impl Kubectl {
    /// Each run may be silent for `timeout`, so a long answer takes as long as it needs.
    pub async fn new(flags: KubectlFlags, timeout: Option<Duration>) -> Result<Self> {
        let mut kubectl = Self { flags, timeout, helper: None, namespace: String::new() };
        let config: Value = kubectl.json(&["config", "view"]).await?;
        let name = kubectl.flags.get("context").or(config["current-context"].as_str());
        let context =
            config["contexts"].as_array().into_iter().flatten().find(|it| it["name"].as_str() == name);
        let field = |field: &str| context?["context"][field].as_str().filter(|value| !value.is_empty());
        kubectl.namespace = field("namespace").map(Into::into).or_else(pods_own).unwrap_or("default".into());
        if let Some(user) = kubectl.flags.get("user").or(field("user")) {
            kubectl.helper = CredentialHelper::of(kubectl.flags.get("kubeconfig"), user)?;
        }
        kubectl.log_in().await?;
        Ok(kubectl)
    }

    pub async fn json<T: DeserializeOwned>(&self, arguments: &[&str]) -> Result<T> {
        let output = self.output(&[arguments, &["--output=json"]].concat()).await?;
        serde_json::from_slice(&output).context("cannot read what kubectl printed")
    }

    /// Fails unless kubectl succeeds.
    pub async fn output(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let ran = self.run(arguments).await?;
        match ran.code {
            0 => Ok(ran.output),
            _ if ran.errors.contains("Error from server (Forbidden)") => bail!(Forbidden(ran.complaint())),
            _ => bail!(ran.complaint()),
        }
    }

    pub async fn run(&self, arguments: &[&str]) -> Result<Ran> {
        self.log_in().await?;
        let mut command = self.command();
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let ran = collect(command, self.timeout).await?;
        if let Some(helper) = self.helper.as_ref().filter(|_| ran.errors.contains("You must be logged in")) {
            helper.forget().await;
        }
        Ok(ran)
    }

    async fn log_in(&self) -> Result<()> {
        let Some(helper) = &self.helper else { return Ok(()) };
        let mut request = self.command();
        // Any request makes kubectl run the helper, and every user may make this one.
        request.args(["auth", "can-i", "get", "/version"]).stdout(Stdio::null());
        helper.refresh(request).await
    }

    fn command(&self) -> Command {
        // Recent releases of kubectl tell their plugins where they are.
        let mut command = Command::new(std::env::var_os("KUBECTL_PATH").unwrap_or("kubectl".into()));
        command.args(self.flags.0.iter().map(|(name, value)| format!("--{name}={value}"))).kill_on_drop(true);
        if let Some(helper) = &self.helper {
            helper.apply(&mut command);
        }
        command
    }
}

impl Ran {
    /// The first line of stderr that is neither a warning nor a line of kubectl's log, such as `E0102 15:04:05…`.
    pub fn complaint(&self) -> String {
        let logged =
            |line: &str| matches!(line.as_bytes(), [b'I' | b'W' | b'E', b'0' | b'1', b'0'..=b'9', ..]);
        match self.errors.lines().find(|line| !logged(line) && !line.starts_with("Warning: ")) {
            Some(line) => text::printable(line.trim_start_matches("hangup: ")),
            None => format!("kubectl exited with {} and gave no reason", self.code),
        }
    }
}

/// In a pod, kubectl takes the pod's namespace unless the context names one.
fn pods_own() -> Option<String> {
    let account = kube::Config::incluster().ok()?.default_namespace;
    Some(std::env::var("POD_NAMESPACE").ok().filter(|name| !name.is_empty()).unwrap_or(account))
}

async fn collect(mut command: Command, timeout: Option<Duration>) -> Result<Ran> {
    let mut child = command.spawn().context("cannot run kubectl, which must be on the PATH")?;
    let (mut stdout, mut stderr) = child.stdout.take().zip(child.stderr.take()).context("it has no pipes")?;
    let (mut output, mut errors, timeout) = (Vec::new(), Vec::new(), timeout.unwrap_or(Duration::MAX));
    loop {
        let step = async {
            tokio::select! {
                Ok(1..) = stdout.read_buf(&mut output) => None,
                Ok(1..) = stderr.read_buf(&mut errors) => None,
                else => Some(child.wait().await),
            }
        };
        let late = |_| anyhow!("no answer within {} (--request-timeout)", duration::format(timeout));
        if let Some(status) = tokio::time::timeout(timeout, step).await.map_err(late)? {
            let code = status?.code().context("a signal ended kubectl")?.try_into()?;
            return Ok(Ran { code, output, errors: String::from_utf8_lossy(&errors).into() });
        }
        ensure!(output.len() <= MAX_OUTPUT, "its answer is over {} MiB", MAX_OUTPUT >> 20);
        ensure!(errors.len() <= MAX_ERRORS, "its errors are over {} MiB", MAX_ERRORS >> 20);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str, timeout: Option<Duration>) -> Result<Ran> {
        let mut command = Command::new("sh");
        command.args(["-c", script]).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        collect(command, timeout).await
    }

    #[tokio::test]
    async fn keeps_a_large_answer_its_exit_code_and_the_cause_among_the_noise() {
        let noise = "E0102 15:04:05 memcache.go:265] noise\nWarning: noise";
        let script = format!("echo '{noise}\nhangup: why\nmore' >&2; head -c 70000000 /dev/zero; exit 3");
        let ran = shell(&script, None).await.unwrap();
        assert_eq!((ran.code, ran.output.len(), ran.complaint()), (3, 70_000_000, "why".into()));
    }

    #[tokio::test]
    async fn a_signal_or_a_flood_is_no_answer() {
        assert!(shell("echo {}; kill $$", None).await.err().unwrap().to_string().contains("signal"));
        assert!(
            shell("head -c 2000000 /dev/zero >&2", None).await.err().unwrap().to_string().contains("1 MiB")
        );
    }

    #[tokio::test(start_paused = true)]
    async fn gives_up_on_silence() {
        let error = shell("exec sleep 60", Some(Duration::from_secs(20))).await.err().unwrap();
        assert_eq!(error.to_string(), "no answer within 20s (--request-timeout)");
    }
}
