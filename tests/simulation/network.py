"""In-memory connections that behave as TCP does: bytes arrive in order, delayed or never, in arbitrary chunks."""

from collections import deque

from qmgr.broker.core import Broker
from qmgr_channels import wire
from qmgr_channels.connection import PeerConnection
from tests.simulation import configs
from tests.simulation.machine import Machine
from tests.simulation.scheduler import Violation

#: The start of the reason in a close frame that reports a protocol violation.
PROTOCOL_VIOLATION_PREFIX = b"it was sent "


def _decode_messages(frame):
    return wire.decode(memoryview(frame)[4:])


def _reports_protocol_violation(frame):
    # The substring test avoids decoding most frames.
    return PROTOCOL_VIOLATION_PREFIX in frame and any(
        isinstance(message, wire.Close) for message in _decode_messages(frame)
    )


def _has_transfer(frame):
    return any(isinstance(message, wire.Transfer) for message in _decode_messages(frame))


class Endpoint:
    """One machine's endpoint of a connection. See `qmgr_channels.interfaces.PeerTransport`."""

    def __init__(self, network, machine: Machine, connection: PeerConnection):
        self._network = network
        self._scheduler = network.scheduler
        self.machine = machine
        self.connection = connection
        self.peer: Endpoint | None = None
        self.is_open = True
        #: Whether sent bytes are dropped.
        self.is_dropping = False
        #: Whether it sends each frame of transfers twice, as a faulty peer might.
        self.duplicates_transfers = False
        #: The chunks in flight to the peer. None represents the close.
        self._in_flight = deque()
        self._busy_until = 0.0

    @property
    def remote(self):
        return self.peer.machine.label

    def has_deferred_input(self):
        return self.machine.has_deferred_input(self.connection.receive_data)

    def get_rejection_reason(self, node):
        return None

    def send(self, frames):
        if _reports_protocol_violation(frames[-1]) and not self.peer.duplicates_transfers:
            raise Violation(f"{self.machine.label} reports a protocol violation: {_decode_messages(frames[-1])}")
        data = b"".join(frame * 2 if self.duplicates_transfers and _has_transfer(frame) else frame for frame in frames)
        if self._scheduler.draw_boolean(0.1):
            split_offset = self._scheduler.random.randrange(1, len(data))
            self._transmit(data[:split_offset])
            data = data[split_offset:]
        self._transmit(data)

    def close(self):
        self._transmit(None)
        self._mark_closed()

    def stall(self, seconds):
        self._busy_until = max(self._busy_until, self._scheduler.now) + seconds

    def start_dropping(self):
        """Drop the bytes in flight from a random offset, and all bytes sent later."""
        self.is_dropping, random = True, self._scheduler.random
        kept_count = random.randint(0, len(self._in_flight))
        while len(self._in_flight) > kept_count:
            self._in_flight.pop()
        if kept_count and (last_chunk := self._in_flight[-1]):
            self._in_flight[-1] = last_chunk[: random.randint(1, len(last_chunk))]

    def reset(self):
        if self.is_open:
            self._mark_closed()
            self.machine.submit_input(self.connection.handle_disconnect, "the connection was reset")

    def abandon(self, *, silently):
        """Close the endpoint because its process has exited. If `silently`, the peer receives no close."""
        if silently:
            self.start_dropping()
        self.close()

    def _mark_closed(self):
        self.is_open = False
        self._network.endpoints.pop(self, None)

    def _transmit(self, data):
        if self.is_open and not self.is_dropping:
            self._busy_until = max(self._busy_until, self._scheduler.now) + len(data or b"") / self._network.rate
            self._in_flight.append(data)
            self._scheduler.call_at(self._busy_until + self._network.latency, self._deliver_chunk)

    def _deliver_chunk(self):
        if not self._in_flight:
            return
        data, peer = self._in_flight.popleft(), self.peer
        if data is None:
            peer.reset()
        elif peer.is_open:
            self._scheduler.log_event(self.machine.label, "->", peer.machine.label, len(data))
            peer.machine.submit_input(peer.connection.receive_data, data)


class SimulatedNetwork:
    """Connects machines with a one-way `latency` in seconds and a `rate` in bytes per second."""

    def __init__(self, scheduler, latency, rate):
        self.scheduler = scheduler
        self.latency = latency
        self.rate = rate
        #: By address: its machine, or all instances of its node. A connection reaches any of those that has a broker.
        self.listeners: dict[str, list[Machine]] = {}
        #: The open endpoints. A dict keeps their order deterministic.
        self.endpoints: dict[Endpoint, None] = {}
        #: The machines that can neither open nor accept connections.
        self.isolated_machines = set()

    def listen(self, machine: Machine):
        self.listeners.setdefault(configs.get_address(machine.name), []).append(machine)

    def dial(self, client: Machine, connection: PeerConnection, address):
        self.scheduler.call_later(2 * self.latency, self._connect, client, client.broker, connection, address)

    def list_endpoints(self, machine: Machine) -> list[Endpoint]:
        return [endpoint for endpoint in self.endpoints if endpoint.machine is machine]

    def _connect(self, client: Machine, broker: Broker, connection: PeerConnection, address):
        if client.broker is not broker:
            return
        servers = [machine for machine in self.listeners[address] if machine.broker]
        server = self.scheduler.random.choice(servers) if len(servers) > 1 else next(iter(servers), None)
        if server is None or client in self.isolated_machines or server in self.isolated_machines:
            client.submit_input(connection.handle_disconnect, f"{address} cannot be reached")
            return
        client_endpoint, server_endpoint = (
            Endpoint(self, client, connection),
            Endpoint(self, server, server.broker.channels.initiator.accept_connection()),
        )
        client_endpoint.peer, server_endpoint.peer = server_endpoint, client_endpoint
        for endpoint in (server_endpoint, client_endpoint):
            self.endpoints[endpoint] = None
            endpoint.machine.submit_input(endpoint.connection.handle_connect, endpoint)
