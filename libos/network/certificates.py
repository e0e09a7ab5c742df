"""A certificate authority for one sandbox. Its key exists only in this object."""

import os
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from ipaddress import ip_address
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

HOSTS = 64  # whose certificates are kept
_PEM = serialization.Encoding.PEM
_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


class Issuer:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"libos sandbox {os.urandom(8).hex()}")
        usage = x509.KeyUsage(**{use: use == "key_cert_sign" for use in _USES})
        self.pem = self._sign(self._name, self._key, x509.BasicConstraints(True, 0), usage)
        self.context = lru_cache(HOSTS)(self._context)

    def _context(self, host: str) -> ssl.SSLContext:
        """With which to answer as that host."""
        try:
            name: x509.GeneralName = x509.IPAddress(ip_address(host.strip("[]")))
        except ValueError:
            name = x509.DNSName(host)
        key, password = ec.generate_private_key(ec.SECP256R1()), os.urandom(32).hex().encode()
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        certificate = self._sign(_name(host[:64]), key, x509.SubjectAlternativeName([name]), usage)
        locked = serialization.BestAvailableEncryption(password)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` loads only from a path
            file.write(
                certificate + key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, locked)
            )
            context.load_cert_chain(file.name, password=password)
        return context

    def _sign(self, name: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: Any) -> bytes:
        now, public = datetime.now(UTC), key.public_key()
        builder = (
            x509.CertificateBuilder()
            .issuer_name(self._name)
            .subject_name(name)
            .public_key(public)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=365))
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
