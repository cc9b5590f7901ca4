//! What a check reports.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// It cannot be checked from here.
    Skip,
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    pub detail: String,
    pub fix: Option<String>,
}

/// The name of a check, from which its findings are made.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn ok(self, detail: impl Into<String>) -> Finding {
        Finding { check: self.0, verdict: Verdict::Ok, detail: detail.into(), fix: None }
    }

    pub fn skip(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Skip, ..self.fail(detail, fix) }
    }

    pub fn warn(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Warn, ..self.fail(detail, fix) }
    }

    pub fn fail(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { check: self.0, verdict: Verdict::Fail, detail: detail.into(), fix: Some(fix.into()) }
    }
}
