"""Single messages of different clients share a batch, and each is admitted or rejected on its own."""

import random

import pytest

import qmgr
from qmgr import config
from qmgr.api import ids
from qmgr.client.targets import TargetOptions
from qmgr.server.put_batcher import MAX_BATCHES_PER_ITERATION, PutBatcher, StoredMessage
from qmgr_channels.envelope import MAX_BATCH_COUNT, MAX_PARTS
from tests.harness.in_process import InProcessNode

CONFIG = """
[nodes.HQ]
max_message_size = "1KiB"
[nodes.HQ.queues]
ORDERS = {}
OTHER = {}
SMALL = { max_depth = 3 }
SMALL_ALIAS = { target = "SMALL" }
ALIAS = { target = "ORDERS" }

[systems]
till = { node = "HQ" }
erp = { node = "HQ", groups = ["readers"] }
crm = { node = "HQ", groups = ["readers"] }

[classes]
order = {}
price = {}
audit = {}

[[routes]]
class = "order"
source = "till"
destination = "erp"

[[routes]]
class = "price"
source = "till"
destination = "readers"
"""


class Producer:
    def __init__(self, node):
        self.node = node
        self.batcher = PutBatcher(node.broker, lambda: None)
        self.results = []

    def put(self, queue, body, *, priority=None, expiry=None, authorize=lambda: None, **fields):
        target_options = TargetOptions(queue, None, None, (), priority, expiry)
        self.batcher.add_message(target_options, body, fields, authorize, self.results.append)

    def publish(self, message_class, body):
        target_options = TargetOptions(None, message_class, "till", (), None, None)
        self.batcher.add_message(target_options, body, {}, lambda: None, self.results.append)

    def take_results(self):
        self.node.run_until_idle()
        results = self.results[:]
        self.results.clear()
        return results


@pytest.fixture
def node(tmp_path):
    node = InProcessNode(tmp_path, CONFIG)
    yield node
    node.close()


@pytest.fixture
def producer(node):
    return Producer(node)


def drain_queue(node, queue):
    client, messages = node.create_client(), []
    while received_messages := client.get(queue, 1000):
        client.ack(received_messages)
        messages += received_messages
    return messages


def get_bodies(node, queue):
    return [message.body for message in drain_queue(node, queue)]


def count_batches(results):
    return len({ids.parse_message_id(result.id)[0] for result in results if isinstance(result, StoredMessage)})


def test_messages_with_different_targets_share_one_batch_and_survive_restart(node, producer):
    producer.put("ORDERS", b"1", headers={"n": 1})
    producer.publish("order", b"2")
    producer.put("ALIAS", b"3", key="k")
    producer.publish("price", b"4")
    producer.publish("audit", b"5")
    producer.put("ORDERS", b"6", priority=9)
    results = producer.take_results()
    assert count_batches(results) == 1
    assert [result.copy_count for result in results] == [None, 1, None, 2, 0, None]
    node.restart()
    assert [(message.id, message.body, message.headers, message.key) for message in drain_queue(node, "ORDERS")] == [
        (results[5].id, b"6", {}, None),
        (results[0].id, b"1", {"n": 1}, None),
        (results[2].id, b"3", {}, "k"),
    ]
    assert [(message.body, message.message_class) for message in drain_queue(node, "erp")] == [
        (b"2", "order"),
        (b"4", "price"),
    ]
    assert get_bodies(node, "crm") == [b"4"]


def test_each_message_keeps_its_own_expiry(node, producer):
    producer.put("ORDERS", b"short", expiry=1)
    producer.put("ORDERS", b"long", expiry=60)
    producer.put("ORDERS", b"never")
    assert count_batches(producer.take_results()) == 1
    node.run_until_idle(5)
    assert get_bodies(node, "ORDERS") == [b"long", b"never"]


@pytest.mark.parametrize(
    ("queue", "body", "options", "error"),
    [
        ("MISSING", b"", {}, qmgr.UnknownQueue),
        ("QMGR.RECEIPTS", b"", {}, qmgr.Forbidden),
        ("ORDERS", bytes(1025), {}, qmgr.TooLarge),
        ("ORDERS", b"", {"key": ""}, qmgr.BadRequest),
        ("ORDERS", b"", {"priority": 10}, qmgr.BadRequest),
        ("ORDERS", b"", {"expiry": -1}, qmgr.BadRequest),
        ("ORDERS", b"", {"headers": {"h": object()}}, qmgr.BadRequest),
    ],
    ids=["unknown", "reserved", "size", "key", "priority", "expiry", "headers"],
)
def test_invalid_message_fails_alone(node, producer, queue, body, options, error):
    producer.put("ORDERS", b"1")
    producer.put(queue, body, **options)
    producer.put("ORDERS", b"2")
    first_result, rejection, last_result = producer.take_results()
    assert isinstance(rejection, error)
    assert (type(first_result), type(last_result)) == (StoredMessage, StoredMessage)
    assert get_bodies(node, "ORDERS") == [b"1", b"2"]


