//! Answers kubectl's request for completions: the words typed so far in, one candidate a line out.

use std::path::Path;
use std::time::Duration;

use clap::{Arg, CommandFactory, FromArgMatches};

use super::connection::ClusterFlags;
use super::flags::Plugin;
use crate::kubeconfig;
use crate::model::flag_values::Timeout;

/// The last line is a directive to the shell.
const OFFER_FILES: &str = ":0\n";
const OFFER_NO_FILES: &str = ":4\n";
const PATIENCE: Duration = Duration::from_secs(3);

/// The last of `words` is the one being typed. A failure only means fewer candidates.
pub async fn answer(words: &[String]) -> String {
    let (typed, before) = words.split_last().map_or(("", words), |(typed, before)| (typed, before));
    let mut root = Plugin::command();
    root.build();
    let subcommand = before.iter().find_map(|word| root.find_subcommand(word));
    let command = subcommand.unwrap_or(&root);
    let (flag, typed) = match typed.split_once('=') {
        Some((flag, value)) if flag.starts_with('-') => (flag, value),
        _ => (before.last().map_or("", String::as_str), typed),
    };
    let takes_value = |arg: &&Arg| arg.get_action().takes_values() && spellings(arg).any(|it| it == flag);
    let candidates = match command.get_arguments().find(takes_value) {
        Some(arg) if arg.get_value_names().is_some_and(|names| names == ["FILE"]) => {
            return OFFER_FILES.into();
        }
        Some(arg) => values(arg, before).await.unwrap_or_default(),
        None if typed.starts_with('-') => command.get_arguments().flat_map(spellings).collect(),
        None => command.get_subcommands().map(|subcommand| subcommand.get_name().into()).collect(),
    };
    let fits = |word: &&String| word.starts_with(typed) && !word.contains(char::is_control);
    candidates.iter().filter(fits).map(|word| format!("{word}\n")).collect::<String>() + OFFER_NO_FILES
}

fn spellings(arg: &Arg) -> impl Iterator<Item = String> {
    arg.get_long()
        .map(|long| format!("--{long}"))
        .into_iter()
        .chain(arg.get_short().map(|short| format!("-{short}")))
}

async fn values(arg: &Arg, before: &[String]) -> anyhow::Result<Vec<String>> {
    let file = || kubeconfig::read(access(before)?.kubectl.get("kubeconfig").map(Path::new));
    Ok(match arg.get_id().as_str() {
        "context" => file()?.contexts.into_iter().map(|entry| entry.name).collect(),
        "cluster" => file()?.clusters.into_iter().map(|entry| entry.name).collect(),
        "user" => file()?.auth_infos.into_iter().map(|entry| entry.name).collect(),
        "nodes" => access(before)?.connect().await?.names("nodes").await?,
        "namespace" | "hangup_namespace" => access(before)?.connect().await?.names("namespaces").await?,
        _ => arg.get_possible_values().iter().map(|value| value.get_name().into()).collect(),
    })
}

/// From the flags typed so far, but for a last one that still lacks its value.
fn access(before: &[String]) -> anyhow::Result<ClusterFlags> {
    let whole = before
        .iter()
        .rposition(|word| !word.starts_with('-') || word.contains('='))
        .map_or(0, |last| last + 1);
    let lenient = Plugin::command().no_binary_name(true).ignore_errors(true);
    let mut connection = ClusterFlags::from_arg_matches(&lenient.try_get_matches_from(&before[..whole])?)?;
    connection.request_timeout = Timeout(Some(PATIENCE));
    Ok(connection)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn offered(line: &str) -> String {
        answer(&Vec::from_iter(line.split(' ').map(String::from))).await.replace('\n', " ")
    }

    #[tokio::test]
    async fn offers_commands_flags_and_values() {
        assert_eq!(offered("s").await, "status sessions :4 ");
        assert_eq!(offered("sessions --w").await, "--watch :4 ");
        assert_eq!(offered("-A sessions --con").await, "--context :4 ");
        assert_eq!(offered("status -o ").await, "table wide json :4 ");
        assert_eq!(offered("status --output=j").await, "json :4 ");
        assert_eq!(offered("--kubeconfig ").await, ":0 ");
    }

    #[tokio::test]
    async fn offers_the_contexts_of_the_kubeconfig_already_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "contexts: [{name: prod}, {name: dev}]").unwrap();
        let path = file.path().display();
        assert_eq!(offered(&format!("status --kubeconfig {path} --context ")).await, "prod dev :4 ");
        assert_eq!(offered(&format!("--kubeconfig={path} --context=d")).await, "dev :4 ");
        assert_eq!(offered("status --kubeconfig /nowhere --context ").await, ":4 ");
    }
}
