//! A cluster's certificates, made afresh for each test.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair};
use rustls::client::WantsClientCert;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, SupportedProtocolVersion};
use tempfile::TempDir;

#[derive(Clone)]
pub struct Credential {
    pub der: CertificateDer<'static>,
    pub pem: String,
    /// PKCS#8.
    pub key_der: Vec<u8>,
    pub key_pem: String,
}

impl Credential {
    fn new(certificate: &rcgen::Certificate, key: &KeyPair) -> Self {
        let (der, pem) = (certificate.der().clone(), certificate.pem());
        Self { der, pem, key_der: key.serialize_der(), key_pem: key.serialize_pem() }
    }

    pub fn key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key_der.clone().into())
    }
}

pub struct Authority {
    pub own: Credential,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        Self::with_key(name, KeyPair::generate().unwrap())
    }

    pub fn with_key(name: &str, key: KeyPair) -> Self {
        let mut params = named(name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self {
            own: Credential::new(&params.self_signed(&key).unwrap(), &key),
            issuer: Issuer::new(params, key),
        }
    }

    pub fn client(&self, name: &str) -> Credential {
        self.client_until(name, jiff::Timestamp::now().as_second() + 3600)
    }

    pub fn client_until(&self, name: &str, unix_seconds: i64) -> Credential {
        let mut params = named(name);
        params.distinguished_name.push(DnType::OrganizationName, "testers");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(unix_seconds as u64);
        self.sign(&params, &KeyPair::generate().unwrap())
    }

    pub fn server(&self) -> Credential {
        self.server_with_key(&KeyPair::generate().unwrap())
    }

    pub fn server_with_key(&self, key: &KeyPair) -> Credential {
        let mut params = named("node");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        self.sign(&params, key)
    }

    fn sign(&self, params: &CertificateParams, key: &KeyPair) -> Credential {
        Credential::new(&params.signed_by(key, &self.issuer).unwrap(), key)
    }
}

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::new(["node".to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

pub struct Pki {
    directory: TempDir,
    pub cluster: Authority,
    pub node: Authority,
    pub serving: Credential,
}

impl Pki {
    pub fn new() -> Self {
        Self::with_keys(&KeyPair::generate().unwrap(), KeyPair::generate().unwrap())
    }

    /// Each file is named after its flag.
    pub fn with_keys(serving: &KeyPair, node_ca: KeyPair) -> Self {
        let (cluster, node) = (Authority::new("cluster"), Authority::with_key("node-ca", node_ca));
        let serving = cluster.server_with_key(serving);
        let pki = Self { directory: TempDir::new().unwrap(), cluster, node, serving };
        pki.write("tls-cert", &pki.serving.pem);
        pki.write("tls-key", &pki.serving.key_pem);
        pki.write("client-ca", &pki.cluster.own.pem);
        pki.write("node-ca-cert", &pki.node.own.pem);
        pki.write("node-ca-key", &pki.node.own.key_pem);
        pki
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Replaces a file in one step.
    pub fn write(&self, name: &str, contents: &str) {
        std::fs::write(self.path("next"), contents).unwrap();
        std::fs::rename(self.path("next"), self.path(name)).unwrap();
    }

    pub fn client_builder(
        &self,
        versions: &[&'static SupportedProtocolVersion],
    ) -> ConfigBuilder<ClientConfig, WantsClientCert> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_protocol_versions(versions).unwrap();
        builder.with_root_certificates(roots(&[&self.cluster]))
    }

    pub fn client_config(&self, caller: Option<&Credential>) -> ClientConfig {
        let builder = self.client_builder(rustls::DEFAULT_VERSIONS);
        match caller {
            Some(caller) => builder.with_client_auth_cert(vec![caller.der.clone()], caller.key()).unwrap(),
            None => builder.with_no_client_auth(),
        }
    }
}

/// With the key exchange that costs least in a debug build.
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider { kx_groups: vec![aws_lc_rs::kx_group::X25519], ..aws_lc_rs::default_provider() })
}

pub fn roots(authorities: &[&Authority]) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(authorities.iter().map(|authority| authority.own.der.clone()));
    Arc::new(store)
}
