//! Reads a `KubeletConfiguration` from YAML or JSON, as the kubelet does.

use std::fmt;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::{file, yaml};

pub const CLIENT_CA: &str = "/authentication/x509/clientCAFile";

pub fn load(path: &Path) -> anyhow::Result<Value> {
    parse(&file::load(path)?).with_context(|| format!("cannot use {}", path.display()))
}

pub fn parse(bytes: &[u8]) -> anyhow::Result<Value> {
    let document = match serde_json::from_slice(file::without_bom(bytes)) {
        Ok(Section(document)) => document,
        Err(_) => {
            yaml::first_document(bytes).context("it is neither YAML nor JSON")?.context("it is empty")?
        }
    };
    ensure!(document["kind"] == "KubeletConfiguration", "its kind is not KubeletConfiguration");
    Ok(document)
}

/// A JSON object as Go reads it into a struct: unlike in YAML, a repeated section adds to the earlier one.
struct Section(Value);

#[derive(Deserialize)]
#[serde(untagged)]
enum JsonEntry {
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
        while let Some((key, JsonEntry::Section(Self(value)) | JsonEntry::Other(value))) =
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
