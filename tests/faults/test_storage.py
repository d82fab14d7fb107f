"""The disk fails a sync or returns corrupt data."""

import json

from qmgr.api.operating import ListMessages
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import TWO_NODES
from tests.harness.stores import assert_store_valid, flip_bit
from tests.harness.syscalls import build_strace_prefix, needs_strace

#: strace counts the syncs of each thread separately.
SUCCESSFUL_SYNC_COUNT = 12


def start_with_failing_syncs(node):
    inject_option = f"inject=fdatasync:error=EIO:when={SUCCESSFUL_SYNC_COUNT + 1}+"
    return node.start(
        prefix=build_strace_prefix(node.network.directory / "trace", "-e", "trace=fdatasync", "-e", inject_option)
    )


def assert_each_message_had_a_sync(node, checker):
    """Assert that the trace has a successful sync, before the first failed one, for each message in `checker`."""
    trace_before_failure = (node.network.directory / "trace").read_text().partition("INJECTED")[0]
    assert len(checker.ids) < trace_before_failure.count("= 0\n")


def assert_exited_with_disk_error(node):
    assert node.process.wait(30) == 1
    assert "could not be written to disk" in node.log_path.read_text()


@needs_strace
def test_put_with_failed_sync_is_not_confirmed_and_daemon_exits(network):
    hq, checker = start_with_failing_syncs(network(TWO_NODES)["HQ"]), DeliveryChecker()
    client = hq.connect(timeout=0.3)
    while (outcome := checker.put_messages(client, "ORDERS")) == "accepted":
        assert_each_message_had_a_sync(hq, checker)
    assert outcome in ("unknown", "refused")
    assert_exited_with_disk_error(hq)
    checker.drain_queue(hq.start(), "ORDERS")
    checker.assert_delivered()
    assert_store_valid(hq)


@needs_strace
def test_transfer_with_failed_sync_remains_on_sender(network):
    net, checker = network(TWO_NODES), DeliveryChecker()
    (shop,), hq = net.start("SHOP1"), start_with_failing_syncs(net["HQ"])
    while not shop.get_channel("SHOP1.TO.HQ").pending:
        assert_each_message_had_a_sync(hq, checker)
        # This size bypasses the journal and is committed directly to LMDB.
        checker.put_messages(shop.client, "ORDERS@HQ", size=200_000)
        wait_until(lambda: not shop.get_channel("SHOP1.TO.HQ").pending or hq.process.poll() is not None)
    assert_exited_with_disk_error(hq)
    checker.drain_queue(hq.start(), "ORDERS")
    checker.assert_delivered()


def test_corrupt_message_is_dead_lettered_and_reported_without_blocking_queue(network):
    net, checker = network(TWO_NODES), DeliveryChecker()
    (shop,) = net.start("SHOP1")
    hq, corrupt_ids = net["HQ"], {}
    checker.put_messages(shop.client, "ORDERS@HQ", 2)
    corrupt_ids["HQ"] = shop.client.put("ORDERS@HQ", b"corrupted before transfer")
    transferred_id = shop.client.put("ORDERS@HQ", bytes(3 << 20) + b"corrupted after transfer")
    corrupt_ids["PRICES"] = shop.client.put("PRICES", b"corrupted locally")
    intact_id = shop.client.put("PRICES", b"good")
    checker.put_messages(shop.client, "ORDERS@HQ", 2)
    shop.stop()
    flip_bit(shop.data, b"corrupted before")
    flip_bit(shop.data, b"corrupted locally")

    findings = json.loads(shop.run_cli("verify", "--json", status=1).stdout)["findings"]
    assert {finding["queue"]: finding["ids"][0] for finding in findings} == corrupt_ids
    net.start("SHOP1", "HQ")
    assert shop.consume_messages("PRICES", 1)[0].id == intact_id
    hq.wait_for_depth("ORDERS", 5)
    hq.stop()
    flip_bit(hq.data, b"corrupted after")
    assert f"queue ORDERS, 1 message: Their content does not match its checksum.\n  {transferred_id}\n" in (
        hq.run_cli("verify", status=1).stdout
    )
    checker.drain_queue(hq.start(), "ORDERS")
    checker.assert_delivered()
    for node, expected_ids in ((shop, corrupt_ids.values()), (hq, [transferred_id])):
        dead_letters = node.client.call(ListMessages("DEAD")).messages
        assert sorted(message.id for message in dead_letters) == sorted(expected_ids)
        assert all("checksum" in message.reason for message in dead_letters)
        assert "DEAD" in [problem.subject for problem in node.get_status().problems]
