"""A client that exchanges single AMQP 1.0 frames with an endpoint of an in-process node."""

from itertools import count
from typing import NamedTuple

from qmgr.codecs.amqp10_message import parse_message
from qmgr.codecs.amqp10_types import decode_value, encode_value
from qmgr.codecs.values import Described
from qmgr.protocols.amqp10.composites import decode_composite
from qmgr.protocols.amqp10.endpoint import create_endpoint
from qmgr.protocols.amqp10.frames import (
    AMQP_HEADER,
    PROTOCOL_HEADER,
    SASL_FRAME,
    SASL_HEADER,
    FrameReader,
    encode_frame,
)
from qmgr.protocols.amqp10.performatives import (
    MAX_UINT,
    PERFORMATIVE,
    RECEIVER,
    SASL_FRAME_BODY,
    SENDER,
    Attach,
    Begin,
    Coordinator,
    Declare,
    Detach,
    Discharge,
    Disposition,
    Flow,
    Open,
    SaslInit,
    SaslOutcome,
    Source,
    Target,
    Transfer,
)
from qmgr.server.connection_info import ConnectionInfo
from tests.harness.gateway import RecordingTransport

NETWORK = """
[nodes.HQ]
max_message_size = "100KB"
[nodes.HQ.queues.ORDERS]
[nodes.HQ.queues.INVOICES]
[nodes.HQ.queues.DEPTH_1]
max_depth = 1
[systems]
erp = { node = "HQ" }
tills = { node = "HQ" }
[classes]
price = {}
unrouted = {}
[[routes]]
class = "price"
source = "erp"
destination = "tills"
"""
LARGE_WINDOW = 1 << 20
_container_numbers = count(1)


class Delivery(NamedTuple):
    """A complete message that the client has received."""

    delivery_id: int
    handle: int
    is_settled: bool
    payload: bytes

    @property
    def body(self):
        return parse_message(self.payload).body

    @property
    def delivery_count(self):
        header = decode_value(self.payload)[0]
        return (header.descriptor == 0x70 and len(header.value) > 4 and header.value[4]) or 0


def encode_payload(body, *, to=None, subject=None, properties=None):
    """Return a message with `body` as its data section, and `properties` as its application properties."""
    sections = {0x73: [None, None, to, subject] if to or subject else None, 0x74: properties, 0x75: body}
    return b"".join(encode_value(Described(code, value)) for code, value in sections.items() if value is not None)


def encode_command(command):
    """Return a message for the transaction coordinator."""
    return b"\x00\x53\x77" + command.encode()


def encode_sasl_frame(performative):
    return encode_frame(0, performative.encode(), SASL_FRAME)


def encode_login(token):
    """Return what a client sends before its open frame."""
    sasl_init = SaslInit("PLAIN", f"\0{token.name}\0{token.token}".encode())
    return SASL_HEADER + encode_sasl_frame(sasl_init) + AMQP_HEADER


def list_bodies(deliveries):
    return [delivery.body for delivery in deliveries]


