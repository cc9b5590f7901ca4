//! What a check reports.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Ok,
    /// The check cannot be made from here.
    Skip,
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub check: &'static str,
    pub verdict: Severity,
    pub detail: String,
    pub fix: Option<String>,
}

/// The name of a check, from which its findings are made.
#[derive(Clone, Copy)]
pub struct DoctorCheck(pub &'static str);

impl DoctorCheck {
    pub fn ok(self, detail: impl Into<String>) -> Diagnosis {
        Diagnosis { check: self.0, verdict: Severity::Ok, detail: detail.into(), fix: None }
    }

    pub fn skip(self, detail: impl Into<String>, fix: impl Into<String>) -> Diagnosis {
        Diagnosis { verdict: Severity::Skip, ..self.fail(detail, fix) }
    }

    pub fn warn(self, detail: impl Into<String>, fix: impl Into<String>) -> Diagnosis {
        Diagnosis { verdict: Severity::Warn, ..self.fail(detail, fix) }
    }

    pub fn fail(self, detail: impl Into<String>, fix: impl Into<String>) -> Diagnosis {
        Diagnosis { check: self.0, verdict: Severity::Fail, detail: detail.into(), fix: Some(fix.into()) }
    }
}
