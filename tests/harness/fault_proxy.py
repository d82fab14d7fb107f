"""A TCP proxy on loopback that injects network faults.

Give a node `address = "<PROXY>"` and `listen = "<HQ>"`, and run
`FaultProxy(net.get_address("PROXY"), net.get_address("HQ"))` in a `with` block.
The direction "upstream" is from the client to the target, and "downstream" is the reverse.
"""

import math
import socket
import threading
import time
from contextlib import suppress

from qmgr.config.units import split_address


class _Connection:
    def __init__(self, client_socket, target_socket):
        self.client_socket, self.target_socket = client_socket, target_socket
        #: The directions in which all data is discarded, and EOF is not forwarded.
        self.dropped_directions = set()
        self.forwarded_bytes = 0

    def abort(self):
        _shut_down(self.client_socket)
        _shut_down(self.target_socket)


class FaultProxy:
    """A fault lasts until `clear_faults`, and also applies to new connections unless documented otherwise."""

    def __init__(self, address, target):
        self.address = address
        self._target = split_address(target)
        #: The total bytes forwarded in each direction, and the total number of accepted connections.
        self.forwarded_bytes = {"upstream": 0, "downstream": 0}
        self.connection_count = 0
        self._lock = threading.RLock()
        self._connections = set()
        self._listener = None
        self.clear_faults()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop_listening()

    def cut_connections(self):
        """Close the open connections. New connections still work."""
        with self._lock:
            for connection in self._connections:
                connection.abort()
            self._connections.clear()

    def stop_listening(self):
        """Close the open connections, and stop listening."""
        with self._lock:
            if self._listener:
                _shut_down(self._listener)
                self._listener.close()
                self._listener = None
            self.cut_connections()

    def cut_after(self, size):
        """Close every connection once it has forwarded `size` more bytes upstream."""
        with self._lock:
            self._cut_after = size
            for connection in self._connections:
                connection.forwarded_bytes = 0

    def drop_traffic(self, *directions):
        """Discard all traffic in `directions`, by default in both. Neither side is notified."""
        with self._lock:
            self._dropped_directions = set(directions or self.forwarded_bytes)
            for connection in self._connections:
                connection.dropped_directions |= self._dropped_directions

    def drop_downstream(self):
        """Discard downstream traffic, so that transfers arrive and their confirmations do not."""
        self.drop_traffic("downstream")

    def close_client_side(self):
        """Close the open connections on the client's side only, so that they are half-open at the target."""
        with self._lock:
            for connection in self._connections:
                connection.dropped_directions |= {"upstream", "downstream"}
                _shut_down(connection.client_socket)

    def limit_rate(self, rate):
        """Limit each direction of each connection to `rate` bytes per second."""
        self._rate = rate

    def clear_faults(self):
        """Clear every fault, and close the connections that have lost bytes."""
        with self._lock:
            self._cut_after = self._rate = math.inf
            self._dropped_directions = set()
            for connection in [candidate for candidate in self._connections if candidate.dropped_directions]:
                connection.abort()
                self._connections.remove(connection)
            if self._listener is None:
                self._listener = socket.create_server(split_address(self.address), backlog=1024)
                _start_thread(self._accept, self._listener)

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                _start_thread(self._serve, listener.accept()[0], listener)

    def _serve(self, client_socket, listener):
        with client_socket, suppress(OSError), socket.create_connection(self._target) as target_socket:
            connection = _Connection(client_socket, target_socket)
            for connected_socket in (client_socket, target_socket):
                connected_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                if listener is not self._listener:
                    return
                self.connection_count += 1
                connection.dropped_directions |= self._dropped_directions
                self._connections.add(connection)
            downstream_thread = _start_thread(self._forward, connection, target_socket, client_socket, "downstream")
            self._forward(connection, client_socket, target_socket, "upstream")
            downstream_thread.join()
            # Closing a connection that drops traffic would notify the side that still holds it.
            while connection.dropped_directions and connection in self._connections:
                time.sleep(0.05)
            with self._lock:
                self._connections.discard(connection)

    def _forward(self, connection, source, sink, direction):
        with suppress(OSError):
            while data := source.recv(int(min(max(self._rate / 50, 1), 1 << 16))):
                if direction in connection.dropped_directions:
                    continue
                with self._lock:
                    if direction == "upstream":
                        data = data[: int(max(min(self._cut_after - connection.forwarded_bytes, len(data)), 0))]
                        connection.forwarded_bytes += len(data)
                    self.forwarded_bytes[direction] += len(data)
                sink.sendall(data)
                if direction == "upstream" and connection.forwarded_bytes >= self._cut_after:
                    _shut_down(source)
                    break
                if self._rate < math.inf:
                    time.sleep(len(data) / self._rate)
        if direction not in connection.dropped_directions:
            _shut_down(sink, socket.SHUT_WR)


def _shut_down(connected_socket, shutdown_mode=socket.SHUT_RDWR):
    with suppress(OSError):
        connected_socket.shutdown(shutdown_mode)


def _start_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
