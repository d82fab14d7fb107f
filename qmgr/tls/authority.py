"""The network's certificate authority. Its files are in `ca_dir`, by default tls/ next to the network file."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Final, Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from qmgr.config.model import DEFAULT_CERTIFICATE_LIFETIME
from qmgr.errors import ConfigError, Conflict, NotFound
from qmgr.tls import files, serials
from qmgr.tls.revocation import (
    RevocationIndex,
    collect_signed_crls,
    get_crl_version,
    load_certificates,
    load_crls,
    merge_crls,
)
from qmgr.tls.signatures import is_issued_by
from qmgr.tls.signing import KeyPair, allows_intermediates, get_enrolment_time, get_node_name

DEFAULT_DAYS: Final = DEFAULT_CERTIFICATE_LIFETIME / 86400


@dataclass(frozen=True)
class IssuedCertificate:
    """A summary of one node's certificate. `serial` is hexadecimal, and times are Unix seconds."""

    node: str
    serial: str
    expires_at: float
    revoked_at: float | None

    @classmethod
    def from_certificate(cls, node: str, certificate: x509.Certificate, revocations: RevocationIndex) -> Self:
        """Return the summary of `certificate`, with its revocation time from `revocations`."""
        expires_at = certificate.not_valid_after_utc.timestamp()
        revoked_at, cutoff = revocations.get_revocation_time(certificate), revocations.get_cutoff(node)
        if revoked_at is None and cutoff and get_enrolment_time(certificate) <= cutoff:
            revoked_at = cutoff / 1e6
        return cls(node, f"{certificate.serial_number:x}", expires_at, revoked_at)

    @property
    def status(self) -> Literal["valid", "expired", "revoked"]:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at < time.time() else "valid"


def get_ca_directory(network_file: Path) -> Path:
    """Return the CA's directory for the network file `network_file`."""
    return network_file.parent / "tls"


def has_ca(ca_dir: Path) -> bool:
    """Return whether `ca_dir` has a CA's key, so that certificates can be issued and revoked."""
    return bool(files.read_file(ca_dir / files.CA_KEY))


def create_ca(ca_dir: Path) -> None:
    """Create a CA in `ca_dir`. Raises `Conflict` if a CA's key or certificate already exists there."""
    # A CA that root creates stays owned by root, so that the daemon cannot read its key.
    with files.lock_directory(ca_dir, inherit_owner=False):
        for path in (ca_dir / files.CA_KEY, ca_dir / files.CA_CERTIFICATE):
            if path.exists():
                raise Conflict(
                    f"There is already a CA: {path} exists, and no node would trust a new one. "
                    "To create a node's files, run: qmgr tls issue NODE"
                )
        ca = KeyPair.create_ca()
        files.replace_files(ca_dir, {files.CA_KEY: ca.key_pem, files.CA_CERTIFICATE: ca.certificate_pem})


def issue_certificate(
    ca_dir: Path, node: str, tls_dir: Path | None = None, hosts: Iterable[str] = (), days: float = DEFAULT_DAYS
) -> IssuedCertificate:
    """Write a new key and certificate, with the CA file and revocation list, to `tls_dir` (default: ca_dir/node).

    `hosts` are the names and IP addresses, without ports, under which the node may serve HTTPS. The node's previous
    certificates stay valid, so that it keeps working until it has the new files.
    """
    tls_dir = tls_dir or ca_dir / node
    key_pair = _load_ca(ca_dir).sign_node_certificate(node, hosts, days, RevocationIndex.load(ca_dir).get_cutoff(node))
    _check_destination(ca_dir, node, tls_dir)
    # The certificate is recorded before it is installed, because an unrecorded one could never be revoked.
    with files.lock_directory(ca_dir):
        files.replace_files(ca_dir, {files.ISSUED: files.read_file(ca_dir / files.ISSUED) + key_pair.certificate_pem})
    with files.lock_directory(tls_dir):
        merge_crls(tls_dir, load_crls(ca_dir))
        ca_pem = files.read_file(ca_dir / files.CA_CERTIFICATE)
        files.replace_files(
            tls_dir,
            {files.CA_CERTIFICATE: ca_pem, files.KEY: key_pair.key_pem, files.CERTIFICATE: key_pair.certificate_pem},
        )
        (tls_dir / files.RENEWAL).unlink(missing_ok=True)
    return IssuedCertificate.from_certificate(node, key_pair.certificate, RevocationIndex(()))


