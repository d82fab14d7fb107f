"""Pushes the manager's config to the managed nodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

import msgspec
from xxhash import xxh3_64_hexdigest

from qmgr.api.fleet import PushInfo
from qmgr.broker.core import Broker
from qmgr.config import Network
from qmgr.errors import ConfigError, Forbidden
from qmgr.fleet import wire
from qmgr.fleet.messenger import FleetMessenger
from qmgr.store.clock import to_datetime
from qmgr.store.key_value import KeyValueTable
from qmgr.store.subqueues import encode_record
from qmgr.tls import files


class PublishedPush(msgspec.Struct, frozen=True):
    """The stored record of the latest push, with the digest of its config and its time."""

    push: wire.Push
    digest: str
    at: datetime

    @property
    def info(self) -> PushInfo:
        """The push as the API reports it."""
        return PushInfo(self.push.number, self.digest, self.at, self.push.who)


def is_manager(broker: Broker) -> bool:
    """Return whether the active config's `managed_by` names this node."""
    return broker.network.managed_by == broker.name


def require_manager(network: Network, name: str) -> None:
    """Raise `Forbidden` unless `network.managed_by` is `name`."""
    manager = network.managed_by
    if manager is None:
        raise Forbidden("The network file has no managed_by, so no node may manage the others. Set it in each file.")
    if manager != name:
        raise Forbidden(f"{name} may not manage other nodes: managed_by is {manager}. Run this on {manager}.")


class ConfigPublisher:
    """Numbers, stores and sends the manager's pushes."""

    def __init__(self, broker: Broker, messenger: FleetMessenger) -> None:
        self._broker = broker
        self._messenger = messenger
        self._push_table = KeyValueTable(broker.store.db, "push", PublishedPush)
        self._routing_digests = KeyValueTable(broker.store.db, "routes", str)
        self._shared_files = KeyValueTable(broker.store.db, "shared file", str)
        self.latest_push = self._push_table.get("")
        #: The highest push number that a node has reported. After a restore, numbering continues from it.
        self._highest_reported_number = 0
        self._is_automatic_push_suppressed = False

    def record_reported_number(self, number: int) -> None:
        """Record that a node has reported push `number`, so that the next push gets a higher number."""
        self._highest_reported_number = max(self._highest_reported_number, number)

    def get_fleet_text(self) -> str:
        """Return the config of the latest push or, before the first, the last one that the nodes were known to have."""
        if self.latest_push:
            return self.latest_push.push.text
        return self._shared_files.get("") or self._broker.network.text

    def record_shared_file(self) -> None:
        """Record that the nodes have the active config although none was pushed, as they do when it is copied."""
        if self.latest_push is None and self._shared_files.get("") != self._broker.network.text:
            self._shared_files.put("", self._broker.network.text)

    @contextmanager
    def suppress_automatic_push(self) -> Iterator[None]:
        """Make `push_changed_routes` send nothing in this block. Use it for a reload that `push_config` follows."""
        self._is_automatic_push_suppressed = True
        try:
            yield
        finally:
            self._is_automatic_push_suppressed = False

    def push_config(self, operator: str) -> None:
        """Send the active config and the revocation list to every node. `operator` is a user, or else the cause."""
        broker = self._broker
        previous_push = self.latest_push.push if self.latest_push else None
        number = max(previous_push.number if previous_push else 0, self._highest_reported_number) + 1
        push = wire.Push(
            run=broker.store.meta.run_id,
            number=number,
            earlier=wire.Lineage().with_push(previous_push) if previous_push else wire.Lineage(),
            text=broker.network.text,
            who=operator,
            revocations=self._read_revocation_list(),
            author=broker.audit.get_current_actor().who,
        )
        self.latest_push = PublishedPush(push, broker.network.digest, to_datetime(broker.store.clock.get_wall_time()))
        self._push_table.put("", self.latest_push)
        self._messenger.send_message(wire.PUSHES, broker.network.nodes, push)
        broker.audit.add_changes([f"sent push {number} to the fleet"])
        broker.log.log_event("pushed", number=number, digest=broker.network.digest, who=operator)

    def resend_if_missing(self, node: str, report: wire.ConfigReport) -> None:
        """Resend the latest push if `node` lacks it. A restored or reinstalled node may lose a confirmed push."""
        if self.latest_push and self.needs_latest_push(report):
            self._messenger.send_message(wire.PUSHES, [node], self.latest_push.push)

    def needs_latest_push(self, report: wire.ConfigReport) -> bool:
        """Return whether the node that sent `report` lacks the latest push, and was not provisioned with a newer
        config.
        """
        latest_push = self.latest_push
        if latest_push is None or report.seen.includes_push(latest_push.push):
            return False
        return not report.digest == self._broker.network.digest != latest_push.digest

    def push_changed_routes(self) -> None:
        """Push the config if its routes, nodes, systems or classes have changed.

        Every node needs a new route immediately, including one that results from a system joining a group.
        """
        if not is_manager(self._broker):
            return
        network = self._broker.network
        routing_settings = (
            network.routes,
            sorted(network.nodes),
            sorted(network.systems.items()),
            sorted(network.classes.items()),
        )
        previous_digest = self._routing_digests.get("")
        digest = xxh3_64_hexdigest(encode_record(routing_settings))
        if previous_digest != digest:
            if previous_digest is None:
                self.record_shared_file()
            elif not self._is_automatic_push_suppressed:
                self.push_config("a change of routes or nodes")
            self._routing_digests.put("", digest)

    def _read_revocation_list(self) -> bytes:
        """Return this node's revocation list, which `tls revoke` updates and the reload has just validated."""
        if self._broker.network.insecure:
            return b""
        try:
            return files.read_file(self._broker.queues.config.tls_dir / files.REVOCATIONS)
        except ConfigError as error:
            self._broker.log.log_rate_limited("revocation list not pushed", "", reason=str(error))
            return b""
