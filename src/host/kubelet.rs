//! The running kubelet, and the runtime that it uses.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use serde_json::Value;

use super::files;
use super::process::Process;
use super::sock_diag::{self, State};

/// The first is the kubelet's default.
const USUAL_SOCKETS: [&str; 3] =
    ["/run/containerd/containerd.sock", "/run/k3s/containerd/containerd.sock", "/run/crio/crio.sock"];

/// The process that listens on `port`, if it is in view.
pub fn find(port: u16) -> Option<Process> {
    let sockets = sock_diag::dump().ok()?;
    let listeners =
        sockets.iter().filter(|socket| socket.state == State::Listening && socket.local.port() == port);
    Process::kubelet(&listeners.map(|listener| listener.inode).collect::<Vec<_>>())
}

/// A node can have several runtimes, and one that the kubelet does not use would know none of its pods.
pub fn runtime_socket(port: u16) -> anyhow::Result<PathBuf> {
    let Some(kubelet) = find(port) else { return only_socket(Path::new("/")) };
    let root = kubelet.path("root");
    let endpoint = match kubelet.flag("container-runtime-endpoint") {
        Some(endpoint) => Some(endpoint),
        None => configured_endpoint(kubelet)
            .context("cannot learn the kubelet's runtime; set --runtime-endpoint")?,
    };
    let socket = match &endpoint {
        Some(endpoint) => endpoint.strip_prefix("unix://").unwrap_or(endpoint),
        None if kubelet.name() == "kubelet" => USUAL_SOCKETS[0],
        // k3s and its like configure the kubelet inside their own process.
        None => return only_socket(&root),
    };
    // /var/run is a link to /run, which would lead out of the kubelet's root.
    let socket = socket.strip_prefix("/var").filter(|rest| rest.starts_with("/run/")).unwrap_or(socket);
    let theirs = seen_by(kubelet, socket);
    Ok(if theirs.exists() { theirs } else { socket.into() })
}

fn only_socket(root: &Path) -> anyhow::Result<PathBuf> {
    let present = USUAL_SOCKETS.iter().map(|socket| root.join(&socket[1..])).filter(|path| path.exists());
    match &present.collect::<Vec<_>>()[..] {
        [only] => Ok(only.clone()),
        [] => bail!("no runtime socket at {}; set --runtime-endpoint", USUAL_SOCKETS.join(", ")),
        [one, other, ..] => bail!(
            "{} and {} both exist, and no kubelet in view says which it uses; set --runtime-endpoint",
            one.display(),
            other.display()
        ),
    }
}

/// The last file that sets it wins: `--config`, and then the drop-ins in order.
fn configured_endpoint(kubelet: Process) -> anyhow::Result<Option<String>> {
    let mut paths = Vec::from_iter(kubelet.flag("config").map(|path| seen_by(kubelet, &path)));
    if let Some(dir) = kubelet.flag("config-dir").filter(|dir| !dir.is_empty()) {
        drop_ins(&seen_by(kubelet, &dir), &mut paths)?;
    }
    let mut endpoint = None;
    for path in paths {
        let bytes = crate::file::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let document = parse(&bytes).with_context(|| format!("{} is not YAML", path.display()))?;
        endpoint = document["containerRuntimeEndpoint"].as_str().map(String::from).or(endpoint);
    }
    Ok(endpoint.filter(|endpoint| !endpoint.is_empty()))
}

fn drop_ins(dir: &Path, paths: &mut Vec<PathBuf>) -> anyhow::Result<()> {
    let mut entries = files::list(dir)?;
    entries.sort_by_key(|entry| entry.file_name());
    for entry in entries {
        if entry.file_type()?.is_dir() {
            drop_ins(&entry.path(), paths)?;
        } else if files::name(&entry).ends_with(".conf") {
            paths.push(entry.path());
        }
    }
    Ok(())
}

/// As in the kubelet, only the first document counts, and of a repeated key the last.
fn parse(mut bytes: &[u8]) -> Option<Value> {
    let options = serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    let json = serde_json::from_slice(bytes).ok();
    json.or_else(|| serde_saphyr::read_with_options(&mut bytes, options).next()?.ok())
}

fn seen_by(process: Process, path: &str) -> PathBuf {
    match path.strip_prefix('/') {
        Some(absolute) => process.path("root").join(absolute.trim_start_matches('/')),
        None => process.path("cwd").join(path),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn the_last_drop_in_that_names_a_runtime_wins() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("d/2")).unwrap();
        for (name, text) in [
            ("main.yaml", "containerRuntimeEndpoint: a\r\n---\r\n"),
            ("d/1.conf", "containerRuntimeEndpoint: b"),
            ("d/2/x.conf", "{\n\t\"containerRuntimeEndpoint\": \"c\"\n}"),
            ("d/3.conf", "maxPods: 1"),
            ("d/4.conf.old", "containerRuntimeEndpoint: d"),
        ] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        for (flags, expected) in
            [(&["--config=main.yaml"][..], "a"), (&["--config", "main.yaml", "--config-dir=d"], "c")]
        {
            let mut command = Command::new("sh");
            command.args(["-c", "echo; read line", "sh"]).args(flags).current_dir(&dir);
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
            assert_eq!(configured_endpoint(Process(child.id())).unwrap().as_deref(), Some(expected));
            child.wait().unwrap();
        }
    }

    #[test]
    fn does_not_choose_between_two_runtimes() {
        let root = tempfile::tempdir().unwrap();
        let add = |socket: &str| fs::create_dir_all(root.path().join(&socket[1..])).unwrap();
        add(USUAL_SOCKETS[2]);
        assert!(only_socket(root.path()).unwrap().ends_with("crio.sock"));
        add(USUAL_SOCKETS[0]);
        assert!(only_socket(root.path()).unwrap_err().to_string().contains("both exist"));
    }
}