def create_issuer(ca_dir: Path, tls_dir: Path, *, is_previous_stolen: bool = False) -> None:
    """Write a new issuer to the managing node's `tls_dir`.

    The certificates that earlier issuers signed stay valid. So do their revocations, unless `is_previous_stolen`.
    """
    ca, earlier_issuers = _load_ca(ca_dir), load_certificates(ca_dir / files.ISSUERS)
    epoch = max((serials.get_issuer_epoch(issuer.serial_number) for issuer in earlier_issuers), default=0)
    issuer = ca.create_issuer(serials.read_time_after(epoch) if is_previous_stolen else epoch)
    with files.lock_directory(ca_dir):
        files.replace_files(ca_dir, {files.ISSUERS: files.read_file(ca_dir / files.ISSUERS) + issuer.certificate_pem})
    with files.lock_directory(tls_dir):
        files.replace_files(tls_dir, {files.ISSUER: issuer.key_pem + issuer.certificate_pem})


def ensure_issuer(ca_dir: Path, tls_dir: Path) -> None:
    """Create an issuer in `tls_dir` unless that has one from this CA, or the CA is of release 0.1.0 and has none."""
    ca = _load_ca(ca_dir).certificate
    if not any(is_issued_by(issuer, ca) for issuer in load_certificates(tls_dir / files.ISSUER)) and (
        allows_intermediates(ca) or files.read_file(ca_dir / files.ISSUERS)
    ):
        create_issuer(ca_dir, tls_dir)


def revoke_previous_issuers(ca_dir: Path, tls_dirs: Iterable[Path] = ()) -> list[int]:
    """Revoke every issuer of this CA but the newest, and so all that they signed. Returns the issuers' serials."""
    ca = _load_ca(ca_dir)
    issuers = [issuer for issuer in load_certificates(ca_dir / files.ISSUERS) if is_issued_by(issuer, ca.certificate)]
    revoked_serials = [issuer.serial_number for issuer in issuers[:-1]]
    if revoked_serials:
        _revoke_serials(ca, ca_dir, revoked_serials, tls_dirs)
    return revoked_serials


def revoke_certificates(
    ca_dir: Path, node: str, tls_dirs: Iterable[Path] = (), renewed_serials: Iterable[int] | None = None
) -> list[IssuedCertificate]:
    """Revoke every certificate that this CA has issued to `node`, and return them.

    The list is copied to each node's directory in `ca_dir`, and to each of `tls_dirs` that exists on this machine. It
    includes the revocations in those directories, which the CA's own list lacks if it was restored from a backup.

    Unless `renewed_serials` is None, the list gets a cutoff, which also revokes all that an issuer has signed for
    `node`. Release 0.1.0 ignores a cutoff, so the list gets those serials too. If it is None, raises `NotFound` if
    the CA has issued no certificate to `node`.
    """
    ca = _load_ca(ca_dir)
    node_certificates = [
        certificate
        for certificate in load_certificates(ca_dir / files.ISSUED)
        if certificate.issuer == ca.certificate.subject and get_node_name(certificate) == node
    ]
    revoked_serials = [certificate.serial_number for certificate in node_certificates]
    if renewed_serials is not None:
        cutoff = serials.read_time_after(max(map(get_enrolment_time, node_certificates), default=0))
        revoked_serials += [*renewed_serials, serials.encode_cutoff(node, cutoff)]
    if not revoked_serials:
        raise NotFound(f"The CA in {ca_dir} has issued no certificate to {node!r}. See: qmgr tls list")
    revocations = _revoke_serials(ca, ca_dir, revoked_serials, tls_dirs)
    return [IssuedCertificate.from_certificate(node, certificate, revocations) for certificate in node_certificates]


