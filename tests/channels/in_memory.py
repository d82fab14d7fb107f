"""Real channels between in-memory nodes: lists as stores, deques as sockets, and a simulated clock."""

from collections import defaultdict, deque
from itertools import count
from random import Random

from xxhash import xxh3_64_digest

from qmgr_channels import wire
from qmgr_channels.context import ChannelContext
from qmgr_channels.envelope import START_POSITION, Envelope, Position, SubqueueKey, TransferHeader
from qmgr_channels.initiator import Initiator
from qmgr_channels.output_buffer import OutputBuffers
from qmgr_channels.spec import ChannelSettings, ChannelSpec, ChannelType
from qmgr_channels.timers import Timers

#: The sending type, the receiving type, and whether the sending end dials.
TYPE_PAIRS = {
    "sender-receiver": (ChannelType.SENDER, ChannelType.RECEIVER, True),
    "server-receiver": (ChannelType.SERVER, ChannelType.RECEIVER, True),
    "server-requester": (ChannelType.SERVER, ChannelType.REQUESTER, False),
    "sender-requester": (ChannelType.SENDER, ChannelType.REQUESTER, True),
}


class MemoryOutbound:
    """Implements `Outbound`, with one message in each entry."""

    def __init__(self):
        self.bodies_by_key = defaultdict(list)
        self.unsupported_subqueues = {}
        self._confirmed_counts = {}
        self._appended_keys = set()

    def append(self, key, body):
        self.bodies_by_key[key].append(body)
        self._appended_keys.add(key)

    def has_work(self):
        return any(len(bodies) > self._confirmed_counts.get(key, 0) for key, bodies in self.bodies_by_key.items())

    def has_sent_messages(self):
        return bool(self.bodies_by_key)

    def find_lost_commits(self, timeline):
        return []

    def resume_subqueues(self, resume: wire.Resume, max_message_size, *, accepts_mixed_batches, features):
        reported_positions = {report.subqueue_key: report.position for report in resume.subqueues}
        positions = dict.fromkeys(self.bodies_by_key, START_POSITION) | reported_positions
        self._confirmed_counts = {key: position.seq for key, position in positions.items()}
        return positions

    def take_appended_keys(self):
        keys, self._appended_keys = self._appended_keys, set()
        return sorted(keys, key=repr)

    def read_transfers(self, key, position, size_limit, max_entry_size, max_count):
        transfers = []
        while size_limit > 0 and len(transfers) < max_count:
            header = self.find_next_header(key, position.seq)
            if header is None or header.envelope.size > max_entry_size:
                break
            data, checksum = self.read_chunk(key, header, 0, max_entry_size)
            transfers.append(wire.Transfer(key, position, header, 0, checksum, data))
            position, size_limit = header.end, size_limit - len(data)
        return transfers

    def find_next_header(self, key, after_seq, *, will_start=False):
        bodies = self.bodies_by_key[key]
        if after_seq >= len(bodies):
            return None
        envelope = Envelope(bytes(16), 1, "origin", bytes(8), 1, len(bodies[after_seq]) - 1)
        return TransferHeader(envelope, Position(after_seq + 1, after_seq + 1))

    def read_chunk(self, key, header: TransferHeader, offset, size):
        data = memoryview(self.bodies_by_key[key][header.end.seq - 1])[offset : offset + size]
        return data, xxh3_64_digest(data)

    def confirm_position(self, key, position, commit, *, final):
        self._confirmed_counts[key] = position.seq

    def handle_disconnect(self):
        pass


