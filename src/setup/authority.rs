//! The node's CA.

use std::path::Path;

use anyhow::{anyhow, ensure};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{Folder, files};
use crate::file;
use crate::identity::ClientCas;

/// As long as kubeadm's own CA.
const LIFE_YEARS: i16 = 10;
const RENEW_WITHIN_SECONDS: i64 = 365 * 24 * 3600;

/// What we need to know of a certificate.
struct CertificateSummary {
    public_key: Vec<u8>,
    not_after: i64,
}

/// Makes what is missing or in its last year. A renewal keeps the key and the name, so the kubelet and the proxy may take
/// it up in either order.
pub fn ensure(folder: &Folder, name: &str, renew: bool) -> anyhow::Result<()> {
    let (cert_path, key_path) = (folder.node_ca_cert(), folder.node_ca_key());
    let key = match files::read(&key_path) {
        Err(error) if files::is_missing(&error) => {
            let key = KeyPair::generate()?;
            files::replace_private(&key_path, key.serialize_pem().as_bytes())?;
            key
        }
        pem => KeyPair::from_pem(&pem?)
            .map_err(|_| anyhow!("{} is damaged; remove it to get a new CA", key_path.display()))?,
    };
    let due = Timestamp::now().as_second() + RENEW_WITHIN_SECONDS;
    let fits = |found: Vec<CertificateSummary>| {
        found[0].public_key == key.subject_public_key_info() && found[0].not_after > due
    };
    if renew || !summaries(&cert_path).is_ok_and(fits) {
        files::replace_private(&cert_path, parameters(name)?.self_signed(&key)?.pem().as_bytes())?;
    }
    Ok(())
}

/// Text that gives a kubelet the same CAs as this file does, whatever is added after it.
pub fn read_certificates(path: &Path) -> anyhow::Result<Vec<u8>> {
    let text = file::load(path)?;
    let (found, trimmed) = (parse(path, &text)?, [text.trim_ascii(), b"\n"].concat());
    // Trimming can mend a block that the kubelet skips.
    let same = ClientCas::read(&trimmed).is_ok_and(|it| it.certificates == found.certificates);
    Ok(if same { trimmed } else { found.to_pem() })
}

/// When the file's first certificate expires.
pub fn expiry(path: &Path) -> anyhow::Result<Timestamp> {
    Ok(Timestamp::from_second(summaries(path)?[0].not_after)?)
}

/// Whether two files have a key in common.
pub fn overlap(one: &Path, other: &Path) -> anyhow::Result<bool> {
    let (one, other) = (summaries(one)?, summaries(other)?);
    Ok(one.iter().any(|a| other.iter().any(|b| a.public_key == b.public_key)))
}

/// Never empty.
fn summaries(path: &Path) -> anyhow::Result<Vec<CertificateSummary>> {
    let summary = |der: &CertificateDer<'_>| {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let not_after = certificate.validity().not_after.timestamp();
        Some(CertificateSummary { public_key: certificate.public_key().raw.into(), not_after })
    };
    let found: Vec<_> = parse(path, &file::load(path)?)?.certificates.iter().filter_map(summary).collect();
    ensure!(!found.is_empty(), "{} holds a damaged certificate", path.display());
    Ok(found)
}

fn parse(path: &Path, text: &[u8]) -> anyhow::Result<ClientCas> {
    ClientCas::read(text).map_err(|why| anyhow!("{} {why}", path.display()))
}

/// The parameters of a CA that is good for client authentication alone.
pub fn parameters(name: &str) -> anyhow::Result<CertificateParams> {
    let today = TimeZone::UTC.to_datetime(Timestamp::now()).date();
    let midnight = |date: jiff::civil::Date| {
        rcgen::date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8)
    };
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    parameters.not_before = midnight(today.yesterday()?);
    parameters.not_after = midnight(today.checked_add(LIFE_YEARS.years())?);
    Ok(parameters)
}
