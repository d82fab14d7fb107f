"""An entry with a distant deadline gets its row in the expiry table only shortly before a deadline is due."""

import pytest

from qmgr.maintenance.verify import verify_directory
from tests.harness.in_process import InProcessNode

CONFIG_TEXT = """insecure = true
[nodes.SHOP]
queues = { PRICES = {} }
[nodes.HQ]
address = "127.0.0.1:1"
queues = { ORDERS = {} }
"""
HOUR = 3600


@pytest.fixture
def node(tmp_path):
    node = InProcessNode(tmp_path, CONFIG_TEXT)
    yield node
    node.close()


def count_expiry_rows(node):
    return node.broker.store.db.count_rows("expiry")


def count_waiting_messages(node):
    return sum(subqueue.state.depth for subqueue in node.broker.store.subqueues.by_number.values())


@pytest.mark.parametrize("target", ["ORDERS", "PRICES@SHOP"])
@pytest.mark.parametrize("restarts", [False, True])
def test_messages_with_distant_deadlines_expire_on_time(node, target, restarts, monkeypatch):
    monkeypatch.setattr("qmgr.queues.expiry._MAX_ENTRIES_PER_ITERATION", 2)
    client = node.create_client()
    for hours in (3, 2, 4, 1, 5):
        client.put(target, b"body", expiry=hours * HOUR)
    assert count_expiry_rows(node) == 0
    if restarts:
        node.restart()
    for expired_count in range(5):
        node.run_until_idle(HOUR - 1 if expired_count == 0 else HOUR - 2)
        assert count_waiting_messages(node) == 5 - expired_count
        node.run_until_idle(2)
        assert count_waiting_messages(node) == 4 - expired_count
    assert count_expiry_rows(node) == 0


def test_near_deadline_does_not_index_the_backlog(node):
    client = node.create_client()
    client.put("ORDERS", b"distant", expiry=HOUR)
    client.put("ORDERS", b"near", expiry=5)
    assert count_expiry_rows(node) == 1
    node.run_until_idle(6)
    assert count_expiry_rows(node) == 0
    assert node.broker.queues.counters.expired == 1


def test_deadline_of_consumed_message_creates_no_expiry_row(node):
    client = node.create_client()
    client.put("ORDERS", b"consumed", expiry=HOUR)
    client.ack(client.get("ORDERS"))
    client.put("ORDERS", b"waiting", expiry=10 * HOUR)
    node.run_until_idle(2 * HOUR)
    assert count_expiry_rows(node) == 0


def test_verify_accepts_deadlines_without_rows(node):
    node.create_client().put("ORDERS", b"body", expiry=HOUR)
    node.broker.write_checkpoint()
    node.close()
    assert verify_directory(node.network.nodes["HQ"].data).findings == []
    node._start()