class MemoryInbound:
    """Implements `Inbound`. It rejects the transfers for each queue that is named in `full_queues`."""

    def __init__(self):
        self.bodies_by_key = defaultdict(list)
        #: Every body, in the order of arrival.
        self.received_bodies = []
        self.full_queues = set()
        self._partial_bodies = {}

    def check_lost_commits(self, lost_commits):
        pass

    def create_resume(self):
        return wire.Resume(wire.Timeline(1, [(1, 1)]), [self.create_report(key) for key in list(self.bodies_by_key)])

    def create_report(self, key):
        position = self.get_position(key)
        partial_body = self._partial_bodies.get(key, b"")
        return wire.SubqueueReport(key, position, None, position.seq + 1 if partial_body else 0, len(partial_body))

    def get_position(self, key):
        message_count = len(self.bodies_by_key[key])
        return Position(message_count, message_count)

    def get_rejection_reason(self, key, header):
        return f"{key.queue} is full" if key.queue in self.full_queues else None

    def accept_transfers(self, transfers: list[wire.Transfer]):
        rejection = self.get_rejection_reason(transfers[0].subqueue_key, transfers[0].header)
        if rejection:
            return 0, rejection
        for transfer in transfers:
            self._store_transfer(transfer)
        return len(transfers), None

    def _store_transfer(self, transfer):
        body = self._partial_bodies.pop(transfer.subqueue_key, b"")
        assert transfer.offset == len(body)
        body += transfer.data
        if len(body) < transfer.header.envelope.size:
            self._partial_bodies[transfer.subqueue_key] = body
        else:
            self.bodies_by_key[transfer.subqueue_key].append(body)
            self.received_bodies.append(body)

    def set_position(self, key, position):
        raise AssertionError(f"unexpected seek to {position}: these queues never skip an entry")

    def get_commit_number(self):
        return 1


class MemoryTransport:
    """Implements `PeerTransport`: one direction of a connection, with the network's latency and bandwidth."""

    remote = "memory"

    def __init__(self, network, remote_connection):
        self._network = network
        self.remote_connection = remote_connection
        self._busy_until = 0.0
        #: Each frame with its arrival time. None stands for the close.
        self.frames_in_flight = deque()
        self.drops_frames = False
        network.transports.append(self)

    def has_deferred_input(self):
        return False

    def get_rejection_reason(self, node):
        return None

    def send(self, frames):
        network = self._network
        for frame in frames:
            network.frames_sent += 1
            network.bytes_sent += len(frame)
            self._busy_until = max(self._busy_until, network.now) + len(frame) / network.bandwidth
            self.frames_in_flight.append((self._busy_until + network.latency, bytes(frame)))

    def close(self):
        self.frames_in_flight.append((max(self._busy_until, self._network.now) + self._network.latency, None))

    def reset_connection(self):
        self.frames_in_flight.clear()
        self.remote_connection.handle_disconnect("the connection broke")

    def deliver_due_frames(self):
        while self.frames_in_flight and self.frames_in_flight[0][0] <= self._network.now:
            _, data = self.frames_in_flight.popleft()
            if self.drops_frames:
                continue
            if data:
                self.remote_connection.receive_data(data)
            else:
                self.remote_connection.handle_disconnect("the other side closed the connection")


class MemoryNode:
    """Implements `Host`. A node's name is also its address."""

    def __init__(self, network, name):
        self._network = network
        self.name = name
        self.outbounds = defaultdict(MemoryOutbound)
        self.inbounds = defaultdict(MemoryInbound)
        self.specs = {}
        self.stored_stops = {}
        self.slot_limit = 1000
        self.rejection_texts = []
        self.restart_process()

    def restart_process(self):
        """Discard the channels, and keep the queues."""
        timers = Timers(lambda: self._network.now)
        self.context = ChannelContext(
            self.name, next(self._network.process_ids), self, timers, OutputBuffers(), Random(1), 1 << 27
        )
        self.initiator = Initiator(self.context)

    def apply_specs(self):
        self.initiator.configure_channels(dict(self.specs), self.stored_stops, self.slot_limit)

    def get_outbound(self, peer):
        return self.outbounds[peer]

    def get_inbound(self, peer):
        return self.inbounds[peer]

    def dial_peer(self, connection, peer, address):
        self._network.pending_dials.append((self._network.now + 2 * self._network.latency, connection, address))

    def record_transition(self, channel, transition):
        assert transition.reason

    def record_bind(self, channel, bind):
        pass

    def record_stopped_bind(self, channel, bind):
        pass

    def record_disconnect(self, channel, reason, *, is_idle_close):
        pass

    def list_stops(self, peer):
        return []

    def accept_peer_stops(self, peer, notices):
        pass

    def get_confirmed_time(self):
        return None

    def record_rejection(self, client, reason):
        self.rejection_texts.append(reason)

    def put(self, peer, body, queue="Q", priority=4):
        self.outbounds[peer].append(SubqueueKey(queue, peer, priority), body)
        self.initiator.wake_sender(peer)

    def run_iteration(self):
        self.context.timers.run_due_timers()
        self.initiator.run_pending_tasks()
        self.context.output_buffers.release(self.context.output_buffers.seal())


