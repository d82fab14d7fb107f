"""Seeded random operations of several sessions lose no message, exceed no limit and leave no resource behind."""

from itertools import count
from random import Random

import pytest

from qmgr.api.operating import ListMessages
from qmgr.api.status import Status
from qmgr.codecs.metadata import ParsedMessage
from qmgr.protocols.amqp.interfaces import UNLIMITED, Outcome, PublishStatus
from qmgr.protocols.amqp.prefetch import PrefetchLimit
from qmgr.protocols.amqp.queue_consumer import MAX_ISOLATION_TIMEOUT

QUEUES = ("ORDERS", "OTHER")
PREFETCH_COUNT = 7


class ModelClient:
    """A session that checks each delivery against the model. It is the sink of all its consumers."""

    def __init__(self, model):
        self.model, self.random = model, model.random
        self.client = model.node.connect(model.token)
        self.session = self.client.session
        self.limit = PrefetchLimit(PREFETCH_COUNT)
        self.consumers = []
        #: The body of each unsettled message.
        self.unsettled_bodies = {}
        self.is_closed = False

    def deliver_messages(self, messages):
        assert not self.is_closed
        for message in messages:
            assert message.body in self.model.pending_bodies, "it is settled, or was never committed"
            assert all(message.body not in client.unsettled_bodies.values() for client in self.model.clients)
            self.unsettled_bodies[message] = message.body
        assert len(self.unsettled_bodies) <= PREFETCH_COUNT
        if self.random.random() < 0.2:
            self.random.choice([self.settle_messages, self.change_credit, self.cancel_consumer, self.close])()

    def handle_cancellation(self, error):
        raise AssertionError(error)

    def create_message(self):
        fields = {"key": self.random.choice("ab")} if self.random.random() < 0.2 else {}
        return ParsedMessage(b"%d" % next(self.model.numbers), fields, self.random.choice([None, None, 9]))

    def publish_messages(self):
        queue = self.random.choice(QUEUES)
        for message in [self.create_message() for _ in range(self.random.randint(1, 6))]:
            self.model.pending_bodies.add(message.body)
            self.client.publisher.publish_message("", queue, message, message.body)

    def open_consumer(self):
        queue = self.random.choice(QUEUES)
        self.consumers.append(self.session.open_consumer(queue, self, name="a test", prefetch_limits=[self.limit]))
        self.consumers[-1].set_credit(UNLIMITED)

    def change_credit(self):
        if self.consumers:
            consumer = self.random.choice(self.consumers)
            consumer.set_credit(self.random.choice([0, 1, 3, UNLIMITED]))
            if self.random.random() < 0.3:
                consumer.drain_credit(lambda: None)

    def cancel_consumer(self):
        if self.consumers:
            self.consumers.pop(self.random.randrange(len(self.consumers))).cancel()

    def select_settlement(self):
        messages = [message for message in self.unsettled_bodies if self.random.random() < 0.6]
        return messages, self.random.choice([Outcome.ACCEPT, *Outcome])

    def record_settlement(self, messages, outcome):
        bodies = set(map(self.unsettled_bodies.pop, messages))
        if outcome in (Outcome.ACCEPT, Outcome.REJECT):
            self.model.pending_bodies -= bodies
        if outcome is Outcome.REJECT:
            self.model.rejected_bodies |= bodies

    def settle_messages(self):
        messages, outcome = self.select_settlement()
        self.session.settle_messages(messages, outcome, "a test")
        self.record_settlement(messages, outcome)

    def run_transaction(self):
        transaction, message, results = self.session.begin_transaction(), self.create_message(), []
        messages, outcome = self.select_settlement()
        transaction.publish_message("", self.random.choice(QUEUES), message)
        transaction.settle_messages(messages, outcome, "a test")
        if self.random.random() < 0.3:
            transaction.roll_back()
            return
        transaction.commit(results.append)
        assert results == [None]
        self.model.pending_bodies.add(message.body)
        self.record_settlement(messages, outcome)

    def close(self):
        self.session.close(is_clean=self.random.random() < 0.5)
        self.is_closed = True
        self.model.clients.remove(self)
        assert {result for _, result in self.client.results} <= {PublishStatus.STORED}


class Model:
    def __init__(self, node, seed):
        self.node, self.random, self.token, self.numbers = node, Random(seed), node.create_token(), count()
        self.clients = []
        self.pending_bodies, self.rejected_bodies = set(), set()

    def run_operation(self):
        if len(self.clients) < 3:
            self.clients.append(ModelClient(self))
        client = self.random.choice(self.clients)
        weights = {
            client.publish_messages: 3,
            client.settle_messages: 6,
            client.run_transaction: 2,
            client.open_consumer: 2,
            client.change_credit: 2,
            client.cancel_consumer: 1,
            client.close: 0.5,
            self.node.broker.run_iteration: 8,
            lambda: self.node.run_until_idle(self.random.random()): 1,
        }
        self.random.choices(list(weights), list(weights.values()))[0]()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_every_message_is_settled_once_or_remains_deliverable(node, seed):
    model = Model(node, seed)
    for _ in range(1000):
        model.run_operation()
    while model.clients:
        model.clients[0].close()
    assert not any(quota.total for quota in node.registry.quotas.values())
    client = node.connect()
    sinks = [client.consume(queue, is_auto_ack=True) for queue in QUEUES]
    node.run_until_idle(MAX_ISOLATION_TIMEOUT)
    failed_messages = [
        message
        for queue in QUEUES
        for message in node.call(ListMessages(queue, status=Status.ERROR, limit=10_000, body_bytes=100)).messages
    ]
    assert {message.body for message in failed_messages if message.reason == "a test"} == model.rejected_bodies
    poison_bodies = [message.body for message in failed_messages if message.reason != "a test"]
    assert sorted(sinks[0].bodies + sinks[1].bodies + poison_bodies) == sorted(model.pending_bodies)
