"""The interface of every component that runs beside the broker: protocols, bridges, the fleet and monitoring."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from qmgr.broker.context import HandlerTable, StatusSource
from qmgr.config import Network
from qmgr.server.tcp_listener import TcpListener

#: Applies a configuration that has already been checked. It must not fail.
CommitStep = Callable[[], None]
#: Receives the origin of messages for a reserved queue, and returns why they are rejected, or None.
OriginGuard = Callable[[str], str | None]


class Service(StatusSource, Protocol):
    """Subclass this, override the methods that apply, and add the service to `qmgr.daemon.lifecycle.services`.

    The runtime calls `start` once, `reconfigure` at the start and at each reload, and `stop` at a clean shutdown. A
    service runs its tasks in `Runtime.nursery`, and an error in one of them stops the node.
    """

    async def start(self) -> None:
        """Start the service's tasks. No peer or client is served until every service has started."""
        return

    def reconfigure(self, network: Network) -> CommitStep | None:
        """Check `network` and change nothing. Raise `QmgrError` to reject it, or return the step that applies it.

        The step runs once every service has accepted `network`, the listeners are bound and the broker uses it.
        """
        return None

    async def stop(self) -> None:
        """Finish the work in progress. Clients are still served until every service has stopped."""
        return

    def get_handlers(self) -> HandlerTable:
        """Return the handlers of the request types that the service adds."""
        return {}

    def get_listeners(self) -> Iterable[TcpListener]:
        """Return the service's TCP listeners. The runtime binds them all together, after `reconfigure`."""
        return ()

    def get_origin_guards(self) -> Mapping[str, OriginGuard]:
        """Return a guard for each reserved queue that the service consumes."""
        return {}

    def select_network(self, network: Network) -> Network:
        """Return the configuration that a reload applies, given the one that was read from the local file."""
        return network

    def record_commit(self, duration: float) -> None:
        """Record that a commit has become durable after `duration` seconds."""
        return
