//! The check of which client certificates are trusted.
//!
//! Random bytes never carry a good signature, so the input describes a chain, which is then really signed.

use std::sync::LazyLock;
use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, SigningKey, date_time_ymd,
};
use rustls::pki_types::{CertificateDer, UnixTime};

use crate::identity::chain::{Roots, Verified, parse};

const MAX_INTERMEDIATES: usize = 4;
/// The start of 2030.
const NOW: i64 = 1_893_456_000;
/// An Ed25519 key in PKCS #8, up to its seed.
const KEY_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const SIGNATURE_LEN: usize = 64;

/// One for each place in a chain, and last a stranger's. Fixed Ed25519 keys make each failure repeatable.
static KEYS: LazyLock<[KeyPair; 8]> = LazyLock::new(|| {
    std::array::from_fn(|seed| KeyPair::try_from([KEY_PREFIX, &[seed as u8; 32]].concat()).unwrap())
});

/// What sets one certificate apart from a plain one.
#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    Plain,
    EndsEarly,
    MarkedCa,
    NotACa,
    NoCertSign,
    NoIntermediates,
    Expired,
    NotYetValid,
    ServerOnly,
    UnknownCritical,
    Forged,
}

/// A client's chain. It is trusted exactly when it has no fault, and never once a signed byte has changed.
pub fn chain(data: &[u8]) {
    let [depth, order, victim, data @ ..] = data else { return };
    let Some((quirks, edits)) = data.split_at_checked(2 + usize::from(*depth) % (MAX_INTERMEDIATES + 2))
    else {
        return;
    };
    // From the root down to the leaf, as is `chain`.
    let quirks: Vec<_> = quirks.iter().map(|byte| Quirk::pick(*byte)).collect();
    let leaf = quirks.len() - 1;
    let params: Vec<_> = quirks.iter().enumerate().map(|(place, quirk)| quirk.params(place, leaf)).collect();
    let signer =
        |place: usize| &KEYS[if quirks[place] == Quirk::Forged { 7 } else { place.saturating_sub(1) }];
    let issue = |place: usize| {
        let issuer = Issuer::from_params(&params[place.saturating_sub(1)], signer(place));
        params[place].signed_by(&KEYS[place], &issuer).unwrap().der().to_vec()
    };
    let mut chain: Vec<_> = (0..=leaf).map(issue).collect();

    let sound = leaf - 1 <= MAX_INTERMEDIATES
        && !quirks.iter().enumerate().any(|(place, quirk)| quirk.is_fault(place, leaf));
    let expiry = params.iter().map(|params| params.not_after.unix_timestamp()).min().unwrap();
    let verdict = verify(&chain, *order).map(|verified| (verified.name, verified.not_after));
    assert_eq!(verdict, sound.then(|| (name(leaf), expiry)));

    let victim = 1 + usize::from(*victim) % leaf;
    let Some(signed) = edit(&mut chain[victim], edits) else { return };
    assert!(verify(&chain, *order).is_none(), "trusted an altered certificate");

    // Signed again, the altered fields reach the checks that come after the signature.
    let signature_at = chain[victim].len() - SIGNATURE_LEN;
    chain[victim].splice(signature_at.., signer(victim).sign(&signed).unwrap());
    if let Some(verified) = verify(&chain, *order) {
        assert!(!quirks[1..].contains(&Quirk::Forged), "trusted a stranger's signature");
        assert!((NOW + 1..=params[0].not_after.unix_timestamp()).contains(&verified.not_after));
        assert!(chain[leaf].windows(verified.subject.len()).any(|bytes| bytes == verified.subject));
        assert!(!verified.name.chars().any(char::is_control));
    }
}

fn verify(chain: &[Vec<u8>], order: u8) -> Option<Verified> {
    let mut chain: Vec<_> = chain.iter().cloned().map(CertificateDer::from).collect();
    let (roots, leaf) = (Roots::new(vec![chain.remove(0)]), chain.pop()?);
    let turn = usize::from(order) % chain.len().max(1);
    chain.rotate_left(turn);
    roots.verify(&leaf, &chain, UnixTime::since_unix_epoch(Duration::from_secs(NOW as u64)))
}

/// Overwrites bytes in the signed part of a certificate, and returns that part if it has changed.
fn edit(certificate: &mut [u8], edits: &[u8]) -> Option<Vec<u8>> {
    let der = CertificateDer::from(&*certificate);
    let original = parse(&der).unwrap().tbs_certificate.as_ref().to_vec();
    let start = certificate.windows(original.len()).position(|bytes| bytes == original).unwrap();
    let signed = &mut certificate[start..][..original.len()];
    for [high, low, byte] in edits.as_chunks().0 {
        signed[usize::from(u16::from_be_bytes([*high, *low])) % original.len()] = *byte;
    }
    (*signed != original).then(|| signed.to_vec())
}

fn name(place: usize) -> String {
    format!("certificate {place}")
}

impl Quirk {
    /// Most bytes mean no quirk, so that long chains are often sound.
    fn pick(byte: u8) -> Self {
        use Quirk::*;
        let harmless_somewhere = [Plain, EndsEarly, MarkedCa, NotACa, NoCertSign, NoIntermediates, Forged];
        let mut all =
            harmless_somewhere.into_iter().chain([Expired, NotYetValid, ServerOnly, UnknownCritical]);
        all.nth(usize::from(byte % 32)).unwrap_or(Plain)
    }

    /// Whether the kubelet would refuse a chain for it. The root's place is 0.
    fn is_fault(self, place: usize, leaf: usize) -> bool {
        match self {
            Self::Plain | Self::EndsEarly | Self::MarkedCa => false,
            Self::NotACa | Self::NoCertSign => place < leaf,
            Self::NoIntermediates => place + 1 < leaf,
            Self::Forged => place > 0,
            Self::Expired | Self::NotYetValid | Self::ServerOnly | Self::UnknownCritical => true,
        }
    }

    fn params(self, place: usize, leaf: usize) -> CertificateParams {
        let ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name(place));
        (params.not_before, params.not_after) = (date_time_ymd(2020, 1, 1), date_time_ymd(2060, 1, 1));
        params.is_ca = if place == leaf { IsCa::ExplicitNoCa } else { ca };
        match self {
            Self::Plain | Self::Forged => {}
            Self::EndsEarly => params.not_after = date_time_ymd(2040 + place as i32, 1, 1),
            Self::MarkedCa => params.is_ca = ca,
            Self::NotACa => params.is_ca = IsCa::ExplicitNoCa,
            Self::NoCertSign => params.key_usages = vec![KeyUsagePurpose::DigitalSignature],
            Self::NoIntermediates => params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0)),
            Self::Expired => params.not_after = date_time_ymd(2029, 12, 31),
            Self::NotYetValid => params.not_before = date_time_ymd(2030, 1, 2),
            Self::ServerOnly => params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth],
            Self::UnknownCritical => {
                let mut extension = CustomExtension::from_oid_content(&[1, 2, 3, 4], vec![5, 0]);
                extension.set_criticality(true);
                params.custom_extensions.push(extension);
            }
        }
        params
    }
}
