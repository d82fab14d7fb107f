"""Loads the managing node's issuer, and verifies an issuer's signature."""

from pathlib import Path

from cryptography import x509

from qmgr.errors import ConfigError, Forbidden
from qmgr.tls import files
from qmgr.tls.credentials import Credentials
from qmgr.tls.signatures import INVALID_CERTIFICATE_ERRORS, is_issued_by, verify_signature
from qmgr.tls.signing import KeyPair, decode_key, is_qmgr_ca


def load_issuer(tls_dir: Path, credentials: Credentials) -> KeyPair:
    """Return the issuer in `tls_dir`. Raises `ConfigError` if it is missing, corrupt, revoked or of another CA."""
    path = tls_dir / files.ISSUER
    remedy = f"Run `qmgr tls issuer` where the CA is, copy {files.ISSUER} to the managing node, and reload it."
    pem = files.read_file(path)
    if not pem:
        raise ConfigError(f"The managing node has no issuer: {path} is missing. {remedy}")
    if path.stat().st_mode & 0o006:
        raise ConfigError(f"The issuer {path} is accessible to every user. Set its mode to 600, and reload the node.")
    try:
        issuer = KeyPair(x509.load_pem_x509_certificate(pem), decode_key(pem))
        if issuer.certificate.public_key() != issuer.key.public_key():
            raise ValueError("the key does not match the certificate")
        _verify_issuer(issuer.certificate, credentials)
    except (ValueError, x509.ExtensionNotFound) as error:
        raise ConfigError(f"{path} is not a usable issuer ({error}). {remedy}") from error
    return issuer


def verify_issuer_signature(issuer_pem: bytes, data: bytes, signature: bytes, credentials: Credentials) -> int:
    """Return the serial of the issuer that signed the revocation notice `data`.

    Raises `Forbidden` unless that is an unrevoked issuer of a CA of `credentials`.
    """
    try:
        issuer = x509.load_pem_x509_certificate(issuer_pem)
        _verify_issuer(issuer, credentials)
        verify_signature(issuer, "revocation notice", data, signature)
    except INVALID_CERTIFICATE_ERRORS as error:
        raise Forbidden(f"The revocation notice is not signed by an issuer of this network: {error}.") from error
    return issuer.serial_number


def _verify_issuer(issuer: x509.Certificate, credentials: Credentials) -> None:
    trusted_certificates = x509.load_pem_x509_certificates(credentials.contexts.ca_pem)
    if not any(is_qmgr_ca(ca.subject) and is_issued_by(issuer, ca) for ca in trusted_certificates):
        raise ValueError(f"the certificate is not from a CA in {files.CA_CERTIFICATE} that `qmgr tls init` created")
    if not issuer.extensions.get_extension_for_class(x509.BasicConstraints).value.ca:
        raise ValueError("the certificate may not sign others")
    if credentials.revocations and credentials.revocations.get_revocation_time(issuer) is not None:
        raise ValueError("the issuer is revoked")
