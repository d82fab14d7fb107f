"""A node's broker with no sockets, on a clock that only the test advances."""

from pathlib import Path
from random import Random

from qmgr import config
from qmgr.broker.session import Call, Session
from qmgr.client.operations import Operations
from qmgr.errors import QmgrError
from qmgr.store.environment import Environment
from tests.harness.brokers import create_broker


class InProcessNode:
    def __init__(self, directory, text):
        self.network = config.parse_network(text, Path(directory) / "qmgr.toml")
        self.now = 1000.0
        self._environment = Environment(lambda: self.now, lambda: 1.8e9 + self.now, Random(0))
        self._start()

    def _start(self):
        self.broker = create_broker(self.network, "HQ", self._environment, lambda *_: None)
        self.broker.apply_config(self.network)

    def restart(self):
        """Restart as after a crash: sessions and leases are lost, and no client is notified."""
        self.close()
        self._start()

    def close(self):
        self.broker.store.close()

    def run_until_idle(self, seconds=0):
        self.now += seconds
        while self.broker.run_iteration() <= self.now:
            pass

    def create_client(self):
        return _BlockingClient(_Client(self))


class _Client(Operations):
    max_message_size = 1 << 20

    def __init__(self, node):
        self.node = node
        self.session = Session("a test")

    async def send_request(self, exchange):
        replies = []
        self.node.broker.handle_request(exchange.request, Call(self.session, replies.append))
        self.node.run_until_idle()
        (reply,) = replies
        if isinstance(reply, QmgrError):
            raise reply
        return reply


class _BlockingClient:
    def __init__(self, client):
        self._client = client
        self.session = client.session

    def __getattr__(self, name):
        def call(*arguments, **options):
            try:
                getattr(self._client, name)(*arguments, **options).send(None)
            except StopIteration as stop:
                return stop.value

        return call
