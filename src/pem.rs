//! Reads certificates and keys from PEM text.

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::file::without_bom;

/// Stands in for the library's errors, which can quote the file, and so a key.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the file holds no PEM {0}")]
    Missing(&'static str),
    #[error("the file ends in the middle of a PEM block")]
    Truncated,
    #[error("the file holds a damaged PEM block")]
    Damaged,
    #[error("the key is encrypted; hangup needs it without a passphrase")]
    Encrypted,
}

/// All of them, in order, and at least one. Other blocks and the text between blocks are skipped.
pub fn certificates(text: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(without_bom(text)).collect();
    all.and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) })
        .map_err(|error| fault(&error, "certificate"))
}

/// The first one.
pub fn private_key(text: &[u8]) -> Result<PrivateKeyDer<'static>, Error> {
    PrivateKeyDer::from_pem_slice(without_bom(text)).map_err(|error| {
        let encrypted = text.windows(9).any(|word| word == b"ENCRYPTED");
        if encrypted { Error::Encrypted } else { fault(&error, "private key") }
    })
}

fn fault(error: &pem::Error, wanted: &'static str) -> Error {
    match error {
        pem::Error::NoItemsFound => Error::Missing(wanted),
        pem::Error::MissingSectionEnd { .. } => Error::Truncated,
        _ => Error::Damaged,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(label: &str, body: &str) -> String {
        format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----\n")
    }

    #[test]
    fn takes_each_kind_from_a_mixed_file() {
        let (first, second) = (block("CERTIFICATE", "AQ=="), block("CERTIFICATE", "Ag=="));
        let text = format!("\u{feff}{first}# a comment\n{}{second}", block("PRIVATE KEY", "Aw=="));
        assert_eq!(certificates(text.as_bytes()).unwrap(), [vec![1].into(), vec![2].into()]);
        assert_eq!(private_key(text.as_bytes()).unwrap().secret_der(), [3]);
    }

    #[test]
    fn says_what_is_wrong() {
        let good = block("CERTIFICATE", "AQ==");
        for (text, error) in [
            (block("PRIVATE KEY", "AQ=="), Error::Missing("certificate")),
            (format!("{good}-----BEGIN CERTIFICATE-----\nAQ==\n"), Error::Truncated),
            (format!("{good}{}", block("CERTIFICATE", "!")), Error::Damaged),
        ] {
            assert_eq!(certificates(text.as_bytes()), Err(error));
        }
        assert_eq!(private_key(block("ENCRYPTED PRIVATE KEY", "AQ==").as_bytes()), Err(Error::Encrypted));
    }
}
