"""TCP listeners whose addresses follow the network file. They are rebound together, or not at all."""

import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import trio

from qmgr.config.model import Node
from qmgr.config.units import split_address
from qmgr.errors import InUse
from qmgr.server import listeners

#: Serves a connection, given its stream and its remote host.
ServeConnection = Callable[[trio.SocketStream, str], Awaitable[None]]


class TcpListener:
    """Accepts connections on one configured address. Connections outlive a change of the address."""

    def __init__(
        self,
        nursery: trio.Nursery,
        setting: str,
        get_address: Callable[[Node], str | None],
        serve: ServeConnection,
    ) -> None:
        """`setting` is the key that errors name."""
        self.setting = setting
        self.get_address = get_address
        self.address: str | None = None
        self.sockets: list[socket.socket] = []
        self._nursery = nursery
        self._serve = serve
        self._scope = trio.CancelScope()

    def replace_sockets(self, address: str | None, sockets: list[socket.socket]) -> None:
        """Stop listening on the current sockets, and accept on `sockets`, which are bound to `address`."""
        for old_socket in self.sockets:
            # The accepting task closes it later, and the next reload may need the port before that.
            _stop_listening(old_socket)
        self._scope.cancel()
        self.address, self.sockets, self._scope = address, sockets, trio.CancelScope()
        if sockets:
            self._nursery.start_soon(self._accept_connections, sockets, self._scope)

    def suspend(self) -> None:
        """Release the port to another socket until `resume`."""
        for listening_socket in self.sockets:
            _stop_listening(listening_socket)

    def resume(self) -> None:
        """Listen again after `suspend`. Raises `InUse` if another process has taken the port."""
        try:
            for listening_socket in self.sockets:
                listening_socket.listen(listeners.BACKLOG)
        except OSError as error:
            address = self.address
            self.replace_sockets(None, [])
            raise InUse(f"Cannot listen on {address} again: {error.strerror}. Free the port, then reload.") from None

    async def _accept_connections(self, sockets: list[socket.socket], scope: trio.CancelScope) -> None:
        with scope:
            async with trio.open_nursery() as nursery:
                for listening_socket in sockets:
                    nursery.start_soon(listeners.accept_connections, listening_socket, self._nursery, self._serve)


@contextmanager
def rebind_listeners(tcp_listeners: Sequence[TcpListener], node: Node) -> Iterator[None]:
    """Bind the addresses that `node` gives, and switch to them when the block ends. The block must not await.

    If an address cannot be bound or the block raises, every listener keeps its old address.
    """
    changed_addresses = {
        candidate: candidate.get_address(node)
        for candidate in tcp_listeners
        if candidate.get_address(node) != candidate.address
    }
    old_ports = {candidate: split_address(candidate.address)[1] for candidate in changed_addresses if candidate.address}
    new_ports = {candidate: split_address(address)[1] for candidate, address in changed_addresses.items() if address}
    sockets_by_listener: dict[TcpListener, list[socket.socket]] = {}
    with ExitStack() as rollback:
        # Suspending a listener resets the connections in its backlog, so unrelated ports are tried first.
        for listener in sorted(new_ports, key=lambda candidate: new_ports[candidate] in old_ports.values()):
            for port_owner in [candidate for candidate, port in old_ports.items() if port == new_ports[listener]]:
                del old_ports[port_owner]
                port_owner.suspend()
                rollback.callback(port_owner.resume)
            sockets_by_listener[listener] = listeners.listen_tcp(changed_addresses[listener] or "", listener.setting)
            for new_socket in sockets_by_listener[listener]:
                rollback.callback(new_socket.close)
        yield
        rollback.pop_all()
    for listener, address in changed_addresses.items():
        listener.replace_sockets(address, sockets_by_listener.get(listener, []))


def _stop_listening(listening_socket: socket.socket) -> None:
    if listening_socket.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        listening_socket.shutdown(socket.SHUT_RDWR)
