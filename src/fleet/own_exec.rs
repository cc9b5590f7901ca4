//! Tells the exec that asks for a list of sessions from every other exec into hangup's pod.
//!
//! Those others are root on the node, so they must be listed. The plugin makes its own command line unique.

use anyhow::Result;

use crate::admin::protocol::Session;
use crate::setup::files::new_id;

/// A flag that no other exec has.
pub(super) fn flag() -> Result<String> {
    Ok(format!("--asker={}", new_id()?))
}

/// `sessions` has the oldest first, so an exec that copies the asker's command line stays in the list.
pub fn leave_out(sessions: &mut Vec<Session>, command_line: &str) {
    // On a node that is not protected, the exec has gone round hangup and is not there.
    if let Some(own) = sessions.iter().position(|session| session.command.as_deref() == Some(command_line)) {
        sessions.remove(own);
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn session(id: u64, pod: &str, command: &str) -> Session {
        let (namespace, pod) = pod.split_once('/').unwrap();
        serde_json::from_value(serde_json::json!({
            "id": id, "namespace": namespace, "pod": pod, "container": "main", "kind": "exec",
            "protocol": "spdy", "tty": false, "auth": "certificate", "peer": "192.0.2.1:1", "via": "direct",
            "state": "open", "waiting": "nothing", "age_seconds": 0.0, "idle_seconds": 0.0,
            "bytes_in": 0, "bytes_out": 0, "process_draining": false, "command": command,
            "translated": false, "guard": "takeover",
        }))
        .unwrap()
    }

    #[test]
    fn only_the_first_exec_with_that_very_command_line_is_left_out() {
        let own = format!("hangup sessions {}", flag().unwrap());
        let commands = [&format!("hangup sessions {}", flag().unwrap()), &format!("sh {own}"), &own, &own];
        let mut sessions = Vec::from_iter((1..).zip(commands).map(|(id, it)| session(id, "ops/hangup", it)));
        leave_out(&mut sessions, &own);
        assert_eq!(Vec::from_iter(sessions.iter().map(|session| session.id)), [1, 2, 4]);
    }
}
