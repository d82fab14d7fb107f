"""A client that exchanges frames with an in-process node. It uses pamqp's codec, which the node does not."""

from dataclasses import dataclass

from pamqp import frame
from pamqp.body import ContentBody
from pamqp.commands import Basic, Channel, Connection, Queue
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

from qmgr.protocols.amqp091.endpoint import create_endpoint
from qmgr.protocols.amqp091.frames import PROTOCOL_HEADER
from qmgr.server.connection_info import ConnectionInfo
from tests.harness.gateway import RecordingTransport

NETWORK = """
insecure = true
[nodes.HQ]
max_message_size = "1MiB"
[nodes.HQ.queues.ORDERS]
[nodes.HQ.queues.INVOICES]
[nodes.HQ.queues.SMALL]
max_depth = 2
"""
CAPABILITIES = {"connection.blocked": True, "consumer_cancel_notify": True}
_CONTENT_METHODS = (Basic.Deliver, Basic.GetOk, Basic.Return)


@dataclass
class ContentMethod:
    """A method with its content. Other attributes are those of the method."""

    method: object
    properties: Basic.Properties = None
    body: bytes = b""

    def __getattr__(self, name):
        return getattr(self.method, name)


def encode_publish(routing_key, body, channel_number=1, *, exchange="", mandatory=False, **properties):
    """Return the frames of one message, with at most 4,000 bytes in a body frame."""
    frames = [
        Basic.Publish(exchange=exchange, routing_key=routing_key, mandatory=mandatory),
        ContentHeader(0, len(body), Basic.Properties(**properties)),
        *(ContentBody(body[offset : offset + 4000]) for offset in range(0, len(body), 4000)),
    ]
    return b"".join(frame.marshal(item, channel_number) for item in frames)


class FrameClient:
    """A connection that has sent the protocol header. Each method runs the node until it is idle."""

    def __init__(self, node, token=None):
        self.node = node
        self.token = token or node.create_token()
        self.transport = RecordingTransport()
        self.endpoint = create_endpoint(node.gateway, self.transport, ConnectionInfo("amqp091", "127.0.0.1", 50_000))
        self.heartbeat_count = self.max_frame_size = 0
        (self.start,) = self.send_data(PROTOCOL_HEADER)

    def log_in(self, **client_properties):
        """Send connection.start-ok, and return the reply."""
        response = f"\0{self.token.name}\0{self.token.token}"
        return self.call(Connection.StartOk({"capabilities": CAPABILITIES} | client_properties, response=response), 0)

    def open(self, *, frame_max=0, heartbeat=0, channel_max=0, **client_properties):
        """Complete the handshake, open channel 1 and return the client."""
        assert isinstance(self.log_in(**client_properties), Connection.Tune)
        assert self.send(Connection.TuneOk(channel_max, frame_max, heartbeat), 0) == []
        assert isinstance(self.call(Connection.Open(), 0), Connection.OpenOk)
        assert isinstance(self.call(Channel.Open()), Channel.OpenOk)
        return self

    def send_data(self, data):
        """Send `data`, and return the methods that have arrived."""
        self.endpoint.receive_data(bytes(data))
        return self.receive()

    def send(self, method, channel_number=1):
        return self.send_data(frame.marshal(method, channel_number))

    def call(self, method, channel_number=1):
        """Send `method`, and return the only reply."""
        (reply,) = self.send(method, channel_number)
        return reply

    def publish(self, routing_key, *bodies, **options):
        """Send all messages in one read, and return the methods that have arrived."""
        return self.send_data(b"".join(encode_publish(routing_key, body, **options) for body in bodies))

    def declare_queue(self, name="", **options):
        reply = self.call(Queue.Declare(queue=name, **options))
        assert isinstance(reply, Queue.DeclareOk), reply.reply_text
        return reply.queue

    def count_messages(self, queue):
        return self.call(Queue.Declare(queue=queue, passive=True)).message_count

    def consume(self, queue, channel_number=1, **options):
        """Start a consumer, and return its first deliveries."""
        reply, *deliveries = self.send(Basic.Consume(queue=queue, **options), channel_number)
        assert isinstance(reply, Basic.ConsumeOk), reply.reply_text
        return deliveries

    def disconnect(self):
        self.endpoint.handle_disconnect("the peer closed the connection")
        self.node.run_until_idle()

    def receive(self, seconds=0):
        """Advance the node's clock by `seconds`, and return the methods that have arrived."""
        self.node.run_until_idle(seconds)
        data, methods = self.transport.data, []
        while data:
            frame_size = int.from_bytes(data[3:7]) + 8
            _, _, item = frame.unmarshal(bytes(data[:frame_size]))
            del data[:frame_size]
            self.max_frame_size = max(self.max_frame_size, frame_size)
            if isinstance(item, Heartbeat):
                self.heartbeat_count += 1
            elif isinstance(item, ContentHeader):
                methods[-1].properties = item.properties
            elif isinstance(item, ContentBody):
                methods[-1].body += item.value
            else:
                methods.append(ContentMethod(item) if isinstance(item, _CONTENT_METHODS) else item)
        return methods


def list_bodies(deliveries):
    return [delivery.body for delivery in deliveries]


def list_names(methods):
    return [method.name for method in methods]


def assert_closed(methods, close_class, reply_code, text=""):
    """Assert that `methods` is one close of a channel or connection with `reply_code`, and `text` in its reply."""
    (close,) = methods
    assert (type(close), close.reply_code) == (close_class, reply_code), close.reply_text
    assert text in close.reply_text
