//! Verifies a client's certificate as the kubelet would.
//!
//! webpki builds the path. Go differs from it in two ways that matter here. Go also checks the
//! root's dates and constraints, so skipping those would widen access. And Go accepts leaves that
//! openssl makes by default, version 1 or marked as a CA, so refusing those would break users.

use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage, RawPublicKeyEntity, VerifiedPath};
use x509_parser::extensions::ParsedExtension;
use x509_parser::oid_registry::OID_X509_EXT_NAME_CONSTRAINTS;
use x509_parser::prelude::{FromDer, X509Certificate, X509Version};

use super::provider::ALGORITHMS;
use crate::model::text::printable;

/// Bounds the search for a path, which a stranger can otherwise make very long.
const MAX_INTERMEDIATES: usize = 4;

pub struct Verified {
    pub subject: Vec<u8>,
    pub name: String,
    /// When the first certificate on its path expires.
    pub not_after: i64,
}

pub struct Roots(Vec<CertificateDer<'static>>);

impl Roots {
    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        Self(certificates)
    }

    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        &self.0
    }

    pub fn subjects(&self) -> Vec<Vec<u8>> {
        self.parsed().map(|(_, root)| root.subject().as_raw().to_vec()).collect()
    }

    pub fn last_expiry(&self) -> i64 {
        self.parsed().map(|(_, root)| expiry(&root)).max().unwrap_or_default()
    }

    pub fn verify(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Option<Verified> {
        let seconds = now.as_secs() as i64;
        let intermediates = &intermediates[..intermediates.len().min(MAX_INTERMEDIATES)];
        let leaf = parse(der).filter(|leaf| usable(leaf, seconds))?;
        let path_expiry =
            self.parsed().filter(|(_, root)| usable(root, seconds)).filter_map(|(root_der, root)| {
                if root_der == der {
                    return Some(i64::MAX);
                }
                let below = match may_issue(&root) {
                    false => None,
                    true if is_unusual(&leaf) => unusual_path(&leaf, &root, intermediates, seconds),
                    true => webpki_path(der, root_der, &root, intermediates, now),
                };
                below.map(|not_after| not_after.min(expiry(&root)))
            });
        let not_after = path_expiry.max()?.min(expiry(&leaf));
        // Of several common names, Go keeps the last.
        let name =
            leaf.subject().iter_common_name().last().and_then(|name| name.as_str().ok()).unwrap_or_default();
        Some(Verified { subject: leaf.subject().as_raw().to_vec(), name: printable(name), not_after })
    }

    fn parsed(&self) -> impl Iterator<Item = (&CertificateDer<'static>, X509Certificate<'_>)> {
        self.0.iter().filter_map(|der| Some((der, parse(der)?)))
    }
}

pub fn parse<'a>(der: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    X509Certificate::from_der(der)
        .ok()
        .filter(|(rest, _)| rest.is_empty())
        .map(|(_, certificate)| certificate)
}

pub fn may_issue(certificate: &X509Certificate<'_>) -> bool {
    let signs =
        certificate.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()));
    signs && (certificate.is_ca() || certificate.version() == X509Version::V1)
}