class FrameClient:
    """A connection before its handshake. Each method that sends returns the node's replies.

    A reply is a protocol header, None for a heartbeat, a `Delivery`, or any other performative.
    """

    def __init__(self, node):
        self.node = node
        self.transport = RecordingTransport()
        self.endpoint = create_endpoint(node.gateway, self.transport, ConnectionInfo("amqp10", "127.0.0.1", 50_000))
        self._reader = FrameReader(MAX_UINT)
        self._partial_payloads = {}
        self._handles = count()
        self.next_delivery_id = 0
        #: The size of each transfer frame that has been received.
        self.transfer_sizes = []
        self.delivery_counts = {}

    def send_bytes(self, data):
        self.endpoint.receive_data(data)
        return self.read_replies()

    def send(self, *performatives, channel=0):
        return self.send_bytes(b"".join(encode_frame(channel, item.encode()) for item in performatives))

    def read_replies(self, seconds=0):
        """Run the node for `seconds` of its clock, and return what it has sent since the last call."""
        self.node.run_until_idle(seconds)
        data, replies = bytes(self.transport.data), []
        self.transport.data.clear()
        for frame_type, _, body in self._reader.feed(data):
            if frame_type == PROTOCOL_HEADER or not body:
                replies.append(body or None)
                continue
            frame, offset = decode_composite(body, 0, SASL_FRAME_BODY if frame_type == SASL_FRAME else PERFORMATIVE)
            self._reader.expects_protocol_header = isinstance(frame, SaslOutcome)
            if not isinstance(frame, Transfer):
                replies.append(frame)
                continue
            self.transfer_sizes.append(8 + len(body))
            payload = self._partial_payloads.pop(frame.delivery_id, b"") + body[offset:]
            if frame.more:
                self._partial_payloads[frame.delivery_id] = payload
            else:
                self.delivery_counts[frame.handle] = self.delivery_counts.get(frame.handle, 0) + 1
                replies.append(Delivery(frame.delivery_id, frame.handle, frame.settled, payload))
        return replies

    def open_connection(self, token, container_id=None, **fields):
        """Authenticate, and return the replies to an open frame with `fields`."""
        self.send_bytes(encode_login(token))
        return self.send(Open(container_id or f"container{next(_container_numbers)}", **fields))

    def begin_session(self, channel=0, window=LARGE_WINDOW):
        return self.send(Begin(next_outgoing_id=0, incoming_window=window, outgoing_window=0), channel=channel)

    def attach(self, role, name=None, **fields):
        """Return a new handle, and the replies to an attach frame with `fields`."""
        handle = next(self._handles)
        return handle, self.send(Attach(name or f"link{handle}", handle, role, **fields))

    def open_sender(self, target):
        """Attach a sender to `target`, which may be an address, and return its handle."""
        target = target if isinstance(target, Target | Coordinator) else Target(target)
        handle, replies = self.attach(SENDER, target=target, initial_delivery_count=0)
        assert list(map(type, replies)) == [Attach, Flow], replies
        return handle

    def open_receiver(self, source, **fields):
        """Attach a receiver with no credit to `source`, which may be an address, and return its handle."""
        handle, replies = self.attach(RECEIVER, source=Source(source) if isinstance(source, str) else source, **fields)
        assert list(map(type, replies)) == [Attach], replies
        return handle

    def get_attach_error(self, role, **fields):
        """Return the error with which the node refuses an attach frame with `fields`."""
        handle, (reply, detach) = self.attach(role, **fields)
        assert (reply.source, reply.target, detach.closed) == (None, None, True)
        assert self.send(Detach(handle, closed=True)) == []
        return detach.error

    def send_flow(self, handle=None, credit=None, window=LARGE_WINDOW, **fields):
        if handle is not None:
            fields.setdefault("delivery_count", self.delivery_counts.get(handle, 0))
        flow = Flow(
            next_incoming_id=len(self.transfer_sizes),
            incoming_window=window,
            next_outgoing_id=0,
            outgoing_window=0,
            handle=handle,
            link_credit=credit,
            **fields,
        )
        return self.send(flow)

    def encode_transfer(self, handle, payload, **fields):
        """Return the first frame of a new delivery."""
        transfer = Transfer(handle, self.next_delivery_id, b"tag", **{"message_format": 0} | fields)
        self.next_delivery_id = (self.next_delivery_id + 1) & MAX_UINT
        return encode_frame(0, transfer.encode() + payload)

    def publish(self, handle, *bodies, state=None, settled=None, **message_fields):
        payloads = [encode_payload(body, **message_fields) for body in bodies]
        return self.send_bytes(
            b"".join(self.encode_transfer(handle, payload, state=state, settled=settled) for payload in payloads)
        )

    def settle(self, delivery, state, settled=True):
        return self.send(Disposition(RECEIVER, delivery.delivery_id, settled=settled, state=state))

    def declare_transaction(self, coordinator):
        """Return the id of a new transaction."""
        (disposition,) = self.send_bytes(self.encode_transfer(coordinator, encode_command(Declare())))
        return disposition.state.txn_id

    def discharge_transaction(self, coordinator, transaction_id, fail=False):
        return self.send_bytes(self.encode_transfer(coordinator, encode_command(Discharge(transaction_id, fail))))


def connect(node, token=None, window=LARGE_WINDOW, **open_fields):
    """Return a client with a session on channel 0. The default token has the scope operate."""
    client = FrameClient(node)
    client.open_connection(token or node.create_token(), **open_fields)
    assert list(map(type, client.begin_session(window=window))) == [Begin]
    return client


def put_bodies(node, *bodies, queue="ORDERS", **options):
    """Put `bodies` with the Python client, and return their ids."""
    return node.create_client().put_many(queue, bodies, **options)


def take_bodies(node, queue="ORDERS"):
    """Lease the available messages of `queue` with the Python client, and return their bodies."""
    return [message.body for message in node.create_client().get(queue, 10_000)]
