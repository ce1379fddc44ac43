"""Certificates state a member's name and role, and never its address."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dksvd.pki.roster import AUTHORITY, COORDINATOR, RELAY

SITE = "site"
VALID_DAYS = 1095


@dataclass(frozen=True)
class Identity:
    role: str
    name: str
    tls_key: str
    expires: datetime
    certificate: bytes  # in PEM

    @staticmethod
    def of(pem: bytes) -> "Identity":
        certificate = x509.load_pem_x509_certificate(pem)
        fields = {field.oid: str(field.value) for field in certificate.subject}
        return Identity(
            fields.get(NameOID.ORGANIZATIONAL_UNIT_NAME, ""),
            fields.get(NameOID.COMMON_NAME, ""),
            key_pin(certificate.public_key()),
            certificate.not_valid_after_utc,
            certificate.public_bytes(Encoding.PEM),
        )


def key_pin(key: CertificatePublicKeyTypes) -> str:
    encoded = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()


def tls_name(site: str) -> str:
    """The host name that callers verify, whatever address they dial. Hashed to suit DNS's rules."""
    return f"{hashlib.sha256(site.encode()).hexdigest()[:32]}.dksvd.invalid"


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def subject(name: str, relay: bool = False) -> x509.Name:
    role = RELAY if relay else name if name in (COORDINATOR, AUTHORITY) else SITE
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role),
            x509.NameAttribute(NameOID.COMMON_NAME, name),
        ]
    )


def issue(
    authority: ec.EllipticCurvePrivateKey,
    name: str,
    key: CertificatePublicKeyTypes,
    days: float,
    relay: bool = False,
) -> bytes:
    now, root = datetime.now(UTC), name == AUTHORITY
    usage = x509.KeyUsage(
        digital_signature=not root,
        key_cert_sign=root,
        crl_sign=root,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key())
    builder = (
        x509.CertificateBuilder()
        .issuer_name(subject(AUTHORITY))
        .subject_name(subject(name, relay))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))  # a slow clock must not find it too new
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(root, 0 if root else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(signer, critical=False)
    )
    if not root:
        purposes = [] if relay else [ExtendedKeyUsageOID.CLIENT_AUTH]  # The relay calls nobody.
        purposes += [ExtendedKeyUsageOID.SERVER_AUTH] if name != COORDINATOR else []
        builder = builder.add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        names = x509.SubjectAlternativeName([x509.DNSName(tls_name(name))])
        builder = builder.add_extension(names, critical=False)
    return builder.sign(authority, SHA256()).public_bytes(Encoding.PEM)
