"""A message that stays in a queue does not prevent the space of later messages from being reclaimed."""

import pytest

from tests.handlers.bus import list_queue_messages
from tests.harness import wait_until

CONFIG = """insecure = true
[nodes.HQ]
history = "200ms"
[nodes.HQ.queues.ORDERS]
"""
BODIES = [bytes(100)] * 10_000


@pytest.mark.parametrize("round_count", [10, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
def test_failed_message_does_not_cause_unbounded_store_growth(network, round_count):
    (hq,) = network(CONFIG).start("HQ")
    hq.client.put_many("ORDERS", BODIES)
    failed_message, *other_messages = hq.client.get("ORDERS", len(BODIES))
    hq.client.fail(failed_message, "test failure")
    hq.client.ack(other_messages)
    baseline_bytes = hq.get_status().used_bytes

    for _ in range(round_count):
        hq.client.put_many("ORDERS", BODIES)
        hq.consume_messages("ORDERS", len(BODIES))
    # Each round puts 1 MB.
    wait_until(
        lambda: hq.get_status().used_bytes < baseline_bytes + 50_000, lambda: f"{baseline_bytes}: {hq.get_status()}"
    )
    assert (hq.data / "store.mdb").stat().st_size < 100_000_000
    assert [(message.id, message.reason) for message in list_queue_messages(hq, "ORDERS")] == [
        (failed_message.id, "test failure")
    ]
    assert hq.client.trace(failed_message.id)[0].copies[0].status == "error"
