"""The connection to a node's `client_listen`, at whichever of its addresses accepts it."""

import math
import os
import random
import socket
import ssl
import sys
import threading
import time
from collections import deque
from typing import Final

from qmgr.api.remote import HEARTBEAT_INTERVAL, MAX_CLIENT_NAME, Authenticate
from qmgr.client.address_search import AddressSearch
from qmgr.client.connection import MAX_REPLY_SIZE, RECONNECT_INTERVAL, Connection
from qmgr.client.dialer import AuthenticatedSocket, dial_address
from qmgr.client.future import Future
from qmgr.client.node_url import NodeAddress, NodeUrl
from qmgr.errors import ConfigError, Forbidden, NodeNotRunning, QmgrError, QuotaExceeded, Unauthorized

#: The longest wait between two rounds of attempts to connect, in seconds.
MAX_BACKOFF: Final = 2.0
#: Each wait is this much longer than the last, so that it adds only about a tenth to the outage of a failover.
BACKOFF_FACTOR: Final = 1.1
#: The longest time that one address has to connect and to authenticate, in seconds.
MAX_DIAL_TIMEOUT: Final = 20.0
#: The bounds of the time without input after which a connection with pending requests is replaced, in seconds.
MIN_SILENCE_TIMEOUT: Final = 3 * HEARTBEAT_INTERVAL
MAX_SILENCE_TIMEOUT: Final = 30.0
#: With several addresses: the seconds without input before a ping, and then before the other addresses are probed.
FAILOVER_PING_INTERVAL: Final = 2.5 * HEARTBEAT_INTERVAL


