"""Certificate revocation lists (CRLs): lookup, and distribution between nodes.

OpenSSL is not given the lists. It rejects every peer once a list is past its nextUpdate, or if one of two CAs has no
list, but a node that has been offline for a month must still be able to connect.

A newer list replaces an older one only if it has all of its entries. A CA that was restored from a backup signs lists
that lack the later revocations, so a file can have several lists of one CA.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from qmgr.errors import ConfigError, Forbidden
from qmgr.tls import files, serials
from qmgr.tls.signing import is_qmgr_ca

Crl = x509.CertificateRevocationList


class RevocationIndex:
    """The revocation times in a set of lists. Like the CA file, local lists are trusted without a signature check."""

    def __init__(self, crls: Iterable[Crl], cutoffs: Mapping[str, int] | None = None) -> None:
        """`cutoffs`, by node, are added to those in `crls`."""
        self.crls = list(crls)
        self._times_by_issuer: dict[x509.Name, dict[int, float]] = {}
        self._cutoffs = {serials.hash_node_name(node): cutoff for node, cutoff in (cutoffs or {}).items()}
        for crl in self.crls:
            times = self._times_by_issuer.setdefault(crl.issuer, {})
            times.update((entry.serial_number, entry.revocation_date_utc.timestamp()) for entry in crl)
            if is_qmgr_ca(crl.issuer):
                for name_hash, cutoff in filter(None, (serials.decode_cutoff(entry.serial_number) for entry in crl)):
                    self._cutoffs[name_hash] = max(cutoff, self._cutoffs.get(name_hash, 0))

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return the index of the lists in `directory`. Raises `ConfigError` if their file is corrupt."""
        return cls(load_crls(directory))

    def get_revocation_time(self, certificate: x509.Certificate) -> float | None:
        """Return the Unix time at which `certificate` was revoked, or None if it was not."""
        return self._times_by_issuer.get(certificate.issuer, {}).get(certificate.serial_number)

    def get_cutoff(self, node: str) -> int:
        """Return the enrolment time up to which the certificates of `node` are revoked, or 0."""
        return self._cutoffs.get(serials.hash_node_name(node), 0)

    def get_chain_revocation_time(self, chain: Sequence[str]) -> float | None:
        """Return the revocation time of the first revoked certificate of the PEM `chain`, or None if there is none."""
        times = (self.get_revocation_time(x509.load_pem_x509_certificate(pem.encode())) for pem in chain)
        return next((revoked_at for revoked_at in times if revoked_at is not None), None)


def read_revocations(directory: Path) -> bytes:
    """Return the encoded lists in a node's or the CA's directory, to send to other nodes, or b"" if there are none."""
    return files.read_file(directory / files.REVOCATIONS)


def install_revocations(tls_dir: Path, data: bytes) -> bool:
    """Install the lists in `data` that add to the node's. Returns whether any did: the node must then reload.

    Raises `Forbidden` unless a CA that the node trusts has signed at least one of them.
    """
    if not data:
        return False
    try:
        received_crls = parse_crls(data)
    except ValueError as error:
        raise Forbidden("The received data is not a revocation list, and was not installed.") from error
    signers = _load_signers(tls_dir)
    # During a CA rotation, the sender may have a list from a CA that this node does not trust.
    verified_crls = [crl for crl in received_crls if any(_is_signed_by(crl, signer) for signer in signers)]
    if not verified_crls:
        raise Forbidden(
            f"The revocation list is not signed by a CA in {tls_dir / files.CA_CERTIFICATE}, and was not installed."
        )
    with files.lock_directory(tls_dir):
        return merge_crls(tls_dir, verified_crls)


def merge_crls(directory: Path, candidate_crls: Iterable[Crl]) -> bool:
    """Add `candidate_crls` to the lists in `directory`, which must be locked. Returns whether the file changed."""
    current_crls = load_crls(directory)
    merged_crls = remove_redundant_crls([*current_crls, *candidate_crls])
    is_changed = any(crl not in current_crls for crl in merged_crls)
    if is_changed:
        files.replace_files(directory, {files.REVOCATIONS: encode_crls(merged_crls)})
    return is_changed


def restore_crls(tls_dir: Path, crls: Iterable[Crl]) -> None:
    """Add `crls` to the lists in `tls_dir`. Raises `ConfigError` if their file is unwritable or a symbolic link."""
    if (tls_dir / files.REVOCATIONS).is_symlink():
        raise ConfigError("It is a symbolic link, and replacing it would hide later updates of its target.")
    with files.lock_directory(tls_dir):
        merge_crls(tls_dir, crls)


