//! Reads a kubelet's configuration file, and changes one value in it without touching another byte.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

use super::files;
use crate::file;

pub const CLIENT_CA: &str = "/authentication/x509/clientCAFile";

pub fn load(path: &Path) -> anyhow::Result<Value> {
    let bytes = file::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(&bytes).with_context(|| format!("cannot use {}", path.display()))
}

/// As in the kubelet, only the first document counts, and of a repeated key the last.
fn parse(mut bytes: &[u8]) -> anyhow::Result<Value> {
    let options =
        serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins, with_snippet: false };
    let json = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
    let json = json.ok().map(|Section(section)| Ok(section));
    let first = json.or_else(|| serde_saphyr::read_with_options(&mut bytes, options).next());
    let document: Value = first.context("it is empty")?.context("it is neither YAML nor JSON")?;
    ensure!(document["kind"] == "KubeletConfiguration", "its kind is not KubeletConfiguration");
    Ok(document)
}

/// A JSON object as Go reads it into a struct: unlike in YAML, a repeated section adds to the earlier one.
struct Section(Value);

#[derive(Deserialize)]
#[serde(untagged)]
enum Entry {
    Section(Section),
    Other(Value),
}

impl<'de> Deserialize<'de> for Section {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Value::Object(Map::new())))
    }
}

impl<'de> Visitor<'de> for Section {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, Entry::Section(Self(value)) | Entry::Other(value))) =
            entries.next_entry::<String, _>()?
        {
            merge(&mut self.0[key], value);
        }
        Ok(self)
    }
}

fn merge(earlier: &mut Value, later: Value) {
    match later {
        Value::Object(section) if earlier.is_object() => {
            section.into_iter().for_each(|(key, value)| merge(&mut earlier[key], value));
        }
        later => *earlier = later,
    }
}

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
