"""The interfaces that a system's driver implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from benchmarks.bodies import KIB
from benchmarks.servers import Server
from benchmarks.systems.java_clients import JavaClients

BodyHandler = Callable[[bytes], bool]
"""Takes each consumed body and returns whether it was the last."""

LARGE_BODY_BYTES = 64 * KIB
"""The body size from which a peer is tuned for large messages."""


class Client(ABC):
    """A system's public client. It is pickled into a worker's process, and each method makes its own connections.

    For a mixed load, it puts each body with `mixed.build_attributes`, and checks each with `mixed.check_attributes`.
    """

    @abstractmethod
    def put_blocking(self, feeds: Sequence[Iterator[bytes]]) -> None:
        """Put on A with one concurrent caller per feed, each on its own connection.

        A caller reads its next body after the previous is confirmed.
        """

    @abstractmethod
    def put_pipelined(self, bodies: Iterator[bytes], window: int) -> None:
        """Put on A with one call per message and at most `window` unconfirmed. Return when all are confirmed."""

    @abstractmethod
    def consume(self, handle_body: BodyHandler, prefetch: int) -> None:
        """Consume and ack messages from B until `handle_body` returns True, including that last message."""


class Pair(ABC):
    """Two running nodes, A and B, and the link that carries A's messages to a queue on B."""

    client: Client
    version: str
    link_port: int
    """The port on which B listens for the link."""
    java_clients: JavaClients | None = None
    """The AMQP clients of the queue on B, if the system serves AMQP."""
    compresses = False
    stores_batches = False
    """Whether pipelined puts are stored in another form than puts that each waited for their confirmation."""
    partition_count = 1
    """The number of independently ordered partitions, such as keys or priorities, that the client uses."""

    @abstractmethod
    def prepare(self, size: int, port: int, *, mixed: bool = False) -> None:
        """Stop the link, and set up the nodes and `client` for bodies of `size` bytes, or for a `mixed` load.

        When the link next starts, A connects to `port`.
        """

    @abstractmethod
    def start_link(self) -> None:
        """Start the link from A to B."""

    @abstractmethod
    def get_depth(self) -> int:
        """Return the number of unacked messages on B."""


class FailoverClient(ABC):
    """A client that keeps putting while a replica set changes its leader. It is pickled into a worker's process."""

    @abstractmethod
    def put_groups(self, groups: Iterator[list[bytes]]) -> None:
        """Put the mixed messages of each group, and read the next group only when all of them are confirmed."""


class ReplicaSet(Pair):
    """Servers that replicate one queue. They act as both A and B, so there is no link."""

    link_port = 0
    servers: list[Server]
    resends_in_order = False
    """Whether messages that are put across a failover arrive exactly once and in order."""

    def start_link(self) -> None:
        """Do nothing."""

    @abstractmethod
    def start_server(self, index: int) -> Server:
        """Start the server for `servers[index]`, on the data that it has."""

    @abstractmethod
    def find_leader(self) -> int:
        """Return the index of the server that orders the queue's writes."""

    @abstractmethod
    def wait_until_replicated(self) -> None:
        """Wait until the queue has a leader, and every other server can take over."""

    @abstractmethod
    def get_failover_client(self, failed_index: int) -> FailoverClient:
        """Return the client that recovers soonest from the failure of `servers[failed_index]`."""


def get_ack_interval(prefetch: int) -> int:
    """Return how many messages one cumulative ack should cover for this `prefetch`."""
    return max(1, prefetch // 8)
