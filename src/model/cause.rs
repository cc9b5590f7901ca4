//! The cause of a session's end, as an operator is told it. `docs/causes.md` explains each.
//!
//! A cause is the label of a [`Mishap`], or else of the session's [`Reason`]. It is passed as text, since it is
//! also read back from lines that another release has written.

use super::{Kind, Reason};

/// What a shell and the runtimes report for a process that SIGKILL ended.
const SIGKILLED: u8 = 128 + 9;

super::labels! {
    /// An end that a session's reason does not tell.
    Mishap {
        Sigkill = "sigkill",
        CommandNotFound = "command_not_found",
        RuntimeError = "runtime_error",
        /// The process that held the session died. Another process records this.
        Crashed = "crashed",
    }
}

impl Mishap {
    fn message(self) -> &'static str {
        match self {
            Self::Sigkill => {
                "the command got SIGKILL (exit 137): its container stopped, memory ran out, or someone killed it"
            }
            Self::CommandNotFound => "the command was not found in the container",
            Self::RuntimeError => "the runtime could not run the command, and told the client why",
            Self::Crashed => "hangup crashed or was killed, or its node went down",
        }
    }
}

/// `failure` is what the runtime reported in place of an exit code.
pub fn of(reason: Reason, exit_code: Option<u8>, failure: Option<Mishap>) -> &'static str {
    let mishap = failure.or((exit_code == Some(SIGKILLED)).then_some(Mishap::Sigkill));
    mishap.filter(|_| reason == Reason::Completed).map_or(reason.label(), Mishap::label)
}

/// A command's own exit code is its own business. Leaving is how a client ends anything but an exec.
pub fn is_abnormal(cause: &str, kind: &str, exit_code: Option<u8>) -> bool {
    match reason(cause) {
        Some(Reason::Completed) => false,
        Some(Reason::ClientClosed | Reason::ClientLost) => kind == Kind::Exec.label() && exit_code != Some(0),
        Some(_) | None => true,
    }
}

pub fn in_words(cause: &str, kind: &str, exit_code: Option<u8>) -> String {
    let mishap = || Mishap::ALL.iter().find(|mishap| mishap.label() == cause);
    match (reason(cause), exit_code) {
        (Some(Reason::Completed), Some(code)) if kind == Kind::Exec.label() => {
            format!("the command exited with {code}")
        }
        (Some(Reason::ClientClosed), _) if !is_abnormal(cause, kind, exit_code) => {
            "the client closed its connection".into()
        }
        (Some(reason), _) => reason.message().into(),
        (None, _) => mishap().map_or(cause, |mishap| mishap.message()).into(),
    }
}

fn reason(cause: &str) -> Option<Reason> {
    Reason::ALL.iter().copied().find(|reason| reason.label() == cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_explains_every_cause() {
        let page = include_str!("../../docs/causes.md");
        for cause in Reason::LABELS.iter().chain(Mishap::LABELS) {
            assert!(page.contains(&format!("\n| `{cause}` |")), "docs/causes.md lacks {cause}");
        }
    }

    #[test]
    fn ordinary_ends_are_not_abnormal() {
        for (reason, kind, exit_code, abnormal) in [
            (Reason::Completed, "exec", Some(1), false),
            (Reason::Completed, "exec", Some(130), false),
            (Reason::Completed, "exec", Some(137), true),
            (Reason::ClientClosed, "exec", Some(0), false),
            (Reason::ClientClosed, "exec", None, true),
            (Reason::ClientClosed, "attach", None, false),
            (Reason::ClientLost, "portforward", None, false),
            (Reason::IdleTimeout, "portforward", None, true),
        ] {
            let cause = of(reason, exit_code, None);
            assert_eq!(is_abnormal(cause, kind, exit_code), abnormal, "{cause} {kind} {exit_code:?}");
        }
    }
}