def remove_redundant_crls(crls: Iterable[Crl]) -> list[Crl]:
    """Return each CA's newest list, and the older ones that are needed to keep every revocation, oldest first."""
    crls_by_encoding = {crl.public_bytes(Encoding.DER): crl for crl in crls}
    distinct_crls = sorted(crls_by_encoding.values(), key=get_crl_version)
    newest_crls = {crl.issuer: crl for crl in distinct_crls}
    list_counts = Counter(entry for crl in distinct_crls for entry in _get_entries([crl]))
    required_crls = []
    for crl in distinct_crls:
        entries = _get_entries([crl])
        if crl is newest_crls[crl.issuer] or any(list_counts[entry] == 1 for entry in entries):
            required_crls.append(crl)
        else:
            list_counts.subtract(entries)
    return required_crls


def count_lost_revocations(known_crls: Iterable[Crl], file_crls: Sequence[Crl]) -> int:
    """Return the number of revocations in `known_crls` that `file_crls` lack.

    Those that a newer list of an external CA omits do not count: such a CA removes the entries of expired certificates.
    """
    file_versions = {crl.issuer: get_crl_version(crl) for crl in sorted(file_crls, key=get_crl_version)}

    def is_superseded(crl: Crl) -> bool:
        return crl.issuer in file_versions and file_versions[crl.issuer] > get_crl_version(crl)

    expected_crls = [crl for crl in known_crls if is_qmgr_ca(crl.issuer) or not is_superseded(crl)]
    lost_serials = [serial for _, serial in _get_entries(expected_crls) - _get_entries(file_crls)]
    # A cutoff is part of the same revocation as the certificates that it comes with.
    return sum(serials.decode_cutoff(serial) is None for serial in lost_serials) or len(lost_serials)


def find_foreign_crls(crls: Iterable[Crl], tls_dir: Path) -> list[Crl]:
    """Return those of `crls` whose issuer has the name of a CA in `tls_dir`, and another key.

    A CA that was created again under its old name may reuse serials, so the old one's lists do not apply to it.
    """
    try:
        signers = _load_signers(tls_dir)
    except ConfigError:
        return []  # OpenSSL has accepted certificates that cryptography cannot parse.
    names = {signer.subject for signer in signers}
    return [crl for crl in crls if crl.issuer in names and not any(_is_signed_by(crl, signer) for signer in signers)]


def collect_signed_crls(directories: Iterable[Path], signer: x509.Certificate) -> list[Crl]:
    """Return the lists in `directories` that `signer` has signed. An unreadable or corrupt file is skipped."""
    crls = []
    for directory in directories:
        with suppress(ConfigError):
            crls += [crl for crl in load_crls(directory) if _is_signed_by(crl, signer)]
    return remove_redundant_crls(crls)


def get_crl_version(crl: Crl) -> tuple[int, float]:
    """Return the sort key among one CA's lists: the CRL number, or 0 if there is none, and then the issue time."""
    numbers = (
        extension.value.crl_number for extension in crl.extensions if isinstance(extension.value, x509.CRLNumber)
    )
    return next(numbers, 0), crl.last_update_utc.timestamp()


def load_crls(directory: Path) -> list[Crl]:
    """Return the lists in `directory`. Raises `ConfigError` if their file is corrupt."""
    data = read_revocations(directory)
    try:
        return parse_crls(data)
    except ValueError as error:
        raise ConfigError(
            f"{directory / files.REVOCATIONS} is not a revocation list. Replace it with the CA's copy."
        ) from error


def load_certificates(path: Path) -> list[x509.Certificate]:
    """Return the certificates in the PEM file `path`, if it exists. Raises `ConfigError` if it is corrupt."""
    data = files.read_file(path)
    try:
        return x509.load_pem_x509_certificates(data) if data else []
    except ValueError as error:
        raise ConfigError(f"{path} does not contain PEM certificates. Replace it with a valid copy.") from error


def encode_crls(crls: Iterable[Crl]) -> bytes:
    """Return `crls` as concatenated PEM blocks."""
    return b"".join(crl.public_bytes(Encoding.PEM) for crl in crls)


def parse_crls(data: bytes) -> list[Crl]:
    """Parse any number of PEM lists, or one DER list, which most CAs publish. Raises `ValueError` for other data."""
    if not data:
        return []
    blocks = re.split(rb"(?=-----BEGIN X509 CRL-----)", data)[1:]
    return [x509.load_pem_x509_crl(block) for block in blocks] or [x509.load_der_x509_crl(data)]


def _get_entries(crls: Iterable[Crl]) -> set[tuple[bytes, int]]:
    """Return the encoded issuer and the serial of each revocation in `crls`."""
    entries: set[tuple[bytes, int]] = set()
    for crl in crls:
        issuer = crl.issuer.public_bytes()
        entries.update((issuer, entry.serial_number) for entry in crl)
    return entries


def _load_signers(tls_dir: Path) -> list[x509.Certificate]:
    # In the node's certificate file, the intermediate certificates follow its own.
    return load_certificates(tls_dir / files.CA_CERTIFICATE) + load_certificates(tls_dir / files.CERTIFICATE)[1:]


def _is_signed_by(crl: Crl, signer: x509.Certificate) -> bool:
    return crl.issuer == signer.subject and crl.is_signature_valid(signer.public_key())  # type: ignore[arg-type]
