"""Client certificates of every shape, good and bad."""

import datetime
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID

PEM = serialization.Encoding.PEM
HOUR = 3600

CLIENT_AUTH = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
SERVER_AUTH = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
ANY_USAGE = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.ANY_EXTENDED_KEY_USAGE])
LEAF = x509.BasicConstraints(ca=False, path_length=None)
CA = x509.BasicConstraints(ca=True, path_length=None)


def key_usage(*allowed: str) -> x509.KeyUsage:
    names = "digital_signature content_commitment key_encipherment data_encipherment key_agreement"
    names += " key_cert_sign crl_sign encipher_only decipher_only"
    return x509.KeyUsage(**{name: name in allowed for name in names.split()})


@dataclass(frozen=True)
class Identity:
    """A key, and its certificate followed by the intermediates that it sends along."""

    key: Any
    chain: list[x509.Certificate]

    @staticmethod
    def load(stem: Path) -> "Identity":
        key = serialization.load_pem_private_key(Path(f"{stem}.key").read_bytes(), None)
        return Identity(key, x509.load_pem_x509_certificates(Path(f"{stem}.crt").read_bytes()))

    def save(self, stem: Path) -> Path:
        key = self.key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        Path(f"{stem}.key").write_bytes(key)
        Path(f"{stem}.crt").write_bytes(b"".join(link.public_bytes(PEM) for link in self.chain))
        return stem

    def alone(self) -> "Identity":
        return Identity(self.key, self.chain[:1])


def issue(
    issuer: Identity | None,
    subject: str,
    extensions: Sequence[x509.ExtensionType] = (LEAF, CLIENT_AUTH),
    *,
    key: Any = None,
    valid: tuple[float, float] = (-HOUR, HOUR),
    critical: Sequence[x509.ExtensionType] = (),
) -> Identity:
    """`subject` is in RFC 4514 form and `valid` in seconds from now. With no issuer it is self-signed."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(subject)
    start, end = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=edge) for edge in valid)
    builder = x509.CertificateBuilder(
        issuer.chain[0].subject if issuer else name,
        name,
        key.public_key(),
        x509.random_serial_number(),
        start,
        end,
    )
    for extension in (*extensions, *critical):
        builder = builder.add_extension(extension, extension in critical)
    signer = issuer.key if issuer else key
    certificate = builder.sign(
        signer, None if isinstance(signer, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    )
    intermediates = [link for link in issuer.chain if link.issuer != link.subject] if issuer else []
    return Identity(key, [certificate, *intermediates])


def issue_with_openssl(issuer: Path, subject: str, stem: Path, *options: str) -> Path:
    """The classic `openssl x509 -req` recipe, which makes a version 1 certificate."""
    new_key = ["-newkey", "rsa:2048", "-nodes", "-keyout", f"{stem}.key"]
    signing = ["-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key", "-days", "1", *options]
    for arguments in (
        ["req", "-new", *new_key, "-subj", subject, "-out", f"{stem}.csr"],
        ["x509", "-req", "-in", f"{stem}.csr", *signing, "-out", f"{stem}.crt"],
    ):
        subprocess.run(["openssl", *arguments], check=True, capture_output=True)
    return stem
