//! Reads YAML. No error quotes the text, which may hold a token.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Error, options};

/// As in kubectl and the kubelet, only the first document counts, and of a repeated key the last.
pub fn first_document(mut bytes: &[u8]) -> Result<Option<Value>, Error> {
    let options = options! { duplicate_keys: DuplicateKeyPolicy::LastWins, with_snippet: false };
    serde_saphyr::read_with_options(&mut bytes, options).next().transpose()
}

/// For hangup's own files, in which a repeated key is an error.
pub fn strict_documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Error> {
    serde_saphyr::from_multiple_with_options(text, options! { with_snippet: false })
}
