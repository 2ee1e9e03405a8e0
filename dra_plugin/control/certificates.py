"""Self-signed certificates for the webhook. Each is its own authority, so there is no second key to guard."""

from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_SKEW_S = 3600  # the API server's clock may be behind ours


@dataclass(frozen=True)
class Pair:
    certificate: bytes
    key: bytes
    issued: float
    expires: float

    @classmethod
    def read(cls, certificate: bytes, key: bytes) -> "Pair | None":
        """None unless both are there and go together."""
        try:
            parsed = x509.load_pem_x509_certificate(certificate)
            if serialization.load_pem_private_key(key, None).public_key() != parsed.public_key():
                return None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            return None
        start, end = parsed.not_valid_before_utc.timestamp(), parsed.not_valid_after_utc.timestamp()
        return cls(certificate, key, start + _SKEW_S, end)

    @classmethod
    def make(cls, dns_name: str, now: float, lifetime_s: float) -> "Pair":
        key, serial = ec.generate_private_key(ec.SECP256R1()), x509.random_serial_number()
        # Distinct, or a verifier could try the wrong one of a bundle.
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"gpu-dra {serial:x}")])
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), serial)
            .not_valid_before(datetime.fromtimestamp(now - _SKEW_S, UTC))
            .not_valid_after(datetime.fromtimestamp(now + lifetime_s, UTC))
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(dns_name)]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return cls(certificate.public_bytes(pem), secret, now, now + lifetime_s)

    @property
    def lifetime_s(self) -> float:
        return self.expires - self.issued
