"""The signatures that authenticate a fleet message end to end, since a hop can forge a message's origin."""

import time
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Final, Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, padding, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from qmgr.errors import ConfigError, Forbidden
from qmgr.tls import files
from qmgr.tls.contexts import TlsContexts
from qmgr.tls.credentials import Credentials
from qmgr.tls.identity import BACKDATE_SECONDS, Identity, parse_node_uri
from qmgr.tls.signing import allows_intermediates, is_qmgr_ca

#: It is signed with the data, so that a signature for one purpose is invalid for another, and for a TLS handshake.
Purpose = Literal["renewal request", "revocation notice", "fleet message"]
INVALID_CERTIFICATE_ERRORS: Final = (
    ValueError,
    IndexError,
    UnsupportedAlgorithm,
    x509.DuplicateExtension,
    x509.ExtensionNotFound,
    x509.InvalidVersion,
    x509.UnsupportedGeneralNameType,
)
_MAX_CHAIN_LENGTH: Final = 8
_NODE_KEY_USAGES: Final = frozenset({ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH})
_RSA_PADDING: Final = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH)


def sign_data(key: PrivateKeyTypes, purpose: Purpose, data: bytes) -> bytes:
    """Return the signature of `data` for `purpose`. Raises `ValueError` unless `key` is an EC, RSA or EdDSA key."""
    data = _add_purpose(purpose, data)
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return key.sign(data, ec.ECDSA(hashes.SHA256()))
    if isinstance(key, rsa.RSAPrivateKey):
        return key.sign(data, _RSA_PADDING, hashes.SHA256())
    if isinstance(key, ed25519.Ed25519PrivateKey | ed448.Ed448PrivateKey):
        return key.sign(data)
    raise ValueError("the key is not an EC, RSA or EdDSA key")


def create_signer(contexts: TlsContexts, purpose: Purpose) -> Callable[[bytes], bytes]:
    """Return a function that signs data with the key of `contexts`. Raises `ConfigError` if that key cannot sign."""
    try:
        signer = partial(sign_data, load_pem_private_key(contexts.key_pem, contexts.key_password or None), purpose)
        signer(b"")
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise ConfigError(f"The node's key cannot sign a {purpose}: {error}.") from error
    return signer


def verify_signature(certificate: x509.Certificate, purpose: Purpose, data: bytes, signature: bytes) -> None:
    """Raise `ValueError` unless `signature` is the result of `sign_data` with the key of `certificate`."""
    key, data = certificate.public_key(), _add_purpose(purpose, data)
    try:
        if isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(signature, data, ec.ECDSA(hashes.SHA256()))
        elif isinstance(key, rsa.RSAPublicKey):
            key.verify(signature, data, _RSA_PADDING, hashes.SHA256())
        elif isinstance(key, ed25519.Ed25519PublicKey | ed448.Ed448PublicKey):
            key.verify(signature, data)
        else:
            raise ValueError("the key is not an EC, RSA or EdDSA key")
    except InvalidSignature:
        raise ValueError("the signature is invalid") from None


def verify_node_signature(
    chain_pem: bytes, data: bytes, signature: bytes, credentials: Credentials, purpose: Purpose = "renewal request"
) -> Identity:
    """Return the identity of the node that signed `data` for `purpose` with the first certificate of `chain_pem`.

    Raises `Forbidden` unless that is a valid, unrevoked certificate from a CA of `credentials`.
    """
    try:
        chain = _complete_chain(x509.load_pem_x509_certificates(chain_pem), credentials)
        _check_key_usages(chain)
        verify_signature(chain[0], purpose, data, signature)
        identity = _create_identity(chain)
        if time.time() < identity.issued_at - BACKDATE_SECONDS:
            raise ValueError("the certificate is not yet valid, so check the clocks of both nodes")
    except INVALID_CERTIFICATE_ERRORS as error:
        raise Forbidden(f"The {purpose} is not signed by a node of this network: {error}.") from error
    if reason := credentials.get_rejection_reason(identity):
        raise Forbidden(reason)
    return identity


def is_issuer_supported(credentials: Credentials) -> bool:
    """Return whether the node's certificate is from an issuer, or from a CA that release 0.2.0 or later created."""
    identity = credentials.identity
    return identity.has_qmgr_ca and bool(
        identity.issuer_serial or allows_intermediates(x509.load_pem_x509_certificate(identity.chain[-1].encode()))
    )