def _revoke_serials(ca: KeyPair, ca_dir: Path, revoked_serials: list[int], tls_dirs: Iterable[Path]) -> RevocationIndex:
    """Add `revoked_serials` to the CA's list, copy that to the nodes' directories, and return its index."""
    with files.lock_directory(ca_dir):
        directories = _list_directories(ca_dir, tls_dirs)
        merge_crls(ca_dir, collect_signed_crls(directories, ca.certificate))
        previous_crls = [crl for crl in load_crls(ca_dir) if crl.issuer == ca.certificate.subject]
        previous_dates = {entry.serial_number: entry.revocation_date_utc for crl in previous_crls for entry in crl}
        dates = dict.fromkeys(revoked_serials, datetime.now(UTC)) | previous_dates
        if dates != previous_dates or len(previous_crls) > 1:
            # The number is a timestamp, so that nodes still accept the lists of a CA that was restored from a backup.
            crl_number = max([time.time_ns() // 1000, *(get_crl_version(crl)[0] + 1 for crl in previous_crls)])
            merge_crls(ca_dir, [ca.sign_crl(dates, crl_number)])
        crls = load_crls(ca_dir)
    for directory in directories:
        if directory.is_dir() and files.read_file(directory / files.CERTIFICATE):
            with files.lock_directory(directory):
                merge_crls(directory, crls)
    return RevocationIndex(crls)


def list_issued_certificates(
    ca_dir: Path, tls_dirs: Iterable[Path] = (), cutoffs: Mapping[str, int] | None = None
) -> list[IssuedCertificate]:
    """Return every certificate that the CA in `ca_dir` has issued, oldest first.

    As in `revoke_certificates`, the revocations in the nodes' directories in `ca_dir` and in `tls_dirs` count too.
    So do the managing node's `cutoffs`.
    """
    directories = _list_directories(ca_dir, tls_dirs)
    crls = load_crls(ca_dir)
    for signer in load_certificates(ca_dir / files.CA_CERTIFICATE):
        crls += collect_signed_crls(directories, signer)
    revocations = RevocationIndex(crls, cutoffs)
    return [
        IssuedCertificate.from_certificate(get_node_name(certificate), certificate, revocations)
        for certificate in load_certificates(ca_dir / files.ISSUED)
    ]


def _list_directories(ca_dir: Path, tls_dirs: Iterable[Path]) -> list[Path]:
    """Return the distinct paths that may be a node's TLS directory."""
    return sorted({directory.resolve() for directory in (*ca_dir.glob("*/"), *tls_dirs)})


def _check_destination(ca_dir: Path, node: str, tls_dir: Path) -> None:
    if ca_dir.resolve().is_relative_to(tls_dir.resolve()):
        raise ConfigError(
            f"{node}'s TLS directory {tls_dir} contains the CA's key, which must never be copied to a node. "
            "Set a separate tls_dir for the node."
        )
    if tls_dir in (ca_dir / files.REVOCATIONS, ca_dir / files.ISSUED, ca_dir / files.ISSUERS):
        raise ConfigError(f"{tls_dir} is one of the CA's files. Set another tls_dir for {node}.")
    try:
        existing_certificates = load_certificates(tls_dir / files.CERTIFICATE)
    except ConfigError:
        return  # Issuing again is the remedy for a corrupt certificate.
    if not existing_certificates:
        return
    trusted_subjects = [ca.subject for ca in load_certificates(ca_dir / files.CA_CERTIFICATE)]
    if existing_certificates[-1].issuer not in trusted_subjects:
        raise Conflict(
            f"{tls_dir} contains a certificate from another CA than the one in {ca_dir}, and {node}'s peers may trust "
            "only that CA. To replace the certificate anyway, move that directory first."
        )


def _load_ca(ca_dir: Path) -> KeyPair:
    key_file = ca_dir / files.CA_KEY
    if not has_ca(ca_dir):
        raise ConfigError(
            f"There is no CA here: {key_file} is missing. "
            "Run this on the machine that has it or, for a new network, create one with: qmgr tls init"
        )
    try:
        key = load_pem_private_key(files.read_file(key_file), password=None)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{key_file} is not a PEM key without a passphrase. Restore it from a backup.") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ConfigError(
            f"{key_file} was not created by `qmgr tls init`. Issue certificates with that CA's own tools."
        )
    # During a CA rotation, the file also contains the previous CA's certificate.
    for certificate in load_certificates(ca_dir / files.CA_CERTIFICATE):
        if certificate.public_key() == key.public_key():
            return KeyPair(certificate, key)
    raise ConfigError(
        f"{ca_dir / files.CA_CERTIFICATE} lacks the certificate of {key_file}. Copy it back from any node's directory."
    )
