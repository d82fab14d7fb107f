"""Builds and signs the CA's certificates and revocation lists. It performs no I/O."""

import ipaddress
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Final, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from qmgr.errors import BadRequest
from qmgr.tls import serials
from qmgr.tls.identity import BACKDATE_SECONDS, CA_NAME_PREFIX, format_node_uri, parse_node_uri

CA_LIFETIME: Final = timedelta(days=30 * 365)
_MAX_COMMON_NAME_BYTES: Final = 64


@dataclass(frozen=True)
class KeyPair:
    """A certificate with its private key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def create_ca(cls, path_length: int = 1) -> Self:
        """Generate a key and a self-signed CA certificate, below which `path_length` intermediates may be."""
        key = generate_key()
        # Revocation lists are identified by their CA's name, so each CA needs a unique one.
        name = _create_name(f"{CA_NAME_PREFIX}{secrets.token_hex(6)}")
        builder = (
            _create_builder(name, name, key.public_key(), datetime.now(UTC) + CA_LIFETIME, serials.read_time_after())
            .add_extension(x509.BasicConstraints(ca=True, path_length=path_length), critical=True)
            .add_extension(_create_key_usage(ca=True), critical=True)
        )
        return cls(builder.sign(key, hashes.SHA256()), key)

    def create_issuer(self, epoch: int) -> "KeyPair":
        """Generate the key and intermediate certificate with which a managing node signs. It expires with this CA.

        Its serial contains `epoch`. See `qmgr.tls.serials`.

        A CA of release 0.1.0 has a path length of 0. Its issuer gets the CA's own name, because RFC 5280 (section
        4.2.1.9) does not count such a self-issued certificate in the length of a path.
        """
        key, ca = generate_key(), self.certificate
        name = _create_name(f"qmgr issuer {secrets.token_hex(6)}") if allows_intermediates(ca) else ca.subject
        builder = (
            _create_builder(name, ca.subject, key.public_key(), ca.not_valid_after_utc, epoch)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_create_key_usage(ca=True), critical=True)
            .add_extension(self._create_key_identifier(), critical=False)
        )
        return KeyPair(builder.sign(self.key, hashes.SHA256()), key)

    def sign_node_certificate(self, node: str, hosts: Iterable[str], days: float, cutoff: int = 0) -> "KeyPair":
        """Generate a key for `node`, and certify it for `days` with an enrolment time that is later than `cutoff`."""
        key = generate_key()
        return KeyPair(
            self.certify_key(key.public_key(), node, hosts, days * 86400, serials.read_time_after(cutoff)), key
        )

    def certify_key(
        self, key: ec.EllipticCurvePublicKey, node: str, hosts: Iterable[str], lifetime: float, enrolled_at: int
    ) -> x509.Certificate:
        """Return a certificate of `node` that is valid for `lifetime` seconds, or until this one expires.

        Raises `BadRequest` if one of `hosts` is neither a host name nor an IP address.
        """
        expiry = min(datetime.now(UTC) + timedelta(seconds=lifetime), self.certificate.not_valid_after_utc)
        names = [x509.UniformResourceIdentifier(format_node_uri(node)), *dict.fromkeys(map(_create_host_name, hosts))]
        extended_key_usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        builder = (
            _create_builder(_create_name(node), self.certificate.subject, key, expiry, enrolled_at)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_create_key_usage(ca=False), critical=True)
            .add_extension(extended_key_usage, critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(self._create_key_identifier(), critical=False)
        )
        return builder.sign(self.key, hashes.SHA256())

    def sign_crl(self, dates: Mapping[int, datetime], number: int) -> x509.CertificateRevocationList:
        """Return a signed revocation list with the CRL number `number`. `dates` maps serials to revocation times."""
        now = datetime.now(UTC)
        entries = [x509.RevokedCertificateBuilder(serial, date).build() for serial, date in dates.items()]
        return (
            x509.CertificateRevocationListBuilder(self.certificate.subject, now, now + CA_LIFETIME, [], entries)
            .add_extension(x509.CRLNumber(number), critical=False)
            .add_extension(self._create_key_identifier(), critical=False)
            .sign(self.key, hashes.SHA256())
        )

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def key_pem(self) -> bytes:
        return encode_key(self.key)

    def _create_key_identifier(self) -> x509.AuthorityKeyIdentifier:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())


def generate_key() -> ec.EllipticCurvePrivateKey:
    """Return a new P-256 key."""
    return ec.generate_private_key(ec.SECP256R1())


def encode_key(key: ec.EllipticCurvePrivateKey, password: bytes = b"") -> bytes:
    """Return `key` in PEM, encrypted if there is a `password`."""
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)


def decode_key(pem: bytes, password: bytes = b"") -> ec.EllipticCurvePrivateKey:
    """Return the elliptic-curve key in `pem`. Raises `ValueError` for other data, or a wrong `password`."""
    try:
        key = serialization.load_pem_private_key(pem, password or None)
    except TypeError as error:
        raise ValueError(str(error)) from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("the key is not an elliptic-curve key")
    return key


def encode_public_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    """Return the public half of `key`, as an uncompressed point."""
    return key.public_key().public_bytes(serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint)


def decode_public_key(data: bytes) -> ec.EllipticCurvePublicKey:
    """Return the key that `encode_public_key` encoded. Raises `BadRequest` if `data` is not a P-256 point."""
    try:
        return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), data)
    except ValueError:
        raise BadRequest("The public key in the request is not a P-256 key.") from None


def allows_intermediates(ca: x509.Certificate) -> bool:
    """Return whether the path length of `ca` allows an intermediate. That of a CA of release 0.1.0 does not."""
    return ca.extensions.get_extension_for_class(x509.BasicConstraints).value.path_length != 0


def get_enrolment_time(certificate: x509.Certificate) -> int:
    """Return the enrolment time of a node's `certificate`, in Unix microseconds."""
    issued_at = certificate.not_valid_before_utc.timestamp() + BACKDATE_SECONDS
    return serials.get_enrolment_time(certificate.serial_number, issued_at)


def is_qmgr_ca(name: x509.Name) -> bool:
    """Return whether `name` is the subject of a CA that `KeyPair.create_ca` has generated."""
    return name.rfc4514_string().startswith(f"CN={CA_NAME_PREFIX}")


def get_node_name(certificate: x509.Certificate) -> str:
    """Return the name of the node for which `sign_node_certificate` created `certificate`."""
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return parse_node_uri(names.get_values_for_type(x509.UniformResourceIdentifier)[0]) or ""


def _create_builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, expiry: datetime, enrolled_at: int
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(serials.create_serial(enrolled_at))
        .not_valid_before(datetime.now(UTC) - timedelta(seconds=BACKDATE_SECONDS))
        .not_valid_after(expiry)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _create_name(text: str) -> x509.Name:
    truncated_text = text.encode()[:_MAX_COMMON_NAME_BYTES].decode(errors="ignore")
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, truncated_text)])


def _create_host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        pass
    try:
        return x509.DNSName(host.rstrip(".").encode("idna").decode())
    except UnicodeError as error:
        raise BadRequest(
            f"{host!r} is neither a host name nor an IP address, so no certificate can name it."
        ) from error


def _create_key_usage(*, ca: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not ca,
        key_cert_sign=ca,
        crl_sign=ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
