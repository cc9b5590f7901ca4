//! Makes the certificates that stand in for callers' own.
//!
//! They are written out field by field because the subject must be copied byte for byte: a
//! certificate builder would merge repeated attributes, and each of those is a group.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::SignatureScheme;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::{AlgorithmIdentifier, PrivatePkcs8KeyDer, alg_id};
use rustls::sign::{CertifiedKey, SigningKey};
use yasna::models::ObjectIdentifier;
use yasna::tags::{TAG_GENERALIZEDTIME, TAG_SEQUENCE, TAG_UTCTIME};
use yasna::{DERWriter, Tag};

use super::material::{CertifiedPair, Error};

/// Allows for the node's clock being stepped back.
const BACKDATE_SECONDS: i64 = 3600;
/// RFC 5280 changes the encoding of times at the start of 2050.
const YEAR_2050: i64 = 2_524_608_000;

const BASIC_CONSTRAINTS: &[u64] = &[2, 5, 29, 19];
const EXTENDED_KEY_USAGE: &[u64] = &[2, 5, 29, 37];
const CLIENT_AUTH: &[u64] = &[1, 3, 6, 1, 5, 5, 7, 3, 2];

const SCHEMES: [(SignatureScheme, AlgorithmIdentifier); 5] = [
    (SignatureScheme::ECDSA_NISTP256_SHA256, alg_id::ECDSA_SHA256),
    (SignatureScheme::ECDSA_NISTP384_SHA384, alg_id::ECDSA_SHA384),
    (SignatureScheme::ECDSA_NISTP521_SHA512, alg_id::ECDSA_SHA512),
    (SignatureScheme::RSA_PKCS1_SHA256, alg_id::RSA_PKCS1_SHA256),
    (SignatureScheme::ED25519, alg_id::ED25519),
];

/// Holds the one key of all stand-ins, which is made at start-up and never leaves memory.
pub struct Minter {
    key: Arc<dyn SigningKey>,
    pub untrusted: Arc<CertifiedKey>,
}

impl Minter {
    pub fn new() -> Result<Self, Error> {
        let pair = rcgen::KeyPair::generate().map_err(Error::crypto)?;
        let key = any_supported_type(&PrivatePkcs8KeyDer::from(pair.serialize_der()).into())
            .map_err(Error::crypto)?;
        let mut params = rcgen::CertificateParams::default();
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, "hangup: the caller's certificate did not verify");
        let certificate = params.self_signed(&pair).map_err(Error::crypto)?;
        Ok(Self { untrusted: Arc::new(CertifiedKey::new(vec![certificate.into()], key.clone())), key })
    }

    /// Times are in Unix seconds.
    pub fn stand_in(
        &self,
        ca: &CertifiedPair,
        subject: &[u8],
        now: i64,
        not_after: i64,
    ) -> Result<Arc<CertifiedKey>, Error> {
        let (signer, algorithm) = SCHEMES
            .iter()
            .find_map(|(scheme, algorithm)| Some((ca.keys.key.choose_scheme(&[*scheme])?, algorithm)))
            .ok_or_else(|| Error::crypto("the node CA's key cannot sign certificates"))?;
        let public_key = self.key.public_key().ok_or_else(|| Error::crypto("our key has no public half"))?;
        let validity = [time(now - BACKDATE_SECONDS)?, time(not_after)?];
        let mut serial = [0; 16];
        aws_lc_rs::rand::fill(&mut serial).map_err(Error::crypto)?;
        let algorithm = yasna::construct_der(|der| tagged(der, TAG_SEQUENCE, algorithm));

        let unsigned = yasna::construct_der(|der| {
            der.write_sequence(|fields| {
                fields.next().write_tagged(Tag::context(0), |version| version.write_u8(2));
                fields.next().write_bigint_bytes(&serial, true);
                fields.next().write_der(&algorithm);
                fields.next().write_der(&ca.subject);
                fields.next().write_sequence(|times| {
                    validity.iter().for_each(|(tag, text)| tagged(times.next(), *tag, text.as_bytes()));
                });
                fields.next().write_der(subject);
                fields.next().write_der(&public_key);
                fields.next().write_tagged(Tag::context(3), client_only);
            });
        });
        let signature = signer.sign(&unsigned).map_err(Error::crypto)?;
        let certificate = yasna::construct_der(|der| {
            der.write_sequence(|parts| {
                parts.next().write_der(&unsigned);
                parts.next().write_der(&algorithm);
                parts.next().write_bitvec_bytes(&signature, signature.len() * 8);
            });
        });
        // A node CA that is not its own issuer is needed to complete the path.
        let issuers = ca.keys.cert.iter().filter(|_| !ca.self_issued).cloned();
        let chain = std::iter::once(certificate.into()).chain(issuers).collect();
        Ok(Arc::new(CertifiedKey::new(chain, self.key.clone())))
    }
}

/// The extensions: not a CA, and good for client authentication alone.
fn client_only(der: DERWriter<'_>) {
    let oid = ObjectIdentifier::from_slice;
    let not_a_ca = yasna::construct_der(|der| der.write_sequence(|_| {}));
    let usage =
        yasna::construct_der(|der| der.write_sequence(|usages| usages.next().write_oid(&oid(CLIENT_AUTH))));
    der.write_sequence(|extensions| {
        for (name, value) in [(BASIC_CONSTRAINTS, not_a_ca), (EXTENDED_KEY_USAGE, usage)] {
            extensions.next().write_sequence(|extension| {
                extension.next().write_oid(&oid(name));
                extension.next().write_bytes(&value);
            });
        }
    });
}

/// Writes contents that are already encoded.
fn tagged(der: DERWriter<'_>, tag: Tag, contents: &[u8]) {
    let form = if tag == TAG_SEQUENCE { yasna::PCBit::Constructed } else { yasna::PCBit::Primitive };
    der.write_tagged_der(&yasna::models::TaggedDerValue::from_tag_pc_and_bytes(tag, form, contents.to_vec()));
}

fn time(seconds: i64) -> Result<(Tag, String), Error> {
    let (tag, layout) = if seconds < YEAR_2050 {
        (TAG_UTCTIME, "%y%m%d%H%M%SZ")
    } else {
        (TAG_GENERALIZEDTIME, "%Y%m%d%H%M%SZ")
    };
    Ok((tag, Timestamp::from_second(seconds).map_err(Error::crypto)?.strftime(layout).to_string()))
}
