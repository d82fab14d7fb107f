"""Distributes the managing node's revocations, which need neither the CA's key nor a writable TLS directory.

Within an issuer epoch, cutoffs only rise, so notices merge in any order and outlast a new issuer or manager. A node
keeps the signed notices, and returns those that the manager lacks, as after a restore.

Only `qmgr tls issuer --stolen` starts a new epoch, which ends the earlier cutoffs. The manager carries over those that
it made itself, but no others, since a returned notice may have been signed with the stolen key.
"""

import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from qmgr.errors import Forbidden
from qmgr.fleet import wire
from qmgr.fleet.config_publisher import is_manager
from qmgr.server.runtime import Runtime
from qmgr.store.key_value import KeyValueTable
from qmgr.tls.identity import BACKDATE_SECONDS
from qmgr.tls.serials import get_issuer_epoch


class VerifiedNotice(NamedTuple):
    """The content of a notice, and the epoch of the issuer that signed it."""

    epoch: int
    cutoffs: dict[str, int]


class RevocationLedger:
    """The cutoffs that this node enforces."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.certificate_store
        self._notice_table = KeyValueTable(runtime.broker.store.db, "revocation notices", list[wire.RevocationNotice])
        #: The cutoffs that this node has made as the manager.
        self._own_cutoff_table = KeyValueTable(runtime.broker.store.db, "own certificate cutoffs", int)
        #: The nodes whose cutoffs ended when this run of the node learned of a later epoch, and were not made again.
        self.reinstated_nodes: set[str] = set()
        #: Equal on two nodes that have the same cutoffs.
        self.digest = self._compute_digest()
        #: The stored notices with revocations that the manager's latest notice lacks.
        self.surplus_notices: list[wire.RevocationNotice] = []

    def encode_cutoffs(self) -> bytes:
        """Return the cutoffs, as the payload of a notice."""
        return msgspec.msgpack.encode(self._store.cutoffs, order="sorted")

    @property
    def epoch(self) -> int:
        """The latest issuer epoch that this node knows."""
        return self._store.epoch

    def adopt_epoch(self, epoch: int) -> None:
        """If `epoch` is later than the known one, drop every cutoff that this node did not make as the manager."""
        store, broker = self._store, self._runtime.broker
        if epoch <= store.epoch:
            return
        kept_cutoffs = self._own_cutoff_table.read_all()
        if not is_manager(broker):
            kept_cutoffs = {}
        elif nodes := sorted(node for node, cutoff in store.cutoffs.items() if cutoff > kept_cutoffs.get(node, 0)):
            self.reinstated_nodes.update(nodes)
            broker.log.log_event("revocations ended with their issuer", logging.WARNING, nodes=nodes)
        store.start_epoch(epoch, kept_cutoffs)
        store.synchronize(self._runtime.peers.credentials)
        self._notice_table.delete("")
        self.surplus_notices, self.digest = [], self._compute_digest()

    def add_own_cutoffs(self, cutoffs: Mapping[str, int]) -> bool:
        """Enforce the manager's own `cutoffs`, which outlast the epoch. Returns whether any of them is new."""
        for node, cutoff in cutoffs.items():
            self._own_cutoff_table.put(node, max(cutoff, self._own_cutoff_table.get(node) or 0))
            self.reinstated_nodes.discard(node)
        return self._apply_cutoffs(cutoffs)

    def recover_notice(self, notice: wire.RevocationNotice) -> bool:
        """On the manager, enforce a `notice` that a node has returned. Returns whether any of its cutoffs is new."""
        verified_notice = self._verify_notice(notice)
        if verified_notice is None or verified_notice.epoch < self.epoch:
            return False
        self.adopt_epoch(verified_notice.epoch)
        # The manager's later cutoffs and enrolment times would inherit a time in the future.
        max_cutoff = get_max_enrolment_time()
        return self._apply_cutoffs(
            {node: cutoff for node, cutoff in verified_notice.cutoffs.items() if cutoff <= max_cutoff}
        )

    def _apply_cutoffs(self, cutoffs: Mapping[str, int]) -> bool:
        """Enforce `cutoffs`, also on the open connections. Returns whether any of them is new."""
        raised_nodes = [node for node, cutoff in cutoffs.items() if self._store.raise_cutoff(node, cutoff)]
        if raised_nodes:
            self.digest = self._compute_digest()
            broker = self._runtime.broker
            broker.log.log_event("certificates revoked", nodes=raised_nodes)
            for channel in list(broker.channels.initiator.channels.values()):
                peer, connection = channel.spec.peer, channel.connection
                if peer in raised_nodes and connection and (rejection := connection.get_rejection_reason(peer)):
                    channel.disconnect(rejection)
        return bool(raised_nodes)

    def _verify_notice(self, notice: wire.RevocationNotice) -> VerifiedNotice | None:
        """Return the content of `notice`. If no issuer of this network has signed it, log that and return None."""
        from qmgr.tls.issuer import verify_issuer_signature

        credentials = self._runtime.peers.credentials
        if credentials is None:
            return None
        try:
            serial = verify_issuer_signature(notice.issuer, notice.cutoffs, notice.signature, credentials)
            return VerifiedNotice(get_issuer_epoch(serial), self._decode_cutoffs(notice))
        except (Forbidden, msgspec.DecodeError) as error:
            self._runtime.broker.log.log_rate_limited("revocation notice dropped", "", reason=str(error))
            return None

    def receive_notice(self, notice: wire.RevocationNotice) -> None:
        """Enforce and keep the manager's `notice`, unless its signature is invalid or its epoch has ended."""
        verified_notice = self._verify_notice(notice)
        if verified_notice is None:
            return
        if verified_notice.epoch < self.epoch:
            # This shows a manager whose TLS directory is an old copy that there is a later epoch.
            self.surplus_notices = (self._notice_table.get("") or [])[-wire.MAX_RETURNED_NOTICES :]
            return
        self.adopt_epoch(verified_notice.epoch)
        cutoffs = verified_notice.cutoffs
        self.surplus_notices = [
            stored_notice
            for stored_notice in self._notice_table.get("") or []
            if any(cutoff > cutoffs.get(node, 0) for node, cutoff in self._decode_cutoffs(stored_notice).items())
        ][-wire.MAX_RETURNED_NOTICES :]
        if self._apply_cutoffs(cutoffs) or not self.surplus_notices:
            self._notice_table.put("", [*self.surplus_notices, notice])

    def _compute_digest(self) -> str:
        # Without cutoffs, a node needs no notice to learn of a new epoch.
        return xxh3_64_hexdigest(self.encode_cutoffs() + (b"%x" % self.epoch if self._store.cutoffs else b""))

    def _decode_cutoffs(self, notice: wire.RevocationNotice) -> dict[str, int]:
        cutoffs = msgspec.msgpack.decode(notice.cutoffs, type=wire.Cutoffs)
        # Only the CA revokes the manager. A node that refused it would never learn of a new issuer.
        cutoffs.pop(self._runtime.broker.network.managed_by or "", None)
        return cutoffs


def get_max_enrolment_time() -> int:
    """Return the latest enrolment time, in Unix microseconds, that a clock within TLS's tolerance can have given."""
    return int((time.time() + BACKDATE_SECONDS) * 1e6)
