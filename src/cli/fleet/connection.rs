//! The flags that say how to reach the cluster. Most are kubectl's own, and are passed on to it unread.

use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::cli::kubernetes_name;
use crate::fleet::{Cluster, KubectlFlags};
use crate::model::flag_values::Timeout;

const SWITCH: &str = "BOOL";
/// Each flag's name, the kind of its value, and its help.
const PASSED_ON: [(&str, &str, &str); 21] = [
    ("kubeconfig", "FILE", "The kubeconfig to read [default: the files in KUBECONFIG, else ~/.kube/config]"),
    ("context", "NAME", "The kubeconfig's context to use"),
    ("cluster", "NAME", "The kubeconfig's cluster to use"),
    ("user", "NAME", "The kubeconfig's user to use"),
    ("as", "USER", "A user to impersonate"),
    ("as-group", "GROUP", "A group to impersonate; may be repeated"),
    ("as-uid", "UID", "A UID to impersonate"),
    ("as-user-extra", "KEY=VALUE", "An extra field to impersonate; may be repeated"),
    ("server", "URL", "The apiserver's address"),
    ("certificate-authority", "FILE", "The CA that signed the apiserver's certificate"),
    ("tls-server-name", "NAME", "The name to expect in that certificate"),
    ("insecure-skip-tls-verify", SWITCH, "Accept any certificate from the apiserver"),
    ("token", "TOKEN", "A bearer token for the apiserver"),
    ("client-certificate", "FILE", "A client certificate for the apiserver"),
    ("client-key", "FILE", "That client certificate's key"),
    ("username", "NAME", "The name for basic authentication"),
    ("password", "TEXT", "The password for basic authentication"),
    ("disable-compression", SWITCH, "Ask for no compressed responses"),
    ("match-server-version", SWITCH, "Require that the apiserver has kubectl's version"),
    ("cache-dir", "DIR", "Where kubectl keeps its cache"),
    ("kuberc", "FILE", "kubectl's file of preferences"),
];

#[derive(clap::Args)]
#[command(next_help_heading = "Reaching the cluster")]
pub struct ClusterFlags {
    #[command(flatten)]
    pub kubectl: KubectlFlags,
    /// How long the apiserver, or one node, may stay silent; a bare number is seconds, and 0 is no limit
    #[arg(long, global = true, value_name = "TIME", default_value = "20s", value_parser = seconds_or_duration)]
    pub request_timeout: Timeout,
    /// Where the chart is installed [default: kube-system, else wherever its pods are]
    #[arg(long, global = true, env = "HANGUP_NAMESPACE", value_name = "NAME", value_parser = kubernetes_name)]
    hangup_namespace: Option<String>,
}

impl ClusterFlags {
    pub async fn connect(&self) -> anyhow::Result<Cluster> {
        Cluster::new(self.kubectl.clone(), self.request_timeout.0, self.hangup_namespace.clone()).await
    }
}

fn seconds_or_duration(text: &str) -> Result<Timeout, String> {
    if text.parse::<u64>().is_ok() { format!("{text}s").parse() } else { text.parse() }
}

impl clap::Args for KubectlFlags {
    fn augment_args(command: Command) -> Command {
        command.args(PASSED_ON.map(|(name, value, help)| {
            let arg = Arg::new(name).long(name).value_name(value).help(help).action(ArgAction::Append);
            match (name, value) {
                ("server", _) => arg.short('s'),
                ("token" | "password", _) => arg.allow_hyphen_values(true),
                (_, SWITCH) => arg.num_args(0..=1).require_equals(true).default_missing_value("true"),
                _ => arg,
            }
            .global(true)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for KubectlFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = PASSED_ON.into_iter().flat_map(|(name, ..)| {
            matches.get_many::<String>(name).into_iter().flatten().map(move |value| (name, value.clone()))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::cli::fleet::Plugin;

    #[test]
    fn takes_flags_as_kubectl_spells_them() {
        let line = "kubectl-hangup --context=a -s b kill --insecure-skip-tls-verify 7 --token -c --as-group d \
                    --as-group e --disable-compression=false --request-timeout=30";
        let flags = Plugin::parse_from(line.split(' ')).connection;
        let passed = Vec::from_iter(flags.kubectl.0.iter().map(|(name, value)| format!("{name}={value}")));
        assert_eq!(
            passed.join(" "),
            "context=a as-group=d as-group=e server=b insecure-skip-tls-verify=true token=-c disable-compression=false"
        );
        assert_eq!(flags.request_timeout.to_string(), "30s");
    }
}
