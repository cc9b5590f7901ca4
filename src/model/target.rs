//! What a streaming request asks for. It labels and times a session, and never authorizes one.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::text::printable;

super::labels! {
    Kind {
        Exec = "exec",
        Attach = "attach",
        PortForward = "portforward",
        /// An upgrade on a path that we do not know.
        Other = "other",
    }
}

impl Kind {
    /// Whether the session has an exit status to report.
    pub fn runs_command(self) -> bool {
        matches!(self, Self::Exec | Self::Attach)
    }
}

impl std::str::FromStr for Kind {
    type Err = String;

    /// Takes the label, and the spellings of kubectl and the kubelet.
    fn from_str(word: &str) -> Result<Self, String> {
        match word {
            "exec" => Ok(Self::Exec),
            "attach" => Ok(Self::Attach),
            "portforward" | "port-forward" | "portForward" => Ok(Self::PortForward),
            _ => Err("write exec, attach or portforward".into()),
        }
    }
}

/// Every string here is printable and of bounded length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub kind: Kind,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub command: Vec<String>,
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
    pub tty: bool,
    /// It is the download of `kubectl cp --retries`.
    pub resumable_copy: bool,
}

impl Target {
    /// Arguments beyond this many are not recorded.
    pub const MAX_ARGUMENTS: usize = 64;

    pub fn parse(path: &str, query: &str) -> Self {
        Self::parse_decoded(&percent_decode_str(path).decode_utf8_lossy(), query)
    }

    fn parse_decoded(path: &str, query: &str) -> Self {
        let segments: Vec<&str> = path.trim_matches('/').splitn(6, '/').collect();
        let (kind, namespace, pod, container) = match segments[..] {
            ["exec", ns, pod, container] | ["exec", ns, pod, _, container] => {
                (Kind::Exec, ns, pod, container)
            }
            ["attach", ns, pod, container] | ["attach", ns, pod, _, container] => {
                (Kind::Attach, ns, pod, container)
            }
            ["portForward", ns, pod] | ["portForward", ns, pod, _] => (Kind::PortForward, ns, pod, ""),
            _ => (Kind::Other, "", "", ""),
        };
        // As in the kubelet, the first value counts and only `1` is true.
        let flag = |name| values(query, name).next().is_some_and(|value| value == "1");
        let tty = flag("tty");
        Self {
            kind,
            namespace: printable(namespace),
            pod: printable(pod),
            container: printable(container),
            command: values(query, "command")
                .take(Self::MAX_ARGUMENTS)
                .map(|argument| printable(&argument))
                .collect(),
            stdin: flag("input"),
            stdout: flag("output"),
            stderr: flag("error") && !tty,
            tty,
            resumable_copy: kind == Kind::Exec && !tty && !flag("input") && is_resumable_copy(query),
        }
    }

    /// Whether the kubelet is sure to read the stream flags of `query` as we do. Go skips a pair that
    /// it cannot decode, and would then go by a later one.
    pub fn has_plain_flags(query: &str) -> bool {
        ["input", "output", "error", "tty"].iter().all(|name| values(query, name).count() <= 1)
    }

    /// `/run` names its container as `/exec` does, and splits one `cmd` at spaces. `None` for any other path.
    pub fn parse_run(path: &str, query: &str) -> Option<Self> {
        let path = percent_decode_str(path).decode_utf8_lossy();
        let container = path.trim_start_matches('/').strip_prefix("run/")?;
        let command = values(query, "cmd").next().unwrap_or_default();
        let command = command.split_terminator(' ').take(Self::MAX_ARGUMENTS).map(printable).collect();
        Some(Self { command, ..Self::parse_decoded(&format!("/exec/{container}"), "") })
    }

    /// `/containerLogs` names its container as `/exec` does. `None` for any other path.
    pub fn parse_logs(path: &str) -> Option<Self> {
        let path = percent_decode_str(path).decode_utf8_lossy();
        let container = path.trim_start_matches('/').strip_prefix("containerLogs/")?;
        Some(Self { kind: Kind::Other, ..Self::parse_decoded(&format!("/exec/{container}"), "") })
    }
}

/// kubectl runs `sh -c "tar cf - PATH | tail -c+N"`.
fn is_resumable_copy(query: &str) -> bool {
    let arguments: Vec<_> = values(query, "command").take(4).collect();
    let [shell, option, script] = &arguments[..] else { return false };
    let offset = script.strip_prefix("tar cf - ").and_then(|rest| rest.rsplit_once(" | tail -c+"));
    (&**shell, &**option) == ("sh", "-c") && offset.is_some_and(|(_, offset)| offset.parse::<u64>().is_ok())
}

fn values<'a>(query: &'a str, name: &'a str) -> impl Iterator<Item = Cow<'a, str>> {
    form_urlencoded::parse(query.as_bytes()).filter_map(move |(key, value)| (key == name).then_some(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_paths_with_and_without_a_uid() {
        for path in ["/exec/ns/p/c", "/exec/ns/p/1234/c", "/exec/ns/p/c/", "/%65xec/ns/p/c"] {
            let target = Target::parse(path, "");
            assert_eq!(
                (target.kind, &*target.namespace, &*target.pod, &*target.container),
                (Kind::Exec, "ns", "p", "c")
            );
        }
        assert_eq!(Target::parse("/portForward/ns/p/1234", "").kind, Kind::PortForward);
        assert_eq!(Target::parse("/portforward/ns/p", "").kind, Kind::Other);
    }

    #[test]
    fn knows_the_one_command_line_of_a_resumable_copy() {
        let resumable = |script: &str, more: &str| {
            let script: String = form_urlencoded::byte_serialize(script.as_bytes()).collect();
            Target::parse("/exec/n/p/c", &format!("command=sh&command=-c&command={script}{more}"))
                .resumable_copy
        };
        assert!(resumable("tar cf - /a b | tail -c+0", "&output=1"));
        assert!(resumable("tar cf - '/a' | tail -c+4097", ""));
        for script in ["tar cf - /a", "tar cf - /a | tail -c+1; rm -r /a", "cd /; tar cf - a | tail -c+1"] {
            assert!(!resumable(script, ""), "{script}");
        }
        for more in ["&command=x", "&input=1", "&tty=1"] {
            assert!(!resumable("tar cf - /a | tail -c+0", more), "{more}");
        }
    }

    #[test]
    fn reads_flags_as_the_kubelet_does() {
        let target = Target::parse(
            "/exec/n/p/c",
            "input=true&output=1&output=0&error=1&tty=1&command=a+b&command=%1b",
        );
        assert_eq!((target.stdin, target.stdout, target.stderr, target.tty), (false, true, false, true));
        assert_eq!(target.command, ["a b", "\\u{1b}"]);
    }
}
