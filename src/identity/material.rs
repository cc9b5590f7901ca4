//! Reads certificates and keys, and says which flag is at fault when it cannot.

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;
use x509_parser::prelude::X509Certificate;

use super::ClientCas;
use super::chain::{self, Roots};
use crate::pem;

/// One of something for each certificate flag.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inputs<T> {
    pub tls_cert: T,
    pub tls_key: T,
    pub client_ca: T,
    pub node_ca_cert: T,
    pub node_ca_key: T,
}

pub type Pem = Inputs<Vec<u8>>;

pub(super) const FLAGS: Inputs<&str> = Inputs {
    tls_cert: "--tls-cert",
    tls_key: "--tls-key",
    client_ca: "--client-ca",
    node_ca_cert: "--node-ca-cert",
    node_ca_key: "--node-ca-key",
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{flag}: cannot read {path}: {cause}")]
    Unreadable { flag: &'static str, path: String, cause: String, missing: bool },
    #[error("{flag}: {cause}")]
    Unusable { flag: &'static str, cause: String },
    #[error("cannot set up TLS: {0}")]
    Crypto(String),
}

impl Error {
    /// Whether the kubelet may simply not have written its serving certificate yet.
    pub fn serving_certificate_is_missing(&self) -> bool {
        matches!(self, Self::Unreadable { flag, missing: true, .. } if [FLAGS.tls_cert, FLAGS.tls_key].contains(flag))
    }

    /// What to say while we wait for the files to come right.
    pub fn while_waiting(&self) -> String {
        match self {
            Self::Unreadable { path, .. } if self.serving_certificate_is_missing() => {
                let waiting = format!("waiting for the kubelet's serving certificate: {path} is missing");
                // The chart mounts the kubelet's usual folder by itself.
                match Path::new(path)
                    .parent()
                    .filter(|folder| !folder.ends_with("kubelet/pki") || !folder.exists())
                {
                    Some(folder) => format!(
                        "{waiting}; for a pod, add {} to the chart's hostPaths.certificates",
                        folder.display()
                    ),
                    None => waiting,
                }
            }
            Self::Unreadable { .. } | Self::Unusable { .. } | Self::Crypto(_) => self.to_string(),
        }
    }

    pub(super) fn crypto(error: impl ToString) -> Self {
        Self::Crypto(error.to_string())
    }
}

fn unusable(flag: &'static str, cause: impl ToString) -> Error {
    Error::Unusable { flag, cause: cause.to_string() }
}

#[derive(Clone)]
pub struct Material {
    pub serving: CertifiedPair,
    pub roots: Arc<Roots>,
    pub node_ca: CertifiedPair,
}

impl Material {
    pub fn parse(pem: &Pem) -> Result<Self, Error> {
        Ok(Self {
            serving: serving(&pem.tls_cert, &pem.tls_key)?,
            roots: roots(&pem.client_ca, None)?,
            node_ca: node_ca(&pem.node_ca_cert, &pem.node_ca_key)?,
        })
    }
}

/// A key, its certificate first, and whatever else was in the certificate's file.
#[derive(Clone)]
pub struct CertifiedPair {
    pub keys: Arc<CertifiedKey>,
    /// The raw subject of the key's certificate.
    pub subject: Vec<u8>,
    pub self_issued: bool,
    pub not_after: i64,
    may_issue: bool,
}

pub fn serving(cert: &[u8], key: &[u8]) -> Result<CertifiedPair, Error> {
    pair((FLAGS.tls_cert, cert), (FLAGS.tls_key, key))
}

pub fn node_ca(cert: &[u8], key: &[u8]) -> Result<CertifiedPair, Error> {
    let pair = pair((FLAGS.node_ca_cert, cert), (FLAGS.node_ca_key, key))?;
    if !pair.may_issue {
        return Err(unusable(
            FLAGS.node_ca_cert,
            "this is not a CA certificate, so the kubelet would refuse what it signs",
        ));
    }
    Ok(pair)
}

/// `before` is what has been trusted until now, if anything.
pub fn roots(bundle: &[u8], before: Option<&Roots>) -> Result<Arc<Roots>, Error> {
    let found =
        ClientCas::read(bundle).map_err(|why| unusable(FLAGS.client_ca, format!("the file {why}")))?;
    Ok(Arc::new(Roots::new(match before {
        Some(before) => found.replacing(before.certificates()),
        None => found.certificates,
    })))
}

fn pair(
    (cert_flag, cert): (&'static str, &[u8]),
    (key_flag, key): (&'static str, &[u8]),
) -> Result<CertifiedPair, Error> {
    let mut chain = certificates(cert_flag, cert)?;
    let key = pem::private_key(key).map_err(|error| unusable(key_flag, error))?;
    let key = any_supported_type(&key).map_err(|_| {
        unusable(key_flag, "the key is damaged, or is not RSA of 2048 bits or more, ECDSA or Ed25519")
    })?;
    let public = key.public_key().ok_or_else(|| unusable(key_flag, "the key has no public half"))?;
    let mut own = None;
    for (index, certificate) in chain.iter().enumerate() {
        if parse(cert_flag, certificate)?.public_key().raw == &*public {
            own.get_or_insert(index);
        }
    }
    let own = own.ok_or_else(|| {
        unusable(key_flag, format!("the key does not match the certificate of {cert_flag}"))
    })?;
    chain[..=own].rotate_right(1);
    let leaf = parse(cert_flag, &chain[0])?;
    let (subject, issuer) = (leaf.subject().as_raw().to_vec(), leaf.issuer().as_raw().to_vec());
    let (not_after, may_issue) = (leaf.validity().not_after.timestamp(), chain::may_issue(&leaf));
    let keys = Arc::new(CertifiedKey::new(chain, key));
    Ok(CertifiedPair { keys, self_issued: subject == issuer, subject, not_after, may_issue })
}

fn certificates(flag: &'static str, text: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    pem::certificates(text).map_err(|error| unusable(flag, error))
}

fn parse<'a>(flag: &'static str, der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    chain::parse(der).ok_or_else(|| unusable(flag, "the file holds a certificate that is not valid X.509"))
}
