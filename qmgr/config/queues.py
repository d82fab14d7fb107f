"""The queues of every node: declared ones, each system's inbox and outbox, and aliases."""

from collections.abc import Mapping
from typing import Any, Final

from qmgr.api.address import DEAD, Address, get_outbox_name
from qmgr.config import names, readers
from qmgr.config.model import Queue, System
from qmgr.config.readers import InvalidKey, Key

QUEUE_FIELDS: Final[readers.Fields] = {
    "max_depth": readers.create_optional_reader(readers.create_integer_reader(0)),
    "put": readers.read_boolean,
    "max_attempts": readers.create_integer_reader(1, 1_000_000),
    "description": readers.read_text,
    "target": readers.read_text,
    "transmission": readers.read_boolean,
}
_DEFAULT_QUEUE: Final = Queue()


def split_target(target: str, node: str) -> Address:
    """Parse QUEUE@NODE. A name with no node refers to a queue on `node`."""
    queue, separator, target_node = target.partition("@")
    return Address(queue, target_node if separator else node)


def get_queue_key(address: Address) -> Key:
    """Return the key of a queue's table in the file."""
    return ("nodes", address.node, "queues", address.queue)


class QueueDefinitions:
    """Reads each node's `queues` table. The results are by node."""

    def __init__(self, queue_tables: Mapping[str, dict[str, Any]], systems: Mapping[str, System]) -> None:
        self.local: dict[str, dict[str, Queue]] = {node: {DEAD: _DEFAULT_QUEUE} for node in queue_tables}
        self.aliases: dict[str, dict[str, Address]] = {node: {} for node in queue_tables}
        self.transmission: dict[str, list[str]] = {node: [] for node in queue_tables}
        self._targets: dict[Address, Address] = {}
        for system in systems.values():
            for name in (system.name, get_outbox_name(system.name)):
                if name in self.local[system.node]:
                    raise InvalidKey(("systems", system.name), f"Its queue {name} already exists. Rename the system.")
                self.local[system.node][name] = _DEFAULT_QUEUE
        for node, section in queue_tables.items():
            for name, raw_table, key in readers.iter_named_tables(
                section, ("nodes", node, "queues"), names.check_queue_name
            ):
                self._declare_queue(Address(name, node), readers.read_table(raw_table, key, QUEUE_FIELDS), key)
        for alias in self._targets:
            self._resolve_alias(alias)

    def _declare_queue(self, address: Address, values: dict[str, Any], key: Key) -> None:
        name, node = address
        is_transmission = values.pop("transmission", False)
        if not is_transmission and "target" not in values:
            queue = self.local[node][name] = Queue(**values)
            if name == DEAD and (queue.max_depth is not None or not queue.put):
                raise InvalidKey(key, f"{DEAD} must accept every undeliverable message. Remove max_depth and put.")
            return
        kind = "a transmission queue" if is_transmission else "an alias"
        if name in self.local[node]:
            raise InvalidKey(key, f"{name} is a local queue that {node} always has, so it cannot be {kind}.")
        if is_transmission:
            self.transmission[node].append(name)
        else:
            self._targets[address] = split_target(values.pop("target"), node)
        for setting in values:
            if setting != "description":
                raise InvalidKey((*key, setting), f"{name} is {kind}, and only a local queue takes this key.")

    def _resolve_alias(self, alias: Address) -> None:
        chain: dict[Address, None] = {}
        current_address = alias
        while current_address in self._targets and current_address.queue not in self.aliases[current_address.node]:
            if current_address in chain:
                loop = names.format_names([str(link) for link in chain])
                raise InvalidKey(
                    (*get_queue_key(alias), "target"), f"These aliases form a loop: {loop}. End it at a queue."
                )
            chain[current_address] = None
            key = (*get_queue_key(current_address), "target")
            current_address = self._targets[current_address]
            readers.require_known("node", current_address.node, self.local, key)
            if current_address not in self._targets:
                readers.require_known(
                    "queue", current_address.queue, self.local[current_address.node], key, f" on {current_address.node}"
                )
        final_target = self.aliases[current_address.node].get(current_address.queue, current_address)
        for link in chain:
            self.aliases[link.node][link.queue] = final_target
