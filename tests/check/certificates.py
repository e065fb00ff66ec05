"""Folders of certificates for the tests."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def issue(name, authority=None, days=1):
    """A certificate and its key. Without `authority`, it is one itself."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer, signer = (authority[0].subject, authority[1]) if authority else (subject, key)
    span = (now - datetime.timedelta(days=9), now + datetime.timedelta(days=days))
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *span)
    builder = builder.add_extension(x509.BasicConstraints(authority is None, None), True)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    return builder.add_extension(address, False).sign(signer, hashes.SHA256()), key


def write(folder, authority, **holders):
    folder.mkdir()
    (folder / "ca.crt").write_bytes(authority[0].public_bytes(PEM))
    for role, (certificate, key) in holders.items():
        (folder / f"{role}.crt").write_bytes(certificate.public_bytes(PEM))
        private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (folder / f"{role}.key").write_bytes(private)
    return str(folder)
