//! Changes one value in a kubelet's configuration file, without touching another byte.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::files;
use crate::host::kubelet::config_file::{CLIENT_CA, parse};

pub struct Edit {
    pub path: PathBuf,
    before: String,
    after: String,
}

impl Edit {
    pub(super) fn of_client_ca(path: &Path, to: &str) -> anyhow::Result<Self> {
        let texts = files::read(path).ok().and_then(|before| Some((with_client_ca(&before, to)?, before)));
        let (after, before) = texts.with_context(|| {
            format!(
                "cannot edit {} safely; set authentication.x509.clientCAFile to {to} yourself",
                path.display()
            )
        })?;
        Ok(Self { path: path.into(), before, after })
    }

    /// Each changed line's number, and its text before and after.
    pub fn lines(&self) -> impl Iterator<Item = (usize, &str, &str)> {
        let pairs = self.before.lines().zip(self.after.lines()).enumerate();
        pairs.filter(|(_, (old, new))| old != new).map(|(index, (old, new))| (index + 1, old, new))
    }

    pub fn apply(&self) -> anyhow::Result<()> {
        ensure!(
            files::read(&self.path)? == self.before,
            "{} has just changed; try again",
            self.path.display()
        );
        files::replace_in_kind(&self.path, self.after.as_bytes())
    }
}

/// Tries each place where the old value is spelled, and keeps the one that changes that setting alone.
fn with_client_ca(text: &str, to: &str) -> Option<String> {
    let mut wanted = parse(text.as_bytes()).ok()?;
    let old = std::mem::replace(wanted.pointer_mut(CLIENT_CA)?, to.into());
    let old = old.as_str()?;
    text.match_indices(old)
        .map(|(at, _)| [&text[..at], to, &text[at + old.len()..]].concat())
        .find(|edited| parse(edited.as_bytes()).is_ok_and(|document| document == wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_the_setting_alone_in_every_style() {
        for text in [
            "kind: KubeletConfiguration\n# was /ca.crt\nauthentication:\n  x509:\n    clientCAFile: @ # ours\n",
            "\u{feff}---\r\nkind: KubeletConfiguration\r\nauthentication:\r\n  x509:\r\n    clientCAFile: '@'\r\n",
            "kind: KubeletConfiguration\ntlsCertFile: /ca.crt\nauthentication: {x509: {clientCAFile: @}}",
            "kind: KubeletConfiguration\nauthentication:\n  x509:\n    clientCAFile: >-\n      @\n",
            "kind: KubeletConfiguration\nauthentication: {x509: {clientCAFile: @}}\n---\n",
            "kind: KubeletConfiguration\nauthentication: {x509: {clientCAFile: @}}\n---\nclientCAFile: /ca.crt\n",
            "kind: KubeletConfiguration\nauthentication:\n  x509:\n    clientCAFile: /ca.crt\n    clientCAFile: @\n",
            r#"{"kind": "KubeletConfiguration", "authentication": {"x509": {"clientCAFile": "@"}}, "authentication": {}}"#,
            "{\n\t\"kind\": \"KubeletConfiguration\",\n\t\"authentication\": {\"x509\": {\"clientCAFile\": \"@\"}}\n}",
        ] {
            let (before, after) = (text.replace('@', "/ca.crt"), text.replace('@', "/new/bundle.crt"));
            assert_eq!(with_client_ca(&before, "/new/bundle.crt").as_ref(), Some(&after));
            assert_eq!(with_client_ca(&after, "/ca.crt"), Some(before));
        }
    }

    #[test]
    fn declines_an_edit_that_would_change_more() {
        let shared = "kind: KubeletConfiguration\ntlsCertFile: &ca /ca.crt\nauthentication: {x509: {clientCAFile: *ca}}";
        assert_eq!(with_client_ca(shared, "/bundle.crt"), None);
        let plain = "kind: KubeletConfiguration\nauthentication: {x509: {clientCAFile: /ca.crt}}";
        assert_eq!(with_client_ca(plain, "/a, b: c"), None);
    }
}
