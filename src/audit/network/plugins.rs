//! CNI `DEL`, run as the runtime would have run it.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use crate::audit::cni::Attachment;
use crate::blocking::{block_on, within};
use crate::model::text;

const PLUGIN_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT: u64 = 64 << 10;
const WITHOUT_PREVIOUS_RESULT: [&str; 5] = ["", "0.1.0", "0.2.0", "0.3.0", "0.3.1"];

/// The specification has plugins succeed when there is nothing left to delete, or no namespace.
pub fn delete(
    sandbox: &str,
    attachment: &Attachment,
    namespace: Option<&Path>,
    dirs: &[PathBuf],
) -> anyhow::Result<()> {
    let arguments: Vec<_> =
        attachment.arguments.iter().map(|(key, value)| format!("{key}={value}")).collect();
    // A missing plugin should stop us before the first change, not halfway.
    let steps = requests(attachment)?.into_iter().map(|(name, request)| Ok((find(name, dirs)?, request)));
    let steps = steps.collect::<anyhow::Result<Vec<_>>>()?;
    for (program, request) in steps {
        let mut command = Command::new(&program);
        command
            .env("CNI_COMMAND", "DEL")
            .env("CNI_CONTAINERID", sandbox)
            .env("CNI_NETNS", namespace.unwrap_or(Path::new("")))
            .env("CNI_IFNAME", &attachment.interface)
            .env("CNI_ARGS", arguments.join(";"))
            .env("CNI_PATH", std::env::join_paths(dirs)?);
        block_on(within(PLUGIN_TIMEOUT, run(command, &request)))
            .with_context(|| format!("CNI DEL by {} failed", program.display()))?;
    }
    Ok(())
}

/// Each plugin's name and input, last plugin first.
fn requests(attachment: &Attachment) -> anyhow::Result<Vec<(&str, Value)>> {
    let config = &attachment.config;
    let version = config["cniVersion"].as_str().unwrap_or_default();
    let plugins = config["plugins"].as_array().map_or(std::slice::from_ref(config), Vec::as_slice);
    let requests = plugins.iter().rev().map(|plugin| {
        let name = plugin["type"].as_str().context("a plugin in the cached configuration has no type")?;
        let mut request = plugin.clone();
        request["name"] = attachment.network.as_str().into();
        request["cniVersion"] = version.into();
        if !WITHOUT_PREVIOUS_RESULT.contains(&version) && attachment.result.is_object() {
            request["prevResult"] = attachment.result.clone();
        }
        let wanted = plugin["capabilities"].as_object().into_iter().flatten().filter(|(_, on)| **on == true);
        let granted: Map<_, _> = wanted
            .filter_map(|(key, _)| Some((key.clone(), attachment.capabilities.get(key)?.clone())))
            .collect();
        if !granted.is_empty() {
            request["runtimeConfig"] = granted.into();
        }
        Ok((name, request))
    });
    requests.collect()
}

fn find(name: &str, dirs: &[PathBuf]) -> anyhow::Result<PathBuf> {
    ensure!(!name.contains('/'), "the plugin's type {name:?} is not a file name");
    dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file()).with_context(|| {
        let dirs: Vec<_> = dirs.iter().map(|dir| dir.display().to_string()).collect();
        format!("no CNI plugin {name:?} in {}; set --cni-bin-dir", dirs.join(", "))
    })
}

async fn run(mut command: Command, request: &Value) -> anyhow::Result<()> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut child = command.spawn()?;
    let (mut stdin, stdout) = child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
    // A plugin that quits without reading explains itself in its output and status.
    let _ = stdin.write_all(request.to_string().as_bytes()).await;
    drop(stdin);
    let mut output = Vec::new();
    stdout.take(MAX_OUTPUT).read_to_end(&mut output).await?;
    let status = child.wait().await?;
    if !status.success() {
        let error: Value = serde_json::from_slice(&output).unwrap_or_default();
        let output = String::from_utf8_lossy(&output);
        bail!("{status}: {}", text::printable(error["msg"].as_str().unwrap_or(output.trim())));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::judge::tests::attachment;
    use super::*;

    #[test]
    fn deletes_in_reverse_with_what_each_plugin_asked_for() {
        let mut attachment = attachment();
        attachment.capabilities = json!({"portMappings": [80], "dns": {}});
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true, "dns": false}});
        attachment.config = json!({"cniVersion": "1.0.0", "plugins": [{"type": "bridge"}, portmap]});
        let [(first, portmap), (second, bridge)] = &requests(&attachment).unwrap()[..] else { panic!() };
        assert_eq!([*first, *second], ["portmap", "bridge"]);
        assert_eq!(portmap["runtimeConfig"], json!({"portMappings": [80]}));
        assert_eq!(
            *bridge,
            json!({"type": "bridge", "name": "n", "cniVersion": "1.0.0", "prevResult": attachment.result})
        );

        attachment.config = json!({"cniVersion": "0.3.1", "type": "ptp"});
        assert_eq!(
            requests(&attachment).unwrap()[0].1,
            json!({"type": "ptp", "name": "n", "cniVersion": "0.3.1"})
        );
    }

    #[test]
    fn runs_nothing_outside_the_plugin_directories() {
        assert!(find("../bin/sh", &["/etc".into()]).unwrap_err().to_string().contains("not a file name"));
    }
}
