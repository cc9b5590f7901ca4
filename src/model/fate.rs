//! What became of an exec's command after its session had ended.

super::labels! {
    Fate {
        /// Nobody asked for it to be hung up.
        Kept = "kept",
        /// It would have been hung up without `--observe`.
        Observed = "observed",
        /// It ended before any signal was sent.
        Ended = "ended",
        HungUp = "hung_up",
        /// It outlived SIGHUP, and ended on SIGKILL.
        Killed = "killed",
        Survived = "survived",
        Ambiguous = "ambiguous",
        NotFound = "not_found",
        /// A privilege is missing, or the runtime cannot be asked.
        Unable = "unable",
    }
}

impl Fate {
    /// `None` for a command that has stopped.
    pub fn why_it_may_run_on(self) -> Option<&'static str> {
        Some(match self {
            Self::Ended | Self::HungUp | Self::Killed => return None,
            Self::Kept => "no `abandoned: hangUp` rule or --hang-up applied when its session ended",
            Self::Observed => "the proxy runs with --observe",
            Self::Survived => "it has not ended on SIGKILL",
            Self::Ambiguous => "its process cannot be told from another, so none was signalled",
            Self::NotFound => "its process was not found",
            Self::Unable => "the proxy cannot signal it",
        })
    }
}

/// A command's fate, and what more there is to say of it.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub fate: Fate,
    pub detail: Option<String>,
}

impl From<Fate> for Verdict {
    fn from(fate: Fate) -> Self {
        Self { fate, detail: None }
    }
}

impl Verdict {
    /// `None` for a command that has stopped.
    pub fn why_it_may_run_on(&self) -> Option<String> {
        let why = self.fate.why_it_may_run_on()?;
        Some(self.detail.as_ref().map_or(why.into(), |detail| format!("{why}: {detail}")))
    }
}
