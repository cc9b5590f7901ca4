//! A throwaway cluster's certificates, as PEM in memory.

use std::fs::{DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    IsCa, KeyPair, KeyUsagePurpose,
};

use crate::load::client::Credentials;

pub struct PemPair {
    pub certificate: String,
    pub key: String,
}

pub struct Pki {
    pub ca: String,
    /// Trusted by the kubelet alone; hangup signs its callers' stand-ins with it.
    pub node_ca: PemPair,
    pub kubelet: PemPair,
    pub client: PemPair,
}

impl Pki {
    pub fn generate() -> Result<Self> {
        let (ca, node_ca) = (authority("simulated-cluster-ca")?, authority("simulated-node-ca")?);
        let leaf = |name, hosts: &[&str], usage| -> Result<PemPair> {
            let (mut params, key) = (named(name, hosts)?, new_key()?);
            params.extended_key_usages = vec![usage];
            Ok(PemPair { certificate: params.signed_by(&key, &ca)?.pem(), key: key.serialize_pem() })
        };
        Ok(Self {
            kubelet: leaf(
                "system:node:simulated",
                &["localhost", "127.0.0.1", "::1"],
                ExtendedKeyUsagePurpose::ServerAuth,
            )?,
            client: leaf("kube-apiserver-kubelet-client", &[], ExtendedKeyUsagePurpose::ClientAuth)?,
            node_ca: PemPair { certificate: node_ca.pem(), key: node_ca.key().serialize_pem() },
            ca: ca.pem(),
        })
    }

    pub fn credentials(&self) -> Credentials {
        let PemPair { certificate, key } = &self.client;
        Credentials {
            ca: Some(self.ca.clone().into()),
            certificate_and_key: Some((certificate.clone().into(), key.clone().into())),
            ..Credentials::default()
        }
    }

    /// Writes the files into a new or empty folder.
    pub fn save(&self, folder: &Path) -> Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        // A real node keeps files of the same names.
        ensure!(folder.read_dir()?.next().is_none(), "it is not empty, and nothing is overwritten");
        for (name, pem) in [
            ("ca.crt", &self.ca),
            ("node-ca.crt", &self.node_ca.certificate),
            ("node-ca.key", &self.node_ca.key),
            ("kubelet.crt", &self.kubelet.certificate),
            ("kubelet.key", &self.kubelet.key),
            ("client.crt", &self.client.certificate),
            ("client.key", &self.client.key),
        ] {
            OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(folder.join(name))?
                .write_all(pem.as_bytes())?;
        }
        Ok(())
    }
}

fn authority(name: &str) -> Result<CertifiedIssuer<'static, KeyPair>> {
    let mut params = named(name, &[])?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    Ok(CertifiedIssuer::self_signed(params, new_key()?)?)
}

fn named(name: &str, hosts: &[&str]) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts.iter().map(|host| host.to_string()).collect::<Vec<_>>())?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

/// P-256, as clusters use. The library's default is P-384, which other proxies' TLS is far slower at.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}
