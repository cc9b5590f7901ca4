//! The TLS settings with which we question the kubelet. Each makes a full handshake, to see its certificate.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::UnixTime;
use rustls::{CipherSuite, ClientConfig};
use yasna::models::ObjectIdentifier;

use super::Store;
use super::material::Error;
use super::provider::PROVIDER;
use super::tls::{self, ClientCertificate};

/// A user in no group, whom no role names. Its certificate is used for one request and never leaves this process.
const USER: &str = "hangup:trust-check";
const LIFE_SECONDS: i64 = 60;
const COMMON_NAME: &[u64] = &[2, 5, 4, 3];

impl Store {
    /// Changes whenever a certificate file does.
    pub fn generation(&self) -> u64 {
        self.current.load().anonymous.id
    }

    pub fn without_certificate(&self) -> Result<Arc<ClientConfig>, Error> {
        tls::client_config(PROVIDER.clone(), ClientCertificate::new(None), &self.pins)
    }

    pub fn probe(&self, now: UnixTime) -> Result<(Arc<ClientConfig>, Arc<ClientCertificate>), Error> {
        let subject = yasna::construct_der(|der| {
            der.write_sequence(|name| {
                name.next().write_set(|attributes| {
                    attributes.next().write_sequence(|attribute| {
                        attribute.next().write_oid(&ObjectIdentifier::from_slice(COMMON_NAME));
                        attribute.next().write_utf8_string(USER);
                    });
                });
            });
        });
        let (node_ca, now) = (&self.current.load().material.node_ca, now.as_secs() as i64);
        let keys = self.minter.stand_in(node_ca, &subject, now, now + LIFE_SECONDS)?;
        let probe = ClientCertificate::new(Some(keys));
        Ok((tls::client_config(PROVIDER.clone(), probe.clone(), &self.pins)?, probe))
    }

    /// For each TLS 1.2 suite that suits the serving key, settings that speak nothing else.
    pub fn tls12_trials(&self) -> Result<Vec<(CipherSuite, Arc<ClientConfig>)>, Error> {
        let key = self.current.load().material.serving.keys.key.algorithm();
        let suites = PROVIDER.cipher_suites.iter();
        suites
            .filter(|suite| suite.tls13().is_none() && suite.usable_for_signature_algorithm(key))
            .map(|suite| {
                let provider =
                    CryptoProvider { cipher_suites: vec![*suite], ..CryptoProvider::clone(&PROVIDER) };
                Ok((
                    suite.suite(),
                    tls::client_config(provider.into(), ClientCertificate::new(None), &self.pins)?,
                ))
            })
            .collect()
    }
}
