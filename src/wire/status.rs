//! The status that ends an exec or attach, from protocol version 4 on.

use serde_json::{Value, json};

use crate::model::cause::Mishap;

/// The exit code of a session that we ended, as in ssh.
pub const CUT_EXIT_CODE: u8 = 255;

/// White space, which JSON allows ahead of a status and which is an error without one.
pub const OPENING: &[u8] = b" ";

/// A failure with a numeric cause: the Python client crashes on every other shape.
pub fn failure(exit_code: u8, message: &str) -> Vec<u8> {
    json!({
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": "NonZeroExitCode",
        "details": {"causes": [{"reason": "ExitCode", "message": exit_code.to_string()}]},
    })
    .to_string()
    .into_bytes()
}

/// `None` for anything but a whole status that carries an exit code.
pub fn exit_code(status: &[u8]) -> Option<u8> {
    let status: Value = serde_json::from_slice(status).ok()?;
    if status["status"] == "Success" {
        return Some(0);
    }
    let causes = status["details"]["causes"].as_array()?;
    causes.iter().find(|cause| cause["reason"] == "ExitCode")?["message"].as_str()?.parse().ok()
}

/// What kind of failure a status with no exit code reports. Its message quotes the command, so it goes no further.
pub fn runtime_failure(status: &[u8]) -> Option<Mishap> {
    let status: Value = serde_json::from_slice(status).ok()?;
    let message = status["message"].as_str().unwrap_or_default();
    // runc looks a bare name up in the PATH, and calls stat on a path.
    let missing = message.contains("executable file not found")
        || message.contains(": stat ") && message.contains("no such file or directory");
    let failed = status["status"] == "Failure" && status["reason"] != "NonZeroExitCode";
    failed.then_some(if missing { Mishap::CommandNotFound } else { Mishap::RuntimeError })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_exit_code_where_there_is_one() {
        assert_eq!(exit_code(br#"{"metadata":{},"status":"Success"}"#), Some(0));
        assert_eq!(exit_code(&failure(137, "\"killed\"")), Some(137));
        for status in
            [&br#"{"status":"Failure","reason":"InternalError"}"#[..], br#"{"status":"Succ"#, b"[]", b""]
        {
            assert_eq!(exit_code(status), None);
        }
    }
}
