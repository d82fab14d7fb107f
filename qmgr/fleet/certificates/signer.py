"""Signs certificates on the managing node with its issuer, and records them in the store."""

import time
from typing import TYPE_CHECKING, Final

import msgspec

from qmgr.api.certificates import SignedCertificate
from qmgr.broker.audit import DAEMON, Actor
from qmgr.config.units import format_duration
from qmgr.errors import ConfigError, Conflict, Forbidden
from qmgr.fleet import wire
from qmgr.fleet.certificates.revocations import get_max_enrolment_time
from qmgr.fleet.config_publisher import is_manager
from qmgr.server.runtime import Runtime
from qmgr.store.key_value import KeyValueTable
from qmgr.tls import files, serials
from qmgr.tls.credentials import Credentials
from qmgr.tls.identity import format_utc_time

if TYPE_CHECKING:
    from qmgr.tls.signing import KeyPair

#: The records that are kept for each node. It is also the most renewals of one node within `RATE_WINDOW` seconds.
MAX_RECORDS: Final = 10
RATE_WINDOW: Final = 3600.0


class CertificateRecord(msgspec.Struct, frozen=True):
    """A certificate that the issuer has signed. `issued_at` and `expires_at` are in Unix seconds."""

    serial: str
    public_key: bytes
    #: The PEM certificate, followed by the issuer's.
    chain: bytes
    issued_at: float
    expires_at: float
    enrolled_at: int


