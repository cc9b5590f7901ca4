//! A CA whose key exists only in this process.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::Context;
use rcgen::{CidrSubnet, GeneralSubtree, KeyPair, NameConstraints};

use super::block::CaBlock;
use crate::identity::PemSource;
use crate::setup::{authority, files};

pub struct Authority {
    pub block: CaBlock,
    pub certificate: PemSource,
    pub key: PemSource,
    /// Bound to an abstract address that holds the block's id. The kernel frees the address when the process ends.
    _sign_of_life: UnixDatagram,
}

impl Authority {
    pub fn new() -> anyhow::Result<Self> {
        let (id, key) = (files::new_id()?, KeyPair::generate()?);
        let certificate = parameters(&id)?.self_signed(&key)?.pem();
        let socket = address(id.as_bytes()).and_then(|address| UnixDatagram::bind_addr(&address));
        Ok(Self {
            block: CaBlock::new(&id, &certificate).context("the CA's certificate is too long")?,
            certificate: PemSource::Memory(certificate.into()),
            key: PemSource::Memory(key.serialize_pem().into()),
            _sign_of_life: socket.context("cannot open a Unix socket")?,
        })
    }
}

/// Whether some process on this node still holds the CA of a block.
pub fn is_alive(id: &[u8]) -> bool {
    let knock = address(id).and_then(|address| UnixDatagram::unbound()?.connect_addr(&address));
    !knock.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Abstract, so it leaves no file, and all pods on the host's network share it.
fn address(id: &[u8]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name([b"hangup-ca-", id].concat())
}

/// Workers verify the apiserver with the same file, and rustls ignores a root's key usage. So the CA may
/// also vouch for no host name and no address.
fn parameters(id: &str) -> anyhow::Result<rcgen::CertificateParams> {
    let mut parameters = authority::parameters(&format!("hangup auto-trust CA {id}"))?;
    let excluded_subtrees = vec![
        GeneralSubtree::DnsName(String::new()),
        GeneralSubtree::IpAddress(CidrSubnet::V4([0; 4], [0; 4])),
        GeneralSubtree::IpAddress(CidrSubnet::V6([0; 16], [0; 16])),
    ];
    parameters.name_constraints = Some(NameConstraints { permitted_subtrees: Vec::new(), excluded_subtrees });
    Ok(parameters)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;

    fn rustls_accepts_server(ca: rcgen::CertificateParams, name: &str) -> bool {
        let ca = rcgen::CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
        let server = rcgen::CertificateParams::new([name.to_owned()]).unwrap();
        let server = server.signed_by(&KeyPair::generate().unwrap(), &ca).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(ca.der().clone()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
        verifier
            .verify_server_cert(server.der(), &[], &name.try_into().unwrap(), &[], UnixTime::now())
            .is_ok()
    }

    #[test]
    fn only_the_name_constraints_keep_rustls_from_accepting_a_server() {
        for name in ["kubernetes.default.svc", "localhost", "10.96.0.1", "fd00::1"] {
            let mut ca = parameters("0").unwrap();
            assert!(!rustls_accepts_server(ca.clone(), name), "{name}");
            ca.name_constraints = None;
            assert!(rustls_accepts_server(ca, name), "{name}");
        }
    }
}
