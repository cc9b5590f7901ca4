//! Lets many runs of kubectl share one answer of the kubeconfig's credential helper.
//!
//! kubectl is given a copy of the user whose helper is wrapped in a script that keeps the answer. The copy and the
//! answer are files in this process's memory, so no credential reaches a disk.

use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::Mutex;

use crate::{file, kubeconfig};

const USER: &str = "kubectl-hangup";
/// `$0` is the file for the answer, and the other arguments are the helper's command line.
const WRAPPER: &str =
    r#"test -s "$0" || { answer=$("$@") && printf %s "$answer" >"$0"; } && command -p cat "$0""#;
/// A credential must still be good when a kubectl that starts now sends it.
const MARGIN: SignedDuration = SignedDuration::from_secs(5);
const POLL: Duration = Duration::from_millis(50);

pub(super) struct CredentialHelper {
    /// The value of `KUBECONFIG`: the operator's files, and then the copy.
    files: OsString,
    answer: PathBuf,
    expiry: Mutex<Timestamp>,
    _memory: [OwnedFd; 2],
}

impl CredentialHelper {
    /// Absent if `user` has no helper. Whether the kubeconfig is sound is for kubectl to say.
    pub fn of(kubeconfig: Option<&str>, user: &str) -> Result<Option<Self>> {
        let path = kubeconfig.map(Path::new);
        let mut users = kubeconfig::read(path).into_iter().flat_map(|config| config.auth_infos);
        let Some(mut user) = users.find(|it| it.name == user).and_then(|it| it.auth_info) else {
            return Ok(None);
        };
        let Some(helper) = &mut user.exec else { return Ok(None) };
        let ((copy_fd, copy), (answer_fd, answer)) = (memory_file()?, memory_file()?);
        let wrapper = ["-c".into(), WRAPPER.into(), answer.display().to_string()];
        let wrapped = helper.command.replace("/bin/sh".into());
        helper.args.get_or_insert_default().splice(..0, wrapper.into_iter().chain(wrapped));
        // A helper that runs kubectl itself must not see the copy.
        let own = [("name", "KUBECONFIG".into()), ("value", env::var("KUBECONFIG").unwrap_or_default())];
        helper.env.get_or_insert_default().insert(0, own.map(|(key, value)| (key.into(), value)).into());
        fs::write(&copy, json!({"users": [{"name": USER, "user": user}]}).to_string())?;
        let files =
            env::join_paths(kubeconfig::files(path).into_iter().chain([copy])).context("--kubeconfig")?;
        Ok(Some(Self { files, answer, expiry: Mutex::new(Timestamp::MIN), _memory: [copy_fd, answer_fd] }))
    }

    /// These flags override the same ones earlier on the command line.
    pub fn apply(&self, kubectl: &mut Command) {
        kubectl.env("KUBECONFIG", &self.files).args(["--kubeconfig=", "--user", USER]);
    }

    /// Runs `request` unless the answer is still good. It has our terminal and no deadline, so a person can log in.
    pub async fn refresh(&self, mut request: Command) -> Result<()> {
        let mut expiry = self.expiry.lock().await;
        if Timestamp::now() + MARGIN < *expiry {
            return Ok(());
        }
        fs::write(&self.answer, "")?;
        let answered = async {
            while self.read().is_none() {
                tokio::time::sleep(POLL).await;
            }
        };
        // kubectl succeeds without the helper if it has other credentials, such as `--token`.
        let succeeded = tokio::select! {
            status = request.status() => status?.success(),
            () = answered => true,
        };
        let answer = self.read();
        ensure!(succeeded || answer.is_some(), "kubectl could not log in");
        let named = answer.and_then(|it| it["status"]["expirationTimestamp"].as_str()?.parse().ok());
        *expiry = named.unwrap_or(Timestamp::MAX);
        Ok(())
    }

    /// For an answer that the apiserver has refused.
    pub async fn forget(&self) {
        *self.expiry.lock().await = Timestamp::MIN;
    }

    /// Absent until the whole answer is there.
    fn read(&self) -> Option<Value> {
        serde_json::from_slice(&file::read(&self.answer).ok()?).ok()
    }
}

/// The path works for this user's other processes, until the descriptor is closed.
fn memory_file() -> Result<(OwnedFd, PathBuf)> {
    let file = memfd_create(USER, MemfdFlags::CLOEXEC)?;
    let path = fs::canonicalize("/proc/self/fd").context("/proc")?.join(file.as_raw_fd().to_string());
    Ok((file, path))
}
