//! The TLS settings of both legs.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme,
};

use super::chain;
use super::material::{Error, Material};
use super::provider::{ALGORITHMS, PROVIDER};
use super::tls12_suites::Tls12Suites;
use crate::model::lock;

/// A kubelet may go on serving a certificate for a while after its file has been replaced.
const MAX_PINS: usize = 4;
/// For each identity. rustls needs more than 8 to keep any.
const MAX_TLS_SESSIONS: usize = 16;

pub fn server_config(material: &Material, offer: &Tls12Suites) -> Result<Arc<ServerConfig>, Error> {
    let hints = material.roots.subjects().into_iter().map(DistinguishedName::from).collect();
    let mut provider = CryptoProvider::clone(&PROVIDER);
    provider.cipher_suites.retain(|suite| suite.tls13().is_some() || offer.has(suite.suite()));
    let versions = match provider.cipher_suites.iter().all(|suite| suite.tls13().is_some()) {
        true => &[&rustls::version::TLS13],
        false => rustls::DEFAULT_VERSIONS,
    };
    let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(versions)
        .map_err(Error::crypto)?
        .with_client_cert_verifier(Arc::new(AnyCertificate { hints }))
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(material.serving.keys.clone())));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // The apiserver never resumes, and so every connection proves its key afresh.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

/// Offers only the TLS versions for which `provider` has a cipher suite.
pub fn client_config(
    provider: Arc<CryptoProvider>,
    certificate: Arc<ClientCertificate>,
    pins: &Arc<Pins>,
) -> Result<Arc<ClientConfig>, Error> {
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(Error::crypto)?
        .dangerous()
        .with_custom_certificate_verifier(pins.clone())
        .with_client_cert_resolver(certificate);
    config.resumption = Resumption::in_memory_sessions(MAX_TLS_SESSIONS);
    Ok(Arc::new(config))
}

/// The two signature checks that both kinds of verifier owe, made with the certificate's bare key
/// because webpki cannot read version 1 certificates.
macro_rules! verify_handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            verify_tls12(message, &public_key(certificate)?, signed)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            rustls::crypto::verify_tls13_signature_with_raw_key(
                message,
                &public_key(certificate)?,
                signed,
                &ALGORITHMS,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            ALGORITHMS.supported_schemes()
        }
    };
}

fn public_key<'a>(der: &'a CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'a>, rustls::Error> {
    Ok(chain::parse(der).ok_or(CertificateError::BadEncoding)?.tbs_certificate.subject_pki.raw.into())
}

fn verify_tls12(
    message: &[u8],
    key: &SubjectPublicKeyInfoDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let key = webpki::RawPublicKeyEntity::try_from(key).map_err(|_| CertificateError::BadEncoding)?;
    let schemes = ALGORITHMS.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
    let valid = schemes
        .flat_map(|(_, algorithms)| algorithms.iter())
        .any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok());
    valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
}

/// As at the kubelet, the handshake proves only that the client holds its certificate's key. A bad
/// certificate must get this far, since a token beside it may still be good.
#[derive(Debug)]
struct AnyCertificate {
    hints: Vec<DistinguishedName>,
}

impl ClientCertVerifier for AnyCertificate {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    verify_handshake_signatures!();
}

/// Accepts upstream only the certificates that we have served ourselves. Names and dates cannot be
/// checked: the kubelet's default certificate does not name 127.0.0.1 and is never renewed.
#[derive(Debug, Default)]
pub struct Pins(Mutex<VecDeque<CertificateDer<'static>>>);

impl Pins {
    pub fn add(&self, serving: &CertifiedKey) {
        let mut pins = lock(&self.0);
        if let Some(leaf) = serving.cert.first().filter(|leaf| !pins.contains(leaf)) {
            pins.push_front(leaf.clone());
            pins.truncate(MAX_PINS);
        }
    }
}

impl ServerCertVerifier for Pins {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let pinned = lock(&self.0).iter().any(|pin| pin == leaf);
        pinned
            .then(ServerCertVerified::assertion)
            .ok_or(CertificateError::ApplicationVerificationFailure.into())
    }

    verify_handshake_signatures!();
}

/// Shows this certificate, or none, whichever CAs the kubelet names.
#[derive(Debug)]
pub struct ClientCertificate {
    keys: Option<Arc<CertifiedKey>>,
    /// Whether the kubelet has sent a CertificateRequest. A kubelet with no client CA never does.
    pub requested: AtomicBool,
}

impl ClientCertificate {
    pub fn new(keys: Option<Arc<CertifiedKey>>) -> Arc<Self> {
        Arc::new(Self { keys, requested: AtomicBool::new(false) })
    }
}

impl ResolvesClientCert for ClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.requested.store(true, Ordering::Relaxed);
        self.keys.clone()
    }

    fn has_certs(&self) -> bool {
        self.keys.is_some()
    }
}