def test_queue_that_fills_accepts_the_earliest_messages_in_order(node, producer):
    for number in range(6):
        producer.put("SMALL_ALIAS" if number % 2 else "SMALL", b"%d" % number)
        producer.put("OTHER", b"%d" % number)
    results = producer.take_results()
    assert [type(result) for result in results[::2]] == [StoredMessage] * 3 + [qmgr.QueueFull] * 3
    assert get_bodies(node, "SMALL") == [b"0", b"1", b"2"]
    assert [message.id for message in drain_queue(node, "OTHER")] == [result.id for result in results[1::2]]


def test_dedupe_keys_apply_within_a_batch(node, producer):
    producer.put("ORDERS", b"1", dedupe_key="a")
    producer.put("ALIAS", b"1", dedupe_key="a")
    producer.put("ORDERS", b"other body", dedupe_key="a")
    producer.put("OTHER", b"2", dedupe_key="a")
    first_result, duplicate, conflict, other_queue_result = producer.take_results()
    assert (first_result.is_duplicate, other_queue_result.is_duplicate) == (False, False)
    assert duplicate == StoredMessage(first_result.id, True, None)
    assert isinstance(conflict, qmgr.DedupeConflict) and conflict.original_id == first_result.id
    assert (get_bodies(node, "ORDERS"), get_bodies(node, "OTHER")) == ([b"1"], [b"2"])


def test_message_is_authorized_again_only_after_a_config_change(node, producer):
    def forbid_put():
        raise qmgr.Forbidden("The alias now leads to another queue.")

    producer.put("ALIAS", b"1", authorize=forbid_put)
    producer.put("ORDERS", b"2")
    text = CONFIG.replace('target = "ORDERS"', 'target = "OTHER"')
    node.broker.apply_config(config.parse_network(text, node.network.path))
    producer.put("ALIAS", b"3", authorize=forbid_put)
    assert [type(result) for result in producer.take_results()] == [qmgr.Forbidden, StoredMessage, StoredMessage]
    assert (get_bodies(node, "ORDERS"), get_bodies(node, "OTHER")) == ([b"2"], [b"3"])


def test_batches_respect_the_limits_on_messages_and_targets(node, producer):
    expected = [b"%d" % number for number in range(MAX_BATCH_COUNT + 1)]
    for body in expected:
        producer.put("ORDERS", body)
    assert count_batches(producer.take_results()) == 2
    assert get_bodies(node, "ORDERS") == expected
    targets = [(queue, priority) for queue in ("ORDERS", "ORDERS@HQ", "ALIAS", "OTHER") for priority in range(10)]
    for queue, priority in targets[: MAX_PARTS + 1]:
        producer.put(queue, b"", priority=priority)
    results = producer.take_results()
    assert {type(result) for result in results} == {StoredMessage}
    assert count_batches(results) == 2


def test_many_rejections_are_spread_over_iterations(node, producer):
    for _ in range(3 * MAX_BATCHES_PER_ITERATION):
        producer.put("MISSING", b"")
    node.broker.run_iteration()
    assert 0 < len(producer.results) <= MAX_BATCHES_PER_ITERATION
    assert [type(result) for result in producer.take_results()] == [qmgr.UnknownQueue] * 3 * MAX_BATCHES_PER_ITERATION


@pytest.mark.parametrize("seed", range(3))
def test_results_equal_those_of_separate_puts(tmp_path, seed):
    def run_puts(directory, *, is_batched):
        node, generator, results = InProcessNode(directory, CONFIG), random.Random(seed), []
        producer = Producer(node)
        for _ in range(40):
            queue = generator.choice(["ORDERS", "ALIAS", "OTHER", "SMALL", "SMALL_ALIAS", "MISSING"])
            key = generator.choice([None, "a", "b", "c"])
            producer.put(queue, generator.choice([b"x", b"y"]), priority=generator.choice([4, 5]), dedupe_key=key)
            if not is_batched:
                results += producer.take_results()
        results += producer.take_results()
        message_ids = [getattr(result, "id", None) for result in results]
        stored_indexes = [
            [message_ids.index(message.id) for message in drain_queue(node, queue)]
            for queue in ("ORDERS", "OTHER", "SMALL")
        ]
        node.close()
        return [type(result) for result in results], [message_ids.index(value) for value in message_ids], stored_indexes

    assert run_puts(tmp_path / "batched", is_batched=True) == run_puts(tmp_path / "separate", is_batched=False)
