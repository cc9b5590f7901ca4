//! Reads a client CA file as the kubelet does.
//!
//! The kubelet skips every block that is damaged as PEM. It refuses the file, and keeps its last good CAs, only
//! if no block is left or one of them is not a certificate.

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use rustls::pki_types::CertificateDer;

use super::go_x509::{self, GoParse};

const BEGIN: &[u8] = b"-----BEGIN CERTIFICATE-----";
const END: &[u8] = b"-----END CERTIFICATE-----";
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unloadable {
    #[error("holds no PEM certificate")]
    Empty,
    #[error("holds a certificate that is not valid X.509")]
    Damaged,
}

/// What a kubelet finds in a file that it does not certainly refuse.
pub struct ClientCas {
    pub certificates: Vec<CertificateDer<'static>>,
    /// The file has an END line after which releases of Go go on in different places.
    ambiguous: bool,
}

impl ClientCas {
    pub fn read(text: &[u8]) -> Result<Self, Unloadable> {
        let found = Self::blocks(text);
        match found.certificates.iter().map(|der| go_x509::judge(der)).max() {
            None if !found.ambiguous => Err(Unloadable::Empty),
            Some(GoParse::Refuses) if !found.ambiguous => Err(Unloadable::Damaged),
            None | Some(_) => Ok(found),
        }
    }

    /// The CAs to trust in place of `before`. If the kubelet may have either set, these are the ones in both.
    pub(super) fn replacing(mut self, before: &[CertificateDer<'static>]) -> Vec<CertificateDer<'static>> {
        let unsure =
            |der: &CertificateDer<'static>| go_x509::judge(der) != GoParse::Accepts && !before.contains(der);
        if self.ambiguous || self.certificates.iter().any(unsure) {
            tracing::warn!("only some kubelets load this client CA file; trusting no CA that is new in it");
            self.certificates.retain(|der| before.contains(der));
        }
        self.certificates
    }

    /// PEM that holds these certificates and nothing else.
    pub fn to_pem(&self) -> Vec<u8> {
        let block = |der| {
            let body = BASE64.encode(der).into_bytes();
            let lines: Vec<_> = [BEGIN].into_iter().chain(body.chunks(64)).chain([END, b""]).collect();
            lines.join(&b'\n')
        };
        self.certificates.iter().flat_map(block).collect()
    }

    /// A header, a comment or another block's boundary is not base64, so each spoils the block that it is in.
    fn blocks(text: &[u8]) -> Self {
        let (mut found, mut body) = (Self { certificates: Vec::new(), ambiguous: false }, None);
        for line in text.split_inclusive(|byte| *byte == b'\n') {
            let mut line = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line);
            while let [rest @ .., b' ' | b'\t'] = line {
                line = rest;
            }
            if line == BEGIN {
                body = Some(Vec::new());
            } else if let Some(label) = line.strip_prefix(b"-----END ") {
                found.ambiguous |= label.starts_with(b"-----BEGIN ") || label.contains(&b':');
                let der = body.take().filter(|_| line == END).and_then(|body| BASE64.decode(body).ok());
                found.certificates.extend(der.map(Into::into));
            } else if let Some(body) = &mut body {
                body.extend(line.iter().copied().filter(|byte| !b" \t\r".contains(byte)));
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn certificate() -> rcgen::Certificate {
        let mut parameters = crate::identity::tests::params("ca", rcgen::IsCa::NoCa, |_| {});
        parameters.serial_number = Some(vec![0x55; 4].into());
        parameters.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap()
    }

    #[test]
    fn skips_what_is_damaged_as_pem_and_refuses_what_is_damaged_as_x509() {
        let (one, other) = (certificate().pem(), certificate().pem());
        let count = |first: &str| {
            ClientCas::read([first, &other].concat().as_bytes()).map(|it| it.certificates.len())
        };
        for (first, expected) in [
            (one.replace('\n', " \r\n"), Ok(2)),
            (one.replace("\nMI", "\n# MI"), Ok(1)),
            (one.replace("\nMI", "\nA: b\n\nMI"), Ok(1)),
            (one.replace("CERTIFICATE", "TRUSTED CERTIFICATE"), Ok(1)),
            (format!("\u{feff}{one}"), Ok(1)),
            (format!("{}\n", &one[..92]), Ok(1)),
            (one.trim_end().into(), Err(Unloadable::Empty)),
            (one.replace("\nMI", "\nAAAAMI"), Err(Unloadable::Damaged)),
        ] {
            assert_eq!(count(&first), expected, "{first}");
        }
        assert_eq!(ClientCas::read(one.as_bytes()).unwrap().to_pem(), one.as_bytes());
    }

    #[test]
    fn a_file_that_only_some_kubelets_load_adds_no_ca_and_keeps_none_that_left() {
        let [kept, removed, added] = [(); 3].map(|()| certificate().der().clone());
        let mut negative = certificate().der().to_vec();
        let serial = negative.windows(4).position(|bytes| bytes == [0x55; 4]).unwrap();
        negative[serial] = 0x80;
        let certificates = vec![kept.clone(), added, negative.into()];
        let text = ClientCas { certificates: certificates.clone(), ambiguous: false }.to_pem();
        let after = |before: &[CertificateDer<'static>]| ClientCas::read(&text).unwrap().replacing(before);
        assert_eq!(after(&[kept, removed]), certificates[..1]);
        assert_eq!(after(&certificates[2..]), certificates);
    }

    #[test]
    fn no_damage_to_a_certificate_panics() {
        let der = certificate().der().to_vec();
        for at in 0..der.len() {
            assert_eq!(go_x509::judge(&der[..at]), GoParse::Refuses);
            for byte in [0, 1, 0x7f, 0x80, 0x84, 0xff] {
                go_x509::judge(&[&der[..at], &[byte], &der[at + 1..]].concat());
            }
        }
    }
}
