//! Notices changes to the policy file.

use std::path::{Path, PathBuf};

use super::Rules;
use crate::file;

/// The file's bytes, or why there are none.
type Contents = Result<Vec<u8>, String>;

pub struct Follower {
    path: PathBuf,
    judged: Contents,
    last_seen: Contents,
}

impl Follower {
    pub fn start(path: &Path) -> anyhow::Result<(Self, Rules)> {
        let bytes = file::load(path)?;
        let rules = Rules::parse(&bytes, path)?;
        Ok((Self { path: path.into(), judged: Ok(bytes.clone()), last_seen: Ok(bytes) }, rules))
    }

    /// Reports each change once, when two looks running have found the same. A file that is caught half
    /// written can be valid, and its last rule can match far more than it is meant to.
    pub fn look(&mut self) -> Option<anyhow::Result<Rules>> {
        let seen = file::load(&self.path).map_err(|error| format!("{error:#}"));
        if std::mem::replace(&mut self.last_seen, seen) != self.last_seen || self.last_seen == self.judged {
            return None;
        }
        self.judged = self.last_seen.clone();
        Some(match &self.judged {
            Ok(bytes) => Rules::parse(bytes, &self.path),
            Err(why) => Err(anyhow::anyhow!("{why}")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_only_what_has_stopped_changing_and_reports_it_once() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let write = |text: &str| std::fs::write(&file, format!("version: 1\nrules:\n{text}")).unwrap();
        write("");
        let (mut follower, _) = Follower::start(file.path()).unwrap();
        let mut look = || follower.look().map(|result| result.map(|rules| rules.all().len()).ok());
        write("- maxAge: 1s\n");
        assert_eq!(look(), None);
        write("- maxAge: 1s\n  namespaces: [ci]\n- tty: true\n");
        assert_eq!([look(), look(), look()], [None, Some(Some(2)), None]);
        std::fs::remove_file(&file).unwrap();
        assert_eq!([look(), look(), look()], [None, Some(None), None]);
        write("");
        assert_eq!([look(), look()], [None, Some(Some(0))]);
    }
}