class CertificateSigner:
    """The manager's issuer. On any other node, or without an issuer, each method that signs raises `ConfigError`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._broker = runtime.broker
        self._record_table = KeyValueTable(self._broker.store.db, "certificates", list[CertificateRecord])
        self._issuer: KeyPair | None = None
        self._missing_reason = ""
        #: Why the issuer's file is unusable, if there is one.
        self.load_error: str | None = None

    def load_issuer(self) -> None:
        """Read the issuer from the TLS directory, if this node is the manager."""
        credentials, tls_dir = self._runtime.peers.credentials, self._broker.queues.config.tls_dir
        self._issuer, self.load_error, path = None, None, tls_dir / files.ISSUER
        if credentials is None:
            self._missing_reason = "The network file has insecure = true, so nodes need no certificates."
        elif not credentials.identity.has_qmgr_ca:
            self._missing_reason = "The network uses its own CA, so issue and revoke certificates with that CA's tools."
        elif not is_manager(self._broker) or not path.exists():
            self._missing_reason = (
                f"{self._broker.name} has no issuer, so it cannot sign certificates. Run `qmgr tls issuer` where the "
                f"CA is, put the file at {path}, and reload {self._broker.name}."
            )
        else:
            from qmgr.tls.issuer import load_issuer

            try:
                self._issuer = load_issuer(tls_dir, credentials)
            except ConfigError as error:
                self.load_error = self._missing_reason = str(error)

    @property
    def issuer_serial(self) -> int:
        """The serial of the issuer's certificate, or 0 if there is no issuer."""
        return self._issuer.certificate.serial_number if self._issuer else 0

    @property
    def issuer_epoch(self) -> int:
        """The issuer's epoch, or 0 if there is no issuer. See `qmgr.tls.serials`."""
        return serials.get_issuer_epoch(self.issuer_serial)

    @property
    def issuer_pem(self) -> bytes:
        """The issuer's certificate, or b"" if there is no issuer."""
        return self._issuer.certificate_pem if self._issuer else b""

    def require_issuer(self) -> "tuple[KeyPair, Credentials]":
        """Return the issuer and this node's credentials. Raises `ConfigError`, with the remedy, if there is none."""
        credentials = self._runtime.peers.credentials
        if self._issuer is None or credentials is None:
            raise ConfigError(self._missing_reason)
        return self._issuer, credentials

    def get_records(self, node: str) -> list[CertificateRecord]:
        """Return the latest certificates that were signed for `node`, oldest first."""
        return self._record_table.get(node) or []

    def list_certificates(self, node: str | None = None) -> list[SignedCertificate]:
        """Return a summary of each recorded certificate of `node`, or of every node."""
        credentials = self._runtime.peers.credentials
        records_by_node = {node: self.get_records(node)} if node else self._record_table.read_all()
        certificates = []
        for name, records in records_by_node.items():
            cutoff = credentials.get_cutoff(name) if credentials else 0
            for record in records:
                revoked_at = cutoff / 1e6 if record.enrolled_at <= cutoff else None
                certificates.append(SignedCertificate(name, record.serial, record.expires_at, revoked_at))
        return certificates

    def create_cutoff(self, node: str, earlier_time: int = 0) -> int:
        """Return a cutoff that covers every certificate of `node` so far, and is later than `earlier_time`."""
        _, credentials = self.require_issuer()
        enrolment_times = (record.enrolled_at for record in self.get_records(node))
        return serials.read_time_after(max(earlier_time, credentials.get_cutoff(node), *enrolment_times))

    def sign_notice(self, cutoffs: bytes) -> wire.RevocationNotice:
        """Return the signed notice of the encoded `cutoffs`."""
        from qmgr.tls.signatures import sign_data

        issuer, _ = self.require_issuer()
        return wire.RevocationNotice(
            cutoffs, issuer.certificate_pem, sign_data(issuer.key, "revocation notice", cutoffs)
        )

    def serve_request(self, node: str, request: wire.RenewalRequest) -> bytes:
        """Return the chain for the renewal `request` of `node`. A repeated request gets the same certificate.

        Raises `Forbidden` unless it is signed with a current certificate of `node`.
        """
        _, credentials = self.require_issuer()
        from qmgr.tls.signatures import verify_node_signature

        identity = verify_node_signature(request.chain, request.public_key, request.signature, credentials)
        if not identity.has_qmgr_ca:
            raise Forbidden(f"The certificate of {identity} is not from a CA that `qmgr tls init` created.")
        if not identity.is_node(node):
            raise Forbidden(f"The renewal request of {node} is signed with the certificate of {identity}.")
        records, now = self.get_records(node), time.time()
        if identity.enrolled_at > max([get_max_enrolment_time(), *(record.enrolled_at for record in records)]):
            # The renewal would inherit that time, which is beyond the CA's cutoffs.
            raise Forbidden(
                f"The certificate of {identity} has an enrolment time in the future. Check the clock of "
                f"{self._broker.name}. If it is right, the issuer may be stolen: see `qmgr tls issuer --help`."
            )
        for record in records:
            # A node that was restored may repeat a request long after the first time.
            is_fresh = record.issued_at <= now < (record.issued_at + record.expires_at) / 2
            if (record.public_key, record.enrolled_at) == (request.public_key, identity.enrolled_at) and is_fresh:
                return record.chain
        window = min(RATE_WINDOW, self._broker.network.nodes[node].certificate_lifetime)
        if len(records) == MAX_RECORDS and 0 <= now - records[0].issued_at < window:
            raise Conflict(
                f"{node} has got {MAX_RECORDS} certificates within {format_duration(window)}, so it must wait. "
                "Check its clock and its certificate_lifetime."
            )
        return self.sign_certificate(node, request.public_key, identity.enrolled_at, "renew certificate")

    def sign_certificate(self, node: str, public_key: bytes, enrolled_at: int, action: str) -> bytes:
        """Sign and record a certificate, and return its chain. Its names and lifetime are those of the active config.

        `action` names the event in the logs. Raises `BadRequest` for an invalid `public_key`.
        """
        issuer, _ = self.require_issuer()
        from cryptography.hazmat.primitives.serialization import Encoding

        from qmgr.tls.nodes import list_hosts
        from qmgr.tls.signing import decode_public_key

        now, config = time.time(), self._broker.network.nodes[node]
        if (
            not issuer.certificate.not_valid_before_utc.timestamp()
            <= now
            < issuer.certificate.not_valid_after_utc.timestamp()
        ):
            raise Conflict(
                f"The issuer is not valid at {format_utc_time(now)}. Check the clock of {self._broker.name}."
            )
        certificate = issuer.certify_key(
            decode_public_key(public_key), node, list_hosts(config), config.certificate_lifetime, enrolled_at
        )
        record = CertificateRecord(
            serial=f"{certificate.serial_number:x}",
            public_key=public_key,
            chain=certificate.public_bytes(Encoding.PEM) + issuer.certificate_pem,
            issued_at=now,
            expires_at=certificate.not_valid_after_utc.timestamp(),
            enrolled_at=enrolled_at,
        )
        self._record_table.put(node, [*self.get_records(node), record][-MAX_RECORDS:])
        self._broker.log.log_event("certificate signed", peer=node, serial=record.serial, action=action)
        actor = DAEMON if node == self._broker.name else Actor(node, "channel", node)
        self._broker.audit.record_event(action, f"node={node} serial={record.serial}", actor)
        return record.chain
