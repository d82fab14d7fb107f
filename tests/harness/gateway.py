"""An in-process node with the AMQP gateway, and stand-ins for a protocol's connection."""

import itertools
from types import SimpleNamespace

from qmgr import config
from qmgr.api.messaging import Settle, Verdict
from qmgr.api.tokens import CreateToken, Scope
from qmgr.broker.session import Call, Session
from qmgr.client.message import build_settlements
from qmgr.codecs.metadata import ParsedMessage
from qmgr.errors import QmgrError
from qmgr.protocols.amqp.gateway import Gateway
from qmgr.protocols.amqp.interfaces import UNLIMITED
from qmgr.server.authentication import TokenService
from qmgr.server.client_registry import ClientRegistry
from qmgr.server.connection_info import ConnectionInfo
from qmgr.server.put_batcher import PutBatcher
from qmgr.server.quotas import QuotaMonitor
from tests.harness.in_process import InProcessNode


class GatewayNode(InProcessNode):
    """The node HQ of the network file `text`, with `gateway`, `registry` and `tokens`."""

    _token_numbers = itertools.count(1)

    def _start(self):
        super()._start()
        broker = self.broker
        self.tokens = TokenService(broker)
        self.registry = ClientRegistry(broker, QuotaMonitor(broker.log, broker.timers.now))
        broker.register_handlers(self.tokens.get_handlers() | self.registry.get_handlers())
        runtime = SimpleNamespace(
            broker=broker, put_batcher=PutBatcher(broker, lambda: None), client_registry=self.registry
        )
        self.gateway = Gateway(runtime, self.tokens)

    def call(self, request):
        """Return the reply to an operator's `request`, or raise its error."""
        replies = []
        self.broker.handle_request(request, Call(Session("a test"), replies.append))
        self.run_until_idle()
        return unwrap_result(replies)

    def reload(self, text):
        """Apply the network file `text`, and run no loop iteration."""
        self.network = config.parse_network(text, self.network.path)
        self.broker.apply_config(self.network)

    def create_token(self, scope=Scope.OPERATE, *, name=None, **fields):
        """Return a `NewToken`, whose `name` and `token` are the AMQP user name and password."""
        return self.call(CreateToken(name or f"token{next(self._token_numbers)}", scope, **fields))

    def connect(self, token=None):
        """Return a `GatewayClient` for `token`, or for a new token with the scope operate."""
        return GatewayClient(self, token or self.create_token())


def create_bodies(count):
    return [b"%d" % number for number in range(count)]


def list_bodies(node, queue):
    """Return the bodies of the messages that a consumer of `queue` could get now, and leave them in the queue."""
    client, messages = node.create_client(), []
    while new_messages := client.get(queue, 10_000):
        messages += new_messages
    client.call(Settle(build_settlements(messages, Verdict.RELEASE)))
    return [message.body for message in messages]


def unwrap_result(results):
    """Return the only item of `results`, or raise it if it is an error."""
    (result,) = results
    if isinstance(result, QmgrError):
        raise result
    return result


class RecordingTransport:
    """Collects the released output in `data`. While `is_stalled`, the output counts as unsent."""

    def __init__(self):
        self.data = bytearray()
        self.is_closed = self.is_stalled = False
        self.unsent_bytes = 0
        self._writable_callback = None

    def send(self, frames):
        for frame in frames:
            self.data += frame
            self.unsent_bytes += self.is_stalled * len(frame)

    def close(self):
        self.is_closed = True

    def has_deferred_input(self):
        return False

    def call_when_writable(self, max_unsent_bytes, callback):
        self._writable_callback = callback

    def resume_reading(self):
        self.is_stalled, self.unsent_bytes = False, 0
        callback, self._writable_callback = self._writable_callback, None
        if callback:
            callback()


class RecordingSink:
    """A consumer's sink. `bodies` has a copy of each body, since a message loses its own after the delivery."""

    def __init__(self, output):
        self._output = output
        self.consumer = self.error = None
        self.messages, self.bodies = [], []

    def deliver_messages(self, messages):
        self.messages += messages
        self.bodies += [message.body for message in messages]
        self._output.write(bytearray(b"".join(message.body for message in messages)))

    def handle_cancellation(self, error):
        self.error = error

    def take_messages(self):
        """Return the messages since the last call, and clear `bodies`."""
        messages, self.messages, self.bodies = self.messages, [], []
        return messages


class GatewayClient:
    """Uses a gateway session as a protocol would."""

    def __init__(self, node, token):
        self.node = node
        self.transport = RecordingTransport()
        self.output = node.gateway.create_output_buffer(self.transport)
        self.close_cause = None
        self.blocked_reasons = []
        #: The tag and the result of each publish, in the order of the results.
        self.results = []
        identity = node.gateway.authenticate(token.name, token.token.encode())
        info = ConnectionInfo("amqp091", "127.0.0.1", 50_000)
        self.session = node.gateway.open_session(identity, info, self.transport, self)
        self.publisher = self.session.create_publisher(
            lambda tags, result: self.results.extend((tag, result) for tag in tags)
        )

    def close_connection(self, cause, reason):
        self.close_cause = cause

    def set_blocked(self, reason):
        self.blocked_reasons.append(reason)

    def send_keepalive(self):
        return

    def publish(self, routing_key, *bodies, exchange="", priority=None, ttl=None, **fields):
        """Publish each body with itself as its tag. It runs loop iterations only while the session is waiting."""
        for body in bodies:
            self.publisher.publish_message(exchange, routing_key, ParsedMessage(body, fields, priority, ttl), body)
            while self.session.is_waiting:
                self.node.broker.run_iteration()

    def call(self, request):
        results = []
        self.session.call_handler(request, results.append)
        self.node.run_until_idle()
        return unwrap_result(results)

    def consume(self, queue, credit=UNLIMITED, **options):
        """Open a consumer, run the node until it is idle, and return the `RecordingSink`."""
        sink = RecordingSink(self.output)
        sink.consumer = self.session.open_consumer(queue, sink, name="a test", **options)
        sink.consumer.set_credit(credit)
        self.node.run_until_idle()
        return sink

    def settle(self, messages, outcome, reason=None):
        self.session.settle_messages(messages, outcome, reason)
        self.node.run_until_idle()

    def commit(self, transaction):
        results = []
        transaction.commit(results.append)
        self.node.run_until_idle()
        unwrap_result(results)

    def close(self, *, is_clean=True):
        self.session.close(is_clean=is_clean)
        self.node.run_until_idle()