def is_issued_by(certificate: x509.Certificate, signer: x509.Certificate) -> bool:
    """Return whether the key of `signer` has signed `certificate`."""
    try:
        certificate.verify_directly_issued_by(signer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _complete_chain(chain: list[x509.Certificate], credentials: Credentials) -> list[x509.Certificate]:
    """Return `chain` up to and including a trusted certificate. Raises `ValueError` if it does not lead to one."""
    if len(chain) > _MAX_CHAIN_LENGTH:
        raise ValueError(f"the chain has more than {_MAX_CHAIN_LENGTH} certificates")
    trusted_certificates = x509.load_pem_x509_certificates(credentials.contexts.ca_pem)
    if chain[0] in trusted_certificates:
        return chain[:1]
    for length, certificate in enumerate(chain, 1):
        signers = [signer for signer in trusted_certificates if is_issued_by(certificate, signer)]
        if signers:
            # The file may have an expired certificate of a CA beside its replacement.
            chain = [*chain[:length], max(signers, key=lambda signer: signer.not_valid_after_utc)]
            break
    else:
        raise ValueError(f"the certificate is not from a CA in {files.CA_CERTIFICATE}")
    intermediate_count = 0
    for certificate, signer in pairwise(chain):
        if not _may_sign(signer, intermediate_count, is_trusted=signer is chain[-1]):
            raise ValueError("the chain is not that of a node")
        if not is_issued_by(certificate, signer):
            raise ValueError("the chain is broken")
        # RFC 5280 (section 4.2.1.9) does not count a self-issued certificate in the length of a path.
        intermediate_count += signer.subject != signer.issuer
    return chain


def _check_key_usages(chain: Sequence[x509.Certificate]) -> None:
    """Raise `ValueError` if a key usage in `chain` would make OpenSSL refuse it as the chain of a node."""
    for index, certificate in enumerate(chain):
        for extension in certificate.extensions:
            usage = extension.value
            if isinstance(usage, x509.ExtendedKeyUsage) and not _NODE_KEY_USAGES.issubset(usage):
                raise ValueError("an extended key usage in the chain lacks serverAuth or clientAuth")
            if isinstance(usage, x509.KeyUsage) and not (
                usage.key_cert_sign if index else usage.digital_signature or usage.key_agreement
            ):
                raise ValueError("a key usage in the chain does not allow signing")


def _may_sign(signer: x509.Certificate, intermediate_count: int, *, is_trusted: bool) -> bool:
    """Return whether `signer` is a CA that allows `intermediate_count` intermediates below it."""
    try:
        constraints = signer.extensions.get_extension_for_class(x509.BasicConstraints).value
    except x509.ExtensionNotFound:
        # A root of X.509 version 1 has no extensions.
        return is_trusted and signer.subject == signer.issuer
    return constraints.ca and (constraints.path_length is None or intermediate_count <= constraints.path_length)


def _create_identity(chain: Sequence[x509.Certificate]) -> Identity:
    """Return the identity of a verified `chain`, with the names that `Identity.from_session` would give it."""
    certificate = chain[0]
    try:
        alternative_names = list(certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
    except x509.ExtensionNotFound:
        alternative_names = []
    uris = [name.value for name in alternative_names if isinstance(name, x509.UniformResourceIdentifier)]
    names, hosts = [node for uri in uris if (node := parse_node_uri(uri))], []
    if not names:
        names = [str(attribute.value) for attribute in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
        hosts = [name.value.lower() for name in alternative_names if isinstance(name, x509.DNSName)]
    return Identity(
        names=tuple(unicodedata.normalize("NFC", name) for name in names),
        hosts=tuple(hosts),
        serial=certificate.serial_number,
        expires_at=min(item.not_valid_after_utc for item in chain).timestamp(),
        chain=tuple(item.public_bytes(Encoding.PEM).decode() for item in chain),
        issued_at=certificate.not_valid_before_utc.timestamp() + BACKDATE_SECONDS,
        has_qmgr_ca=is_qmgr_ca(chain[-1].subject),
        issuer_serial=chain[1].serial_number if len(chain) > 2 else 0,
    )


def _add_purpose(purpose: Purpose, data: bytes) -> bytes:
    return f"qmgr {purpose}\0".encode() + data
