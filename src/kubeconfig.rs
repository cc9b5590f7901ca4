//! Finds the cluster and the operator's credentials for it, as kubectl does.
//!
//! kube's own reader refuses files that kubectl takes, and its errors quote the file, tokens included.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::model::text;
use crate::{file, yaml};

const BASE64_FIELDS: [&str; 3] = ["certificate-authority-data", "client-certificate-data", "client-key-data"];
const PATH_FIELDS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];

/// Looks where kubectl would, unless `path` names a file.
pub async fn load(path: Option<&Path>, options: &KubeConfigOptions) -> Result<kube::Config> {
    let files = files(path);
    // Use the pod's service account only when no kubeconfig has been asked for.
    if files.is_empty()
        && options.context.is_none()
        && let Ok(config) = kube::Config::incluster()
    {
        return Ok(config);
    }
    let config = kube::Config::from_custom_kubeconfig(merged(&files)?, options).await;
    let names: Vec<_> = files.iter().map(|path| path.display().to_string()).collect();
    let mut config =
        config.map_err(unquoted).with_context(|| format!("the kubeconfig {}", names.join(", ")))?;
    // kubectl trims a token file and kube does not. Any other file is left to kube, which rereads it as it rotates.
    let written = config.auth_info.token_file.as_ref().and_then(|path| file::read(Path::new(path)).ok());
    if let Some(token) = written.filter(|token| token.trim_ascii() != token) {
        config.auth_info.token = Some(String::from_utf8_lossy(token.trim_ascii()).into_owned().into());
    }
    Ok(config)
}

/// The files as they are written, before a context is chosen.
pub fn read(path: Option<&Path>) -> Result<Kubeconfig> {
    merged(&files(path))
}

/// kube's errors quote the kubeconfig or a plugin's output, where tokens are. This drops the quote.
pub fn unquoted(error: impl std::fmt::Display) -> anyhow::Error {
    let text = error.to_string();
    let line = text.lines().next().unwrap_or_default();
    anyhow!("{}", line.split_once(": Output {").map_or(line, |(cause, _)| cause))
}

/// The apiserver's own words, or the cause at the bottom of kube's layers.
pub fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", text::printable(status.message.trim())),
        kube::Error::Service(_) | kube::Error::HyperError(_) => {
            unquoted(anyhow::Error::from(error).root_cause()).context("cannot reach the apiserver")
        }
        other => unquoted(other),
    }
}

/// Like kubectl, this passes over the files of `KUBECONFIG` that do not exist.
pub fn files(path: Option<&Path>) -> Vec<PathBuf> {
    let usual = match (path, std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(path), _) => return vec![path.into()],
        (None, Some(list)) => std::env::split_paths(&list).collect(),
        (None, None) => Vec::from_iter(std::env::home_dir().map(|home| home.join(".kube/config"))),
    };
    usual.into_iter().filter(|path| path.exists()).collect()
}

/// The first file to define a name wins.
fn merged(files: &[PathBuf]) -> Result<Kubeconfig> {
    if files.is_empty() {
        bail!("found no kubeconfig in KUBECONFIG or at ~/.kube/config; name one with --kubeconfig");
    }
    files.iter().try_fold(Kubeconfig::default(), |all, path| {
        let read = || parse(&file::read(path)?, std::path::absolute(path)?.parent().unwrap_or(path));
        Ok(all.merge(read().with_context(|| format!("the kubeconfig {}", path.display()))?)?)
    })
}

fn parse(bytes: &[u8], folder: &Path) -> Result<Kubeconfig> {
    let mut document = match yaml::first_document(bytes).map_err(unquoted).context("it is not YAML")? {
        Some(Value::Object(document)) => document,
        None => Map::new(),
        Some(_) => bail!("it holds no clusters, users or contexts"),
    };
    drop_unset(&mut document);
    Ok(Kubeconfig {
        current_context: typed(document.remove("current-context")).context("current-context")?,
        clusters: entries(&mut document, "cluster", folder)?,
        auth_infos: entries(&mut document, "user", folder)?,
        contexts: entries(&mut document, "context", folder)?,
        ..Kubeconfig::default()
    })
}

/// The list of `kind`s, whose entries each hold a name and a `kind`.
fn entries<T: DeserializeOwned>(
    document: &mut Map<String, Value>,
    kind: &str,
    folder: &Path,
) -> Result<Vec<T>> {
    let list = format!("{kind}s");
    let entries: Option<Vec<Map<String, Value>>> = typed(document.remove(&list)).context(list.clone())?;
    let convert = |(index, mut entry): (usize, Map<String, Value>)| {
        drop_unset(&mut entry);
        entry.entry("name").or_insert("".into());
        if let Some(Value::Object(fields)) = entry.get_mut(kind) {
            normalize(fields, folder);
            if kind == "context" {
                fields.entry("cluster").or_insert("".into());
            }
        }
        typed(Some(entry.into())).with_context(|| format!("entry {} of {list}", index + 1))
    };
    entries.into_iter().flatten().enumerate().map(convert).collect()
}