class RemoteConnection(Connection):
    """A connection to the node at `url`, as the token `token`.

    `node` is the node's name. If it is None, the first node that accepts the token sets it, and no other is used.
    """

    def __init__(
        self, url: NodeUrl, token: str, tls_context: ssl.SSLContext | None, node: str | None, timeout: float
    ) -> None:
        #: The first address is the one in use, or the next to try.
        self._addresses = deque(url.addresses)
        self._token = token
        self._tls_context = tls_context
        self._expected_node = node
        # Every address is tried before the pending requests time out.
        self._dial_timeout = min(timeout / (len(url.addresses) + 1), MAX_DIAL_TIMEOUT)
        self._silence_timeout = min(max(timeout / 2, MIN_SILENCE_TIMEOUT), MAX_SILENCE_TIMEOUT)
        self._has_connected = False
        #: Whether the pending requests fail as soon as each address has been tried once.
        self._is_single_attempt = False
        super().__init__(node or f"at {','.join(map(str, url.addresses))}", timeout)

    def _initialize_state(self) -> None:
        super()._initialize_state()
        self._client_id = os.urandom(16)
        self._is_dialing = False
        self._backoff = RECONNECT_INTERVAL
        self._connected_at = math.inf
        self._dial_errors: dict[NodeAddress, QmgrError] = {}
        #: When the oldest ping was sent that no input has followed.
        self._unanswered_ping_at: float | None = None
        #: The `_unanswered_ping_at` for which the other addresses are being probed.
        self._probed_ping_at: float | None = None

    def open(self, startup_timeout: float) -> Future:
        """As `Connection.open`. The future may also fail with the node's rejection, or with `ConfigError` for TLS."""
        with self.lock:
            self._is_single_attempt = not startup_timeout
            return super().open(startup_timeout)

    def _begin_connect(self) -> None:
        if not self._is_dialing:
            if self._last_input_at > self._connected_at:
                # The node has served the last connection. One that it closes at once does not reset the backoff.
                self._backoff, self._connected_at = RECONNECT_INTERVAL, math.inf
            self._is_dialing = True
            threading.Thread(target=self._dial_addresses, name="qmgr dialer", daemon=True).start()

    def _dial_addresses(self) -> None:
        """Try each address once. It runs without the lock, so that no thread or event loop waits for the network."""
        authenticated_socket = None
        try:
            for _ in range(len(self._addresses)):
                if self._closed:
                    break
                try:
                    authenticated_socket = self._dial_current_address()
                    break
                except QmgrError as error:
                    with self.lock:
                        self._dial_errors[self._addresses[0]] = error.with_traceback(None)
                    self._addresses.rotate(-1)
        finally:
            with self.lock:
                self._finish_dialing(authenticated_socket)

    def _dial_current_address(self) -> AuthenticatedSocket:
        """Dial the first of the addresses, or another at which the node replies while that one is silent."""
        search = self._create_search()
        if search.addresses:
            result = search.dial_or_find(self._addresses[0])
            if isinstance(result, AuthenticatedSocket):
                return result
            with self.lock:
                self._select_address(result)
        return dial_address(self._addresses[0], self._tls_context, search.request, self._dial_timeout)

    def _create_search(self) -> AddressSearch:
        request = Authenticate(self._token, self._client_id, _get_client_name(), self._expected_node)
        return AddressSearch(list(self._addresses)[1:], self._tls_context, request, self._dial_timeout)

    def _select_address(self, address: NodeAddress) -> None:
        silent_address = self._addresses[0]
        self._dial_errors[silent_address] = NodeNotRunning(f"{silent_address}: No reply, while {address} replied.")
        self._addresses.rotate(-self._addresses.index(address))

    def _finish_dialing(self, result: AuthenticatedSocket | None) -> None:
        self._is_dialing = False
        # The jitter spreads the clients that a restart of the node has disconnected together.
        self._reconnect_at = time.monotonic() + self._backoff * random.uniform(0.5, 1.0)
        self._backoff = min(self._backoff * BACKOFF_FACTOR, MAX_BACKOFF)
        if self._closed:
            if result:
                result.socket.close()
            return
        if result:
            self.node = self._expected_node = result.node
            self._has_connected, self._is_single_attempt, self._dial_errors = True, False, {}
            self._tls = result.tls
            self._frame_reader = result.frame_reader
            self._frame_reader.limit = MAX_REPLY_SIZE
            self._last_input_at = self._connected_at = time.monotonic()
            self._unanswered_ping_at = None
            if self._startup_deadline is not None:
                self._last_activity_at = self._connected_at
            self._attach_socket(result.socket)
        elif error := self._find_fatal_error():
            self._fail_all_calls(f"Cannot connect to {self._expected_node or 'the node'}", type(error))
        self._wake_poller()

    def _find_fatal_error(self) -> QmgrError | None:
        """Return the error of the last round that fails the pending requests now, or None to try again."""
        fatal_types: list[type[QmgrError]] = [Unauthorized, Forbidden]
        if not self._has_connected:
            fatal_types.append(ConfigError)
        if self._is_single_attempt:
            fatal_types += [QuotaExceeded, NodeNotRunning, QmgrError]
        errors = self._dial_errors.values()
        return next((error for kind in fatal_types for error in errors if isinstance(error, kind)), None)

    def _describe_connect_errors(self) -> str:
        return "".join(f" {error}" for error in self._dial_errors.values())

    def _ping_if_idle(self, now: float) -> None:
        """Replace the connection if a ping gets no reply, since a broken link may never report an error.

        The timeout runs from the ping, so that a process that was suspended does not drop a sound connection.
        """
        ping_interval = self._get_ping_interval()
        if self._unanswered_ping_at is not None and self._last_input_at >= self._unanswered_ping_at:
            self._unanswered_ping_at = None
        if self._unanswered_ping_at is None:
            if now - max(self._last_input_at, self._busy_since) >= ping_interval:
                self._unanswered_ping_at = now
                self._send_ping()
        elif now - self._unanswered_ping_at >= self._silence_timeout - ping_interval:
            address = self._addresses[0]
            self._dial_errors[address] = NodeNotRunning(f"{address}: No reply within {self._silence_timeout:.3g}s.")
            self._addresses.rotate(-1)
            self._close_socket()
        elif (
            now - self._unanswered_ping_at >= FAILOVER_PING_INTERVAL
            and self._probed_ping_at != self._unanswered_ping_at
        ):
            self._probed_ping_at = self._unanswered_ping_at
            self._probe_other_addresses(self._unanswered_ping_at)

    def _probe_other_addresses(self, ping_at: float) -> None:
        """Move to another address once the node replies there, unless the connection has had input since `ping_at`."""
        generation = self.generation

        def is_silent() -> bool:
            return not self._closed and self.generation == generation and self._last_input_at < ping_at

        def move_connection(address: NodeAddress) -> None:
            with self.lock:
                if is_silent():
                    self._select_address(address)
                    self._close_socket()
                    self._wake_poller()

        self._create_search().start_probes(is_silent, move_connection)

    def _get_ping_interval(self) -> float:
        interval = min(self._timeout, self._silence_timeout) / 3
        return min(interval, FAILOVER_PING_INTERVAL) if len(self._addresses) > 1 else interval


def _get_client_name() -> str:
    program = os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0] else "python"
    name = f"{program}, process {os.getpid()} on {socket.gethostname()}"
    return name[:MAX_CLIENT_NAME].encode(errors="replace").decode()
