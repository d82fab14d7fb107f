"""Keeps a node's renewed certificate, and the managing node's revocations, in its store.

One record has both the key and the certificate, so they change atomically, need no writable TLS directory, and follow
a failover. The key is encrypted with a password that is derived from the TLS directory.
"""

from collections.abc import Mapping
from typing import Final

from qmgr.store.database import Database
from qmgr.store.key_value import KeyValueTable
from qmgr.tls.credentials import Credentials

NAMESPACE: Final = "certificate"
RENEWAL_NAME: Final = "renewal"
_PENDING_KEY_NAME: Final = "pending key"
_EPOCH_NAME: Final = "issuer epoch"


class CertificateStore:
    """The stored additions to the node's `Credentials`. Each change is durable after the next commit."""

    def __init__(self, db: Database) -> None:
        self._table = KeyValueTable(db, NAMESPACE, bytes)
        self._cutoff_table = KeyValueTable(db, "certificate cutoffs", int)
        #: By node, the enrolment time up to which the managing node has revoked its certificates.
        self.cutoffs = self._cutoff_table.read_all()
        #: The latest issuer epoch that this node knows, to which `cutoffs` belong. See `qmgr.tls.serials`.
        self.epoch = int(self._table.get(_EPOCH_NAME) or b"0")

    def synchronize(self, credentials: Credentials | None) -> None:
        """Add the stored renewal and cutoffs to `credentials`. If the directory had a newer renewal, store that."""
        if credentials is None:
            return
        credentials.cutoffs, credentials.cutoff_epoch = self.cutoffs, self.epoch
        stored_pem = self._table.get(RENEWAL_NAME) or b""
        credentials.offer_renewal(stored_pem)
        if credentials.renewal_pem not in (b"", stored_pem):
            self._table.put(RENEWAL_NAME, credentials.renewal_pem)

    def get_pending_key(self) -> bytes:
        """Return the encrypted key that awaits its certificate, or b"" if there is none."""
        return self._table.get(_PENDING_KEY_NAME) or b""

    def save_pending_key(self, key_pem: bytes) -> None:
        """Store the encrypted key of a renewal request."""
        self._table.put(_PENDING_KEY_NAME, key_pem)

    def save_renewal(self, renewal_pem: bytes) -> None:
        """Replace the stored key and certificate, and delete the pending key."""
        self._table.put(RENEWAL_NAME, renewal_pem)
        self._table.delete(_PENDING_KEY_NAME)

    def start_epoch(self, epoch: int, kept_cutoffs: Mapping[str, int]) -> None:
        """Record the issuer epoch `epoch`, and keep only `kept_cutoffs`."""
        self.epoch = epoch
        self._table.put(_EPOCH_NAME, b"%d" % epoch)
        for node in list(self.cutoffs):
            del self.cutoffs[node]
            self._cutoff_table.delete(node)
        for node, cutoff in kept_cutoffs.items():
            self.raise_cutoff(node, cutoff)

    def raise_cutoff(self, node: str, cutoff: int) -> bool:
        """Revoke the certificates of `node` up to the enrolment time `cutoff`. Returns whether that is new."""
        is_raised = cutoff > self.cutoffs.get(node, 0)
        if is_raised:
            self.cutoffs[node] = cutoff
            self._cutoff_table.put(node, cutoff)
        return is_raised