class MemoryNetwork:
    """Nodes, which are created on first use, and their connections. `bandwidth` is in bytes a second."""

    def __init__(self, latency=0.01, bandwidth=1e9):
        self.now = 0.0
        self.latency = latency
        self.bandwidth = bandwidth
        self.process_ids = count(1)
        self.nodes = {}
        self.transports = []
        self.pending_dials = deque()
        self.refusing_addresses = set()
        self.unresponsive_addresses = set()
        #: These accept a connection, and then send nothing.
        self.frozen_addresses = set()
        #: The node at each address that is not a node's name.
        self.node_names = {}
        self.bytes_sent = self.frames_sent = 0

    def __getitem__(self, name) -> MemoryNode:
        if name not in self.nodes:
            self.nodes[name] = MemoryNode(self, name)
        return self.nodes[name]

    def define_channel(self, origin, destination, pair="sender-receiver", **settings):
        """Define a channel on both nodes, and return its sending and receiving ends."""
        sending_type, receiving_type, sender_dials = TYPE_PAIRS[pair]
        name = f"{origin}.TO.{destination}"
        for node, channel_type, peer, dials in (
            (origin, sending_type, destination, sender_dials),
            (destination, receiving_type, origin, receiving_type is ChannelType.REQUESTER),
        ):
            self[node].specs[name] = ChannelSpec(
                name=name,
                type=channel_type,
                peer=peer,
                addresses=(peer,) if dials else (),
                is_required=channel_type is ChannelType.REQUESTER,
                settings=ChannelSettings(**settings),
            )
            self[node].apply_specs()
        return self[origin].initiator.channels[name], self[destination].initiator.channels[name]

    def reset_connections(self):
        """End every connection, and report that to both of its ends."""
        transports, self.transports = self.transports, []
        for transport in transports:
            transport.reset_connection()
            transport.drops_frames = True

    def drop_frames(self):
        """Make every existing connection discard its frames, with no error."""
        for transport in self.transports:
            transport.drops_frames = True

    def advance_time(self, seconds, stop_condition=lambda: False):
        """Run for `seconds` of simulated time. Returns whether `stop_condition` ended the run early."""
        deadline = self.now + seconds
        for _ in range(1_000_000):
            self._run_iteration()
            if stop_condition():
                return True
            if any(node.context.pending_tasks for node in self.nodes.values()):
                continue
            next_event_at = min(
                *(node.context.timers.next_deadline for node in self.nodes.values()),
                *(transport.frames_in_flight[0][0] for transport in self.transports if transport.frames_in_flight),
                self.pending_dials[0][0] if self.pending_dials else deadline + 1,
            )
            self.now = max(min(next_event_at, deadline), self.now)
            if next_event_at > deadline:
                return False
        raise AssertionError("the channels are in a busy loop")

    def advance_until(self, condition, timeout=600):
        """Run until `condition` is true, and return the elapsed simulated time."""
        started_at = self.now
        assert self.advance_time(timeout, condition), [
            (node.name, name, channel.state, channel.reason)
            for node in self.nodes.values()
            for name, channel in node.initiator.channels.items()
        ]
        return self.now - started_at

    def _run_iteration(self):
        while self.pending_dials and self.pending_dials[0][0] <= self.now:
            _, connection, address = self.pending_dials.popleft()
            if address in self.refusing_addresses:
                connection.handle_disconnect(f"{address} refused the connection")
            elif address not in self.unresponsive_addresses:
                accepted_connection = self[self.node_names.get(address, address)].initiator.accept_connection()
                transports = MemoryTransport(self, connection), MemoryTransport(self, accepted_connection)
                for transport in transports:
                    transport.drops_frames = address in self.frozen_addresses
                accepted_connection.handle_connect(transports[0])
                connection.handle_connect(transports[1])
        for transport in list(self.transports):
            transport.deliver_due_frames()
        for node in self.nodes.values():
            node.run_iteration()
        self.transports = [transport for transport in self.transports if not transport.remote_connection.closed]
