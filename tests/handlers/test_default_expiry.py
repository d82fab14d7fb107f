"""A class's `expiry` applies to the messages that are published without one."""

from datetime import UTC, datetime

import pytest

from qmgr.api.operating import ListMessages
from qmgr.store.records import SubqueueKind
from tests.harness.in_process import InProcessNode

CONFIG_TEXT = """insecure = true
routes = [
    { class = "price", source = "erp", destination = "till" },
    { class = "note", source = "erp", destination = "till" },
]
classes = { price = { expiry = "1h" }, note = {} }
systems = { erp = { node = "HQ" }, till = { node = "HQ" } }
[nodes.HQ]
"""
HOUR = 3600


@pytest.fixture
def node(tmp_path):
    node = InProcessNode(tmp_path, CONFIG_TEXT)
    yield node
    node.close()


def get_depth_after(node, seconds):
    node.run_until_idle(seconds)
    return node.broker.queues.get_local_queue("till").count_messages(SubqueueKind.FRESH)


@pytest.mark.parametrize("body", [b"small", bytes(900_000)], ids=["small", "large"])
def test_default_applies_only_without_an_expiry(node, body):
    client = node.create_client()
    for expiry in 60, None, 2 * HOUR:
        client.publish("price", body, source="erp", expiry=expiry)
    client.publish("note", body, source="erp")
    assert [get_depth_after(node, seconds) for seconds in (0, 61, HOUR - 70, 10, HOUR, 9 * HOUR)] == [4, 3, 3, 2, 1, 1]


def test_default_counts_from_the_due_time(node):
    client = node.create_client()
    client.publish("price", b"delayed", source="erp", delay=5 * HOUR)
    client.publish("price", b"dated", source="erp", deliver_at=datetime.fromtimestamp(1.8e9 + node.now + 5 * HOUR, UTC))
    assert [get_depth_after(node, seconds) for seconds in (0, 5 * HOUR + 5, HOUR - 10, 10)] == [0, 2, 2, 0]


@pytest.mark.slow
def test_mixed_batch_gets_the_default_of_each_class_across_a_channel(network):
    text = (
        CONFIG_TEXT.replace('till = { node = "HQ" }', 'till = { node = "SHOP" }') + 'address = "<HQ>"\n[nodes.SHOP]\n'
    )
    hq, shop = network(text).start("HQ", "SHOP")
    cases = [("price", None, 1), ("note", None, None), ("price", 5 * HOUR, 5), ("note", 3 * HOUR, 3)] * 20
    for index, (message_class, expiry, _) in enumerate(cases):
        hq.client.publish_nowait(message_class, b"body", source="erp", expiry=expiry, dedupe_key=str(index))
    hq.client.flush()
    shop.wait_for_depth("till", len(cases))
    deadlines = [message.expires_at for message in shop.client.call(ListMessages("till", limit=len(cases))).messages]
    hours = [deadline and round((deadline - datetime.now(UTC)).total_seconds() / HOUR) for deadline in deadlines]
    assert hours == [expected_hours for _, _, expected_hours in cases]
    assert [message.body for message in shop.consume_messages("till", len(cases))] == [b"body"] * len(cases)
