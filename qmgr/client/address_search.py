"""Looks for a node at its other addresses while one is silent.

A silent address may be a slow link or a frozen host, and no timeout suits both. So it keeps its full timeout, and is
abandoned earlier only when another address has accepted the token.
"""

import os
import queue
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from qmgr.api.remote import Authenticate
from qmgr.client.dialer import AuthenticatedSocket, dial_address
from qmgr.client.node_url import NodeAddress
from qmgr.errors import NodeNotRunning, QmgrError

#: Seconds before the first probe of an address, and between probes.
PROBE_INTERVAL: Final = 0.5


@dataclass(frozen=True)
class AddressSearch:
    """Probes `addresses`, each with `request` and within `timeout` seconds."""

    addresses: Sequence[NodeAddress]
    tls_context: ssl.SSLContext | None
    request: Authenticate
    timeout: float

    def start_probes(self, is_needed: Callable[[], bool], on_found: Callable[[NodeAddress], None]) -> None:
        """Probe each address in a thread while `is_needed()`. That thread calls `on_found` if the node accepts it."""
        for address in self.addresses:
            arguments = address, is_needed, on_found
            threading.Thread(target=self._probe_address, args=arguments, name="qmgr probe", daemon=True).start()

    def dial_or_find(self, address: NodeAddress) -> AuthenticatedSocket | NodeAddress:
        """As `dial_address`, but return one of `addresses` instead if the node replies there first."""
        results: queue.SimpleQueue[AuthenticatedSocket | NodeAddress | Exception] = queue.SimpleQueue()
        lock, finished = threading.Lock(), threading.Event()

        def publish_result(result: AuthenticatedSocket | NodeAddress | Exception) -> None:
            with lock:
                if not finished.is_set():
                    finished.set()
                    results.put(result)
                elif isinstance(result, AuthenticatedSocket):
                    result.socket.close()

        def run_dial() -> None:
            try:
                publish_result(dial_address(address, self.tls_context, self.request, self.timeout, finished))
            except Exception as error:
                publish_result(error)

        threading.Thread(target=run_dial, name="qmgr dialer", daemon=True).start()
        if not finished.wait(PROBE_INTERVAL):
            self.start_probes(lambda: not finished.is_set(), publish_result)
        if isinstance(result := results.get(), Exception):
            raise result
        return result

    def _probe_address(
        self, address: NodeAddress, is_needed: Callable[[], bool], on_found: Callable[[NodeAddress], None]
    ) -> None:
        # Two addresses may lead to one process, which would close the client's own connection for the same id.
        request = replace(self.request, client_id=os.urandom(16))
        while True:
            time.sleep(PROBE_INTERVAL)
            if not is_needed():
                return
            try:
                dial_address(address, self.tls_context, request, self.timeout).socket.close()
            except NodeNotRunning:
                continue
            except QmgrError:
                return
            on_found(address)
            return
