"""The wall clock jumps one year forward or backward while the node is running."""

import os
import time
from datetime import UTC, datetime, timedelta

import pytest

from qmgr.api.operating import StartChannels, StopChannels
from qmgr.client.prepared import prepare_messages
from qmgr.client.targets import build_queue_target
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import TWO_NODES

YEAR = 365 * 86400

# Python imports `sitecustomize` at startup. The target of the symlink $CLOCK_SKEW is the clock skew in seconds.
SITECUSTOMIZE = """
import os, time
real = time.time_ns
time.time_ns = lambda: real() + int(os.readlink(os.environ["CLOCK_SKEW"])) * 10**9
time.time = lambda: time.time_ns() / 1e9
"""


@pytest.fixture(scope="module")
def nodes(module_network):
    net = module_network(f'{TWO_NODES}\n[defaults.node]\nhistory = "1h"\n')
    (net.directory / "sitecustomize.py").write_text(SITECUSTOMIZE)
    for name in ("SHOP1", "HQ"):
        skew_link = net.directory / f"{name}.clock"
        skew_link.symlink_to("0")
        net[name].launch(env=os.environ | {"PYTHONPATH": str(net.directory), "CLOCK_SKEW": str(skew_link)})
    return [net[name].wait_until_up() for name in ("SHOP1", "HQ")]


def set_clock_skew(node, skew_seconds):
    link = node.network.directory / "next.clock"
    link.symlink_to(str(skew_seconds))
    link.rename(node.network.directory / f"{node.name}.clock")
    assert abs(node.get_status().started - datetime.now(UTC) - timedelta(seconds=skew_seconds)) < timedelta(days=1)


def run_retention(node):
    """Trigger the retention task with a reload, then wait for a short expiry to show that timers have run."""
    node.reload()
    message_id = node.client.put("DEAD", b"", expiry=0.02)
    wait_until(lambda: node.client.trace(message_id)[0].copies[0].status == "cancelled")


@pytest.mark.parametrize("skew_seconds", [YEAR, -YEAR])
def test_clock_jump_does_not_affect_expiry_history_retries_or_deduplication(nodes, skew_seconds):
    shop, hq = nodes
    checker, dedupe_key = DeliveryChecker(), f"order {skew_seconds}"
    first_id = shop.client.put("ORDERS@HQ", b"", dedupe_key=dedupe_key)
    hq.consume_messages("ORDERS", 1)
    for delay in (3600, 0.3):
        shop.client.put("PRICES", b"%g" % delay)
        shop.client.retry(shop.client.get("PRICES"), delay=delay)
    checker.put_messages(shop.client, "ORDERS@HQ", 3, expiry=3600)
    shop.wait_for_depth("HQ", 0)
    shop.client.call(StopChannels("SHOP1.TO.HQ", force=True))
    checker.put_messages(shop.client, "ORDERS@HQ", 3, expiry=3600)
    history_bytes = shop.get_status().history_bytes

    set_clock_skew(shop, skew_seconds)
    set_clock_skew(hq, -skew_seconds)
    for node in nodes:
        run_retention(node)
    assert shop.get_status().history_bytes >= history_bytes > 0
    assert shop.client.put("ORDERS@HQ", b"", dedupe_key=dedupe_key) == first_id
    assert [message.body for message in shop.consume_messages("PRICES", 1) + shop.client.get("PRICES")] == [b"0.3"]
    checker.put_messages(shop.client, "ORDERS@HQ", 3, expiry=3600)
    shop.client.call(StartChannels("SHOP1.TO.HQ"))
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


@pytest.mark.parametrize("skew_seconds", [YEAR, -YEAR])
def test_client_clock_skew_does_not_affect_ordering_or_deduplication(nodes, monkeypatch, skew_seconds):
    shop, hq = nodes
    checker, real_time_ns = DeliveryChecker(), time.time_ns
    checker.put_messages(shop.client, "ORDERS@HQ", 2)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: real_time_ns() + skew_seconds * 10**9)
        body = checker.create_body(("SHOP1", "ORDERS@HQ", None))
        prepared_put = prepare_messages(build_queue_target("ORDERS@HQ", {"expiry": 3600}), [body], {}, len(body))
    checker.record_outcome(body, "accepted", *shop.client.send(prepared_put))
    checker.put_messages(shop.client, "ORDERS@HQ", 2)
    checker.drain_queue(hq, "ORDERS")
    run_retention(shop)
    shop.client.send(prepared_put)
    checker.put_messages(shop.client, "ORDERS@HQ", 1)
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()
