"""An offline peer's backlog is limited to its documented share of the store, and is reported before it reaches it."""

from contextlib import closing

import pytest

import qmgr
from qmgr.api.address import DEAD
from qmgr.api.messaging import Target
from qmgr.queues.local import WAITING_KINDS
from qmgr.queues.sizing import NO_SPACE_DELAY
from qmgr_channels.envelope import SubqueueKey
from tests.harness.in_process import InProcessNode

MAX_BYTES = 2 << 20
CONFIG = f"""insecure = true
[nodes.HQ]
address = "hq.invalid:1414"
max_bytes = {MAX_BYTES}
history = "1s"
[nodes.HQ.queues.ORDERS]
[nodes.OFFLINE]
[systems.erp]
node = "HQ"
[systems.live]
node = "HQ"
groups = ["shops"]
[systems.offline]
node = "OFFLINE"
groups = ["shops"]
[classes.price]
[[routes]]
class = "price"
source = "erp"
destination = "shops"
"""


@pytest.fixture
def node(tmp_path):
    node = InProcessNode(tmp_path, CONFIG)
    yield node
    node.close()


def publish_and_consume(client, size, **options):
    client.publish("price", bytes(size), source="erp", **options)
    client.ack(client.get("live"))


def repeat_until_rejected(action):
    """Repeat `action` until it raises `NoSpace`, and return the error's text."""
    for _ in range(50_000):
        try:
            action()
        except qmgr.NoSpace as error:
            return str(error)
    raise AssertionError("NoSpace was not raised")


def get_used_fraction(node):
    node.broker.store.capacity.measure_usage()
    return node.broker.store.capacity.used_bytes / MAX_BYTES


def get_metric(node, name):
    families = [family for family in node.broker.status.get_metrics() if family.name == name]
    return {sample.labels["peer"]: sample.value for sample in families[0].samples}


def list_problem_texts(node, subject):
    return [problem.text for problem in node.broker.status.get_problems() if problem.subject == subject]


@pytest.mark.parametrize("size", [20_000, pytest.param(1000, marks=pytest.mark.slow)])
def test_backlog_of_publishes_is_limited_to_four_fifths(node, size):
    client = node.create_client()
    error_text = repeat_until_rejected(lambda: publish_and_consume(client, size))
    assert "the backlog for OFFLINE" in error_text
    assert 0.77 < get_used_fraction(node) < 0.83
    assert client.get("live") == []
    publish_and_consume(client, size, recipient="live")
    client.put("ORDERS", bytes(size))


def test_puts_to_one_peer_leave_capacity_for_publishes(node):
    client = node.create_client()
    repeat_until_rejected(lambda: client.put("offline@OFFLINE", bytes(20_000)))
    for _ in range(3):
        publish_and_consume(client, 20_000)


@pytest.mark.slow
def test_growing_backlog_is_reported_with_time_until_rejection(node):
    client, interval = node.create_client(), 3600

    def publish_hourly():
        publish_and_consume(client, 20_000)
        node.run_until_idle(interval)

    for _ in range(20):
        publish_hourly()
    assert list_problem_texts(node, "backlog") == []
    node.restart()
    client = node.create_client()
    for _ in range(22):
        publish_hourly()
    (text,) = list_problem_texts(node, "backlog")
    assert "OFFLINE" in text
    assert "in about" in text
    assert 0.5 < get_metric(node, "qmgr_backlog_quota_ratio")["OFFLINE"] < 0.6
    estimate, estimated_at = get_metric(node, "qmgr_backlog_time_left_seconds")["OFFLINE"], node.now
    repeat_until_rejected(publish_hourly)
    assert node.now - estimated_at == pytest.approx(estimate, rel=0.1)


def test_dead_letter_without_space_blocks_subqueue_with_reason(node):
    node.create_client().put("offline@OFFLINE", bytes(2000))
    capacity, queue = node.broker.store.capacity, node.broker.queues.transmission_queues["OFFLINE"]
    key = SubqueueKey("offline", "OFFLINE", Target("offline").priority_or_default)
    queue.resume_subqueues(node.broker.inbound_stores.get_peer_store("OFFLINE").create_resume(), max_message_size=1000)
    capacity.set_max_bytes(1)
    capacity.measure_usage()
    assert queue.find_next_header(key, 0) is None
    assert queue.depth == 1
    assert "cannot be moved to DEAD" in list_problem_texts(node, "space")[0]
    capacity.set_max_bytes(MAX_BYTES)
    node.run_until_idle(NO_SPACE_DELAY)
    queue.find_next_header(key, 0)
    assert (queue.depth, node.broker.queues.local_queues[DEAD].count_messages(*WAITING_KINDS)) == (0, 1)
    assert list_problem_texts(node, "space") == []


def test_copies_for_several_systems_of_one_peer_count_once(tmp_path):
    systems = "".join(f'[systems.till{number}]\nnode = "OFFLINE"\ngroups = ["shops"]\n' for number in range(3))
    with closing(InProcessNode(tmp_path, CONFIG + systems)) as node:
        client = node.create_client()
        repeat_until_rejected(lambda: publish_and_consume(client, 20_000))
        assert 0.77 < get_used_fraction(node) < 0.83
        assert get_metric(node, "qmgr_backlog_quota_ratio")["OFFLINE"] == pytest.approx(1, abs=0.03)