/// Returns when the first intermediate on the path expires.
fn webpki_path(
    leaf: &CertificateDer<'_>,
    root_der: &CertificateDer<'_>,
    root: &X509Certificate<'_>,
    intermediates: &[CertificateDer<'_>],
    now: UnixTime,
) -> Option<i64> {
    let path_expiry = |path: &VerifiedPath<'_>| {
        let mut between = path.intermediate_certificates();
        allows_depth(root, path.intermediate_certificates().count()).then_some(())?;
        between.try_fold(i64::MAX, |not_after, intermediate| {
            let der = intermediate.der();
            Some(not_after.min(expiry(&parse(&der).filter(may_issue)?)))
        })
    };
    let acceptable =
        |path: &VerifiedPath<'_>| path_expiry(path).map(drop).ok_or(webpki::Error::UnknownIssuer);
    let anchors: [TrustAnchor<'_>; 1] = [webpki::anchor_from_trusted_cert(root_der).ok()?];
    let leaf = EndEntityCert::try_from(leaf).ok()?;
    let usage = KeyUsage::client_auth();
    path_expiry(
        &leaf
            .verify_for_usage(ALGORITHMS.all, &anchors, intermediates, now, usage, None, Some(&acceptable))
            .ok()?,
    )
}

/// Whether webpki would refuse this leaf for its form alone.
fn is_unusual(leaf: &X509Certificate<'_>) -> bool {
    let any_usage = leaf.extended_key_usage().is_ok_and(|usage| usage.is_some_and(|usage| usage.value.any));
    leaf.version() != X509Version::V3 || leaf.extensions().is_empty() || leaf.is_ca() || any_usage
}

/// Follows issuers one by one, with no search, and refuses name constraints rather than judging them.
fn unusual_path(
    leaf: &X509Certificate<'_>,
    root: &X509Certificate<'_>,
    offered: &[CertificateDer<'_>],
    now: i64,
) -> Option<i64> {
    let offered: Vec<_> = offered.iter().filter_map(parse).collect();
    let issued = |child: &X509Certificate<'_>, parent: &X509Certificate<'_>, depth| {
        let constrained = !matches!(parent.get_extension_unique(&OID_X509_EXT_NAME_CONSTRAINTS), Ok(None));
        let fit = !constrained && usable(parent, now) && may_issue(parent) && allows_depth(parent, depth);
        fit && child.issuer().as_raw() == parent.subject().as_raw() && signed_by(child, parent)
    };
    let (mut child, mut not_after) = (leaf, i64::MAX);
    for depth in 0..=offered.len() {
        if issued(child, root, depth) {
            return Some(not_after);
        }
        child = offered.iter().find(|parent| parent.is_ca() && issued(child, parent, depth))?;
        not_after = not_after.min(expiry(child));
    }
    None
}

fn signed_by(child: &X509Certificate<'_>, parent: &X509Certificate<'_>) -> bool {
    let spki = SubjectPublicKeyInfoDer::from(parent.public_key().raw);
    let Ok(key) = RawPublicKeyEntity::try_from(&spki) else { return false };
    let oid = child.signature_algorithm.algorithm.as_bytes();
    // An algorithm's identifier starts with its OID, behind a tag and a length. None of them uses SHA-1.
    ALGORITHMS
        .all
        .iter()
        .filter(|algorithm| algorithm.signature_alg_id().get(2..).is_some_and(|id| id.starts_with(oid)))
        .any(|algorithm| {
            key.verify_signature(*algorithm, child.tbs_certificate.as_ref(), &child.signature_value.data)
                .is_ok()
        })
}

/// What Go asks of every certificate on a path, the root included.
fn usable(certificate: &X509Certificate<'_>, now: i64) -> bool {
    let validity = certificate.validity();
    let for_clients = certificate
        .extended_key_usage()
        .is_ok_and(|usage| usage.is_none_or(|usage| usage.value.client_auth || usage.value.any));
    let understood = certificate.extensions().iter().all(|extension| {
        use ParsedExtension as Known;
        !extension.critical
            || matches!(
                extension.parsed_extension(),
                Known::KeyUsage(_)
                    | Known::BasicConstraints(_)
                    | Known::ExtendedKeyUsage(_)
                    | Known::SubjectAlternativeName(_)
                    | Known::NameConstraints(_)
                    | Known::CertificatePolicies(_)
            )
    });
    (validity.not_before.timestamp()..expiry(certificate)).contains(&now) && for_clients && understood
}

fn allows_depth(issuer: &X509Certificate<'_>, intermediates_below: usize) -> bool {
    issuer.basic_constraints().is_ok_and(|constraints| {
        let limit = constraints.and_then(|constraints| constraints.value.path_len_constraint);
        limit.is_none_or(|limit| intermediates_below <= limit as usize)
    })
}

fn expiry(certificate: &X509Certificate<'_>) -> i64 {
    certificate.validity().not_after.timestamp()
}
