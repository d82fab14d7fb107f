"""The address of a queue, and the queue names that the node reserves."""

from typing import Final, NamedTuple

from qmgr_channels import envelope

DEAD: Final = "DEAD"
#: Queues with this prefix carry the nodes' internal traffic. Ordinary clients cannot use them.
RESERVED_PREFIX: Final = "QMGR."
RECEIPTS: Final = envelope.RECEIPTS


class Address(NamedTuple):
    """A queue on a node, written QUEUE@NODE."""

    queue: str
    node: str

    def __str__(self) -> str:
        return f"{self.queue}@{self.node}"


def is_reserved(queue: str) -> bool:
    """Return whether `queue` is an internal queue of the node."""
    return queue.startswith(RESERVED_PREFIX)


def get_outbox_name(system: str) -> str:
    """Return the name of the local queue in which the registrations of `system` wait for its outgoing handlers."""
    return f"{system}.OUTBOX"
