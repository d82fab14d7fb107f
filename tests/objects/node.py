"""An in-process node whose clients declare objects and publish to exchanges, as the gateway does for AMQP clients."""

import shutil
from dataclasses import dataclass
from datetime import UTC, datetime

from qmgr import config
from qmgr.api.objects import Bind, DeclareExchange, DeclareQueue, ExchangeType, ListObjects
from qmgr.api.operating import GetStatus, ListMessages, ListQueues
from qmgr.api.tokens import Scope, TokenInfo
from qmgr.broker.session import Call
from qmgr.client.prepared import prepare_messages
from qmgr.maintenance.verify import verify_directory
from tests.harness.in_process import InProcessNode

CONFIG_TEXT = """insecure = true
routes = [
    { class = "sale", source = "till", destination = "erp" },
    { class = "sale", source = "till", destination = "crm" },
    { class = "note", source = "till", destination = "erp" },
]
classes = { sale = {}, note = {}, unrouted = {} }
systems = { erp = { node = "HQ" }, crm = { node = "HQ" }, till = { node = "HQ" }, web = { node = "HQ" } }
[nodes.SHOP]
queues = { PRICES = {} }
[nodes.HQ]
address = "127.0.0.1:1"
[nodes.HQ.queues]
ORDERS = {}
PRIVATE = {}
TO_SHOP = { target = "PRICES@SHOP" }
"""


@dataclass
class PublishedMessage:
    headers: dict
    client_id: str | None

    def get_headers(self):
        return self.headers

    def get_selector_variables(self):
        return self.headers


class ObjectClient:
    """Has the methods of the Python client, and those of an AMQP channel."""

    def __init__(self, node, token):
        self._node = node
        self._api = node.create_client()
        self.session = self._api.session
        self.session.token, self.session.allows_routed_targets = token, True

    def __getattr__(self, name):
        return getattr(self._api, name)

    def submit_request(self, request):
        """Pass `request` to the broker without running an iteration, and return the list that receives its reply."""
        replies = []
        self._node.broker.handle_request(request, Call(self.session, replies.append))
        return replies

    def declare_queue(self, name="", arguments=None, **flags):
        return self.call(DeclareQueue(name, arguments=arguments or {}, **flags)).name

    def declare_exchange(self, name, exchange_type="direct", **settings):
        self.call(DeclareExchange(name, ExchangeType(exchange_type), **settings))

    def bind(self, source, destination, routing_key="", arguments=None, **flags):
        self.call(Bind(source, destination, routing_key, arguments or {}, **flags))

    def publish_to(self, exchange, routing_key, *bodies, priority=None, client_id=None, **fields):
        """Return the ids of the messages, or None if they are unroutable."""
        message = PublishedMessage(fields.get("headers", {}), client_id)
        target = self._node.broker.objects.router.route_message(self.session, exchange, routing_key, message)
        return target and self.send(prepare_messages(target._replace(priority=priority), bodies, fields, 1 << 20))

    def drain_messages(self, queue):
        messages = []
        while batch := self.get(queue, max_count=10_000):
            self.ack(batch)
            messages += batch
        return messages

    def drain_bodies(self, queue):
        return [message.body for message in self.drain_messages(queue)]

    def count_ready(self, queue):
        return self.call(DeclareQueue(queue, passive=True)).message_count

    def add_consumer(self, queue, on_deleted=lambda: None, **flags):
        return self._node.broker.objects.add_consumer(queue, self.session, on_deleted, **flags)

    def disconnect(self):
        self._node.broker.end_session(self.session)
        self._node.run_until_idle()


class ObjectNode(InProcessNode):
    def __init__(self, directory, text=CONFIG_TEXT):
        self.tokens = {}
        super().__init__(directory, text)

    def _start(self):
        super()._start()
        self.broker.objects.apply_tokens(self.tokens.values())
        self.operator = ObjectClient(self, None)
        self.run_until_idle()

    def start(self):
        """Start the node again after `close`."""
        self._start()

    def copy_store(self, directory):
        return shutil.copytree(self.network.nodes["HQ"].data, directory)

    def connect(self, name="app", system="erp", declare=("*",), put=(), get=()):
        """Return a client of the token `name`, which is created if it does not exist."""
        if name not in self.tokens:
            scope = Scope.SYSTEM if system else Scope.OPERATE
            self.tokens[name] = TokenInfo(name, scope, system, datetime.now(UTC), put, get, declare)
            self.broker.objects.apply_tokens(self.tokens.values())
        return ObjectClient(self, self.tokens[name])

    def revoke_token(self, name):
        del self.tokens[name]
        self.broker.objects.apply_tokens(self.tokens.values())

    def reconfigure(self, text):
        self.network = config.parse_network(text, self.network.path)
        self.broker.apply_config(self.network)
        self.run_until_idle()

    def list_objects(self):
        return self.operator.call(ListObjects())

    def list_declared_names(self):
        return [queue.name for queue in self.list_objects().queues]

    def get_queue_info(self, name):
        return next((queue for queue in self.operator.call(ListQueues()) if queue.name == name), None)

    def list_ready_sizes(self, queue):
        messages = self.operator.call(ListMessages(queue)).messages
        return [message.size for message in messages if message.status != "processing"]

    def list_problems(self):
        return [f"{problem.subject}: {problem.text}" for problem in self.operator.call(GetStatus()).problems]

    def trace_copies(self, message_id):
        """Return the status and the reason of each copy of a message, by destination."""
        copies = self.operator.trace(message_id)[0].copies
        return {copy.destination: (str(copy.status), copy.reason) for copy in copies}

    def verify_store(self):
        self.broker.write_checkpoint()
        self.close()
        assert verify_directory(self.network.nodes["HQ"].data).findings == []
        self._start()
