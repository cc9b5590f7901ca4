//! The plugin's command line. Flags that kubectl also has are spelled as there.

use super::connection::ClusterFlags;
use crate::admin::protocol::Session;
use crate::cli::history::HistoryFlags;
use crate::cli::kill::KillFlags;
use crate::cli::kubernetes_name;
use crate::model::flag_values::Timeout;
use crate::usage::Usage;

/// See and end exec, attach and port-forward sessions on every node that runs hangup
#[derive(clap::Parser)]
#[command(name = "kubectl-hangup", bin_name = "kubectl hangup", version)]
pub struct Plugin {
    #[command(subcommand)]
    pub command: PluginCommand,
    /// Ask only these nodes
    #[arg(long = "node", global = true, value_name = "NAME", value_delimiter = ',')]
    pub nodes: Vec<String>,
    /// The namespace of the sessions' pods [default: the context's]
    #[arg(short, long, global = true, value_parser = kubernetes_name)]
    namespace: Option<String>,
    /// Sessions in every namespace
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
    #[command(flatten)]
    pub connection: ClusterFlags,
}

#[derive(clap::Subcommand)]
pub enum PluginCommand {
    /// Say for each node whether it is protected, or why not
    Status {
        /// Wait until the newest pod of each node protects it, as after an install, upgrade or rollback
        #[arg(long, conflicts_with = "watch")]
        wait: bool,
        /// How long to wait before naming the other nodes and exiting 1; 0 is no limit
        #[arg(long, value_name = "TIME", default_value = "10m", requires = "wait")]
        timeout: Timeout,
        #[command(flatten)]
        listing: ListingFlags,
    },
    /// List the open sessions
    Sessions {
        /// Only this pod's sessions
        #[arg(long, value_name = "[NAMESPACE/]NAME")]
        pod: Option<String>,
        /// Add each exec's command line, which may hold secrets
        #[arg(long)]
        show_command: bool,
        #[command(flatten)]
        listing: ListingFlags,
    },
    /// List past and open sessions, and why each ended
    History(HistoryFlags),
    /// End sessions, and tell their clients why
    Kill {
        #[command(flatten)]
        order: KillFlags,
        /// Text, or one line of JSON
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
        output: PluginFormat,
    },
    /// Say what is wrong with each node, and how to fix it
    Doctor {
        /// `wide` also shows the checks that passed
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
        output: PluginFormat,
    },
}

#[derive(clap::Args)]
pub struct ListingFlags {
    /// `wide` adds columns, and `json` is one line for each listing
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub output: PluginFormat,
    /// Ask again every two seconds
    #[arg(short, long)]
    pub watch: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum PluginFormat {
    Table,
    Wide,
    Json,
}

/// Which sessions a command is about.
#[derive(Debug, PartialEq)]
pub struct Scope {
    pub namespace: Option<String>,
    pub pod: Option<String>,
}

impl Scope {
    pub fn holds(&self, session: &Session) -> bool {
        self.namespace.as_ref().is_none_or(|namespace| session.namespace == *namespace)
            && self.pod.as_ref().is_none_or(|pod| session.pod == *pod)
    }
}

impl Plugin {
    /// `usual` is the namespace when the command line names none.
    pub fn scope(&self, pod: Option<&str>, usual: Option<&str>) -> Result<Scope, Usage> {
        let (in_pod, pod) = match pod.and_then(|pod| pod.split_once('/')) {
            Some((namespace, name)) => (Some(namespace), Some(name)),
            None => (None, pod),
        };
        for name in in_pod.iter().chain(&pod) {
            kubernetes_name(name).map_err(|why| Usage(format!("--pod: {why}")))?;
        }
        let namespace = match (in_pod, self.namespace.as_deref()) {
            (Some(one), Some(other)) if one != other => {
                return Err(Usage(format!("--pod names the namespace {one}, and -n names {other}")));
            }
            (Some(namespace), _) => Some(namespace),
            (None, _)
                if self.all_namespaces
                    && pod.is_some()
                    && matches!(self.command, PluginCommand::Kill { .. }) =>
            {
                return Err(Usage("kill --pod takes one namespace, not -A".into()));
            }
            (None, _) if self.all_namespaces => None,
            (None, named) => named.or(usual),
        };
        Ok(Scope { namespace: namespace.map(Into::into), pod: pod.map(Into::into) })
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn namespace(line: &str, pod: Option<&str>) -> Result<Option<String>, Usage> {
        let plugin = Plugin::parse_from(["kubectl-hangup"].into_iter().chain(line.split(' ')));
        plugin.scope(pod, Some("usual")).map(|scope| scope.namespace)
    }

    #[test]
    fn chooses_the_namespace_as_kubectl_does_and_never_guesses() {
        assert_eq!(namespace("sessions", None).unwrap().unwrap(), "usual");
        assert_eq!(namespace("-n dev sessions", None).unwrap().unwrap(), "dev");
        assert_eq!(namespace("sessions -n dev -A", None).unwrap(), None);
        assert_eq!(namespace("sessions", Some("prod/web")).unwrap().unwrap(), "prod");
        assert!(namespace("sessions -n dev", Some("prod/web")).is_err());
        assert!(namespace("kill --pod web -A", Some("web")).is_err());
        assert!(namespace("sessions", Some("../web")).is_err());
    }

    #[test]
    fn kill_takes_exactly_one_way_of_choosing_sessions() {
        let parses = |line: &str| Plugin::try_parse_from(format!("kubectl-hangup {line}").split(' ')).is_ok();
        assert!(["kill 1 2", "kill --pod web", "kill --all -A --node a --hang-up"].into_iter().all(parses));
        let unclear = ["kill", "kill -A", "kill --all 1", "kill --all --pod web", "kill 1 --pod web"];
        assert!(!unclear.into_iter().any(parses));
    }
}