/// Rewrites one cluster, user or context to what kubectl takes it to mean.
fn normalize(fields: &mut Map<String, Value>, folder: &Path) {
    let resolve = |path: &mut String| *path = folder.join(&*path).to_string_lossy().into();
    drop_unset(fields);
    for (name, value) in fields {
        match (name.as_str(), value) {
            (name, Value::String(data)) if BASE64_FIELDS.contains(&name) => {
                data.retain(|c| !c.is_ascii_whitespace());
            }
            (name, Value::String(path)) if PATH_FIELDS.contains(&name) => resolve(path),
            ("server", Value::String(url)) if !url.contains("://") => url.insert_str(0, "https://"),
            ("exec", Value::Object(plugin)) => {
                drop_unset(plugin);
                // A bare name is looked for on the PATH.
                if let Some(Value::String(command)) = plugin.get_mut("command")
                    && command.contains('/')
                {
                    resolve(command);
                }
            }
            _ => {}
        }
    }
}

/// Go cannot tell an empty value from an absent one.
fn drop_unset(fields: &mut Map<String, Value>) {
    fields.retain(|_, value| !value.is_null() && value != "");
}

/// serde's message begins with the value that it found, which may be a secret.
fn typed<T: DeserializeOwned>(value: Option<Value>) -> Result<T> {
    serde_json::from_value(value.unwrap_or_default()).map_err(|error| {
        match error.to_string().rsplit_once(", expected ") {
            Some((_, expected)) => anyhow!("a value is not {expected}"),
            None => error.into(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "\
apiVersion: v1
kind: Config
current-context: lab
contexts:
- name: lab
  context:
    cluster: lab
    user: admin
clusters:
- name: lab
  cluster:
    server: https://192.0.2.1:6443
    certificate-authority-data: QUJDREVG
users:
- name: admin
  user:
    tokenFile: /home/token
";

    fn parsed(bytes: impl AsRef<[u8]>) -> Result<Value> {
        Ok(serde_json::to_value(parse(bytes.as_ref(), Path::new("/home"))?)?)
    }

    #[test]
    fn reads_what_kubectl_reads_alike() {
        let clean = parsed(CLEAN).unwrap();
        assert_eq!(clean["clusters"][0]["cluster"]["certificate-authority-data"], "QUJDREVG");
        for variant in [
            CLEAN.replace("QUJDREVG", "|\n      QUJD\n      REVG"),
            CLEAN.replace("QUJDREVG", r#""QUJD\r\nREVG\n""#),
            CLEAN.replace('\n', "\r\n"),
            format!("\u{feff}{CLEAN}"),
            format!("---\n{CLEAN}---\n"),
            format!("{CLEAN}---\nusers: 7\n"),
            format!("current-context: earlier\n{CLEAN}"),
            CLEAN.replace("    user: admin", "    user: admin\n    namespace: \"\""),
            CLEAN.replace("  user:\n", "  user:\n    token: ''\n    client-key-data: ''\n    exec: null\n"),
            CLEAN.replace("/home/token", "token"),
            CLEAN.replace("https://", ""),
            clean.to_string(),
        ] {
            assert_eq!(parsed(&variant).unwrap(), clean, "{variant}");
        }
        let utf16: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(parsed(utf16).unwrap(), clean);
    }

    #[tokio::test]
    async fn a_token_file_may_end_in_a_newline() {
        let folder = tempfile::tempdir().unwrap();
        let (path, text) =
            (folder.path().join("config"), CLEAN.replace("    certificate-authority-data: QUJDREVG\n", ""));
        std::fs::write(&path, text.replace("/home/", "")).unwrap();
        for (written, fixed) in [("abc\r\n", Value::from("abc")), ("abc", Value::Null)] {
            std::fs::write(folder.path().join("token"), written).unwrap();
            let user = load(Some(&path), &KubeConfigOptions::default()).await.unwrap().auth_info;
            assert_eq!(serde_json::to_value(user).unwrap()["token"], fixed);
        }
    }

    #[test]
    fn an_unfinished_entry_or_an_empty_file_spoils_nothing() {
        let config = parsed(CLEAN.replace("contexts:\n", "contexts:\n- context: {}\n")).unwrap();
        assert_eq!(config["contexts"][1]["name"], "lab");
        assert_eq!(parsed("").unwrap()["clusters"], serde_json::json!([]));
    }

    #[test]
    fn names_the_cause_without_quoting_the_file() {
        for (text, cause) in [
            ("users: SECRET", "users: a value is not a sequence"),
            ("users:\n- user: {as-groups: SECRET}", "entry 1 of users: a value is not a sequence"),
            ("users:\n- user:\n    token: SECRET\n\tname: [\n", "line"),
            ("SECRET", "no clusters"),
        ] {
            let said = format!("{:#}", parsed(text).unwrap_err());
            assert!(said.contains(cause) && !said.contains("SECRET"), "{said}");
        }
    }
}
