"""The blocking and async clients against a running node: errors, batching, prefetching, forks and reconnection."""

import asyncio
import io
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import qmgr
from qmgr.api.operating import ChangeMessages
from tests.harness import wait_until
from tests.harness.files import ONE_NODE

CONFIG = (
    ONE_NODE.replace("[nodes.HQ]", '[nodes.HQ]\nmax_message_size = "1MiB"')
    + """
[nodes.HQ.queues.OTHER]
[nodes.HQ.queues.SMALL]
max_depth = 2
[nodes.HQ.queues.ALIAS]
target = "ORDERS"
"""
)


@pytest.fixture(scope="module")
def shared_node(module_network):
    return module_network(CONFIG)["HQ"].start()


@pytest.fixture
def hq(shared_node):
    yield shared_node
    for queue in ("ORDERS", "OTHER", "SMALL"):
        shared_node.client.call(ChangeMessages("delete", queue))


def get_bodies(messages):
    return [message.body for message in messages]


def test_import_loads_no_daemon_modules():
    code = "import sys, qmgr; print(*sys.modules)"
    loaded_modules = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "qmgr.client.sync" in loaded_modules
    assert not loaded_modules & {"trio", "asyncio", "lmdb", "click", "prometheus_client", "qmgr.broker", "qmgr.store"}


@pytest.mark.parametrize(
    ("operation", "error", "pattern"),
    [
        (lambda client: client.put("ORDRES", b""), qmgr.UnknownQueue, "ORDERS"),
        (lambda client: client.put("ORDERS@QH", b""), qmgr.UnknownNode, "HQ"),
        (lambda client: client.put("QMGR.RECEIPTS", b""), qmgr.Forbidden, "closed to clients"),
        (lambda client: client.put("ORDERS", io.StringIO("x" * 500_000)), qmgr.BadRequest, "Encode it"),
        (lambda client: client.put("ORDERS", io.BufferedRWPair(io.BytesIO(), io.BytesIO())), qmgr.BadRequest, "seek"),
        (lambda client: client.put("ORDERS", "text"), qmgr.BadRequest, "Encode it"),
        (lambda client: client.put("ORDERS", bytes((1 << 20) + 1)), qmgr.TooLarge, "max_message_size"),
        (lambda client: client.put("ORDERS", b"", priority=10), qmgr.BadRequest, "priority"),
        (lambda client: client.put("ORDERS", b"", priority="high"), qmgr.BadRequest, "priority"),
        (lambda client: client.put("ORDERS", b"", expiry=-1), qmgr.BadRequest, "expiry"),
        (lambda client: client.put("ORDERS", b"", key=17), qmgr.BadRequest, "text"),
        (lambda client: client.put("ORDERS", b"", key="я" * 201), qmgr.TooLarge, "402 bytes"),
        (lambda client: client.put("ORDERS", b"", headers={"a": {1: 2}}), qmgr.BadRequest, "must be text"),
        (lambda client: client.put("ORDERS", b"", headers={"a": object()}), qmgr.BadRequest, "cannot hold"),
        (lambda client: client.put("ORDERS", b"", headers={"a": "x" * 70_000}), qmgr.TooLarge, "headers"),
        (lambda client: client.put("ORDERS", b"", colour="red"), TypeError, "colour"),
        (lambda client: client.put_many("ORDERS", [b"1", "2"]), qmgr.BadRequest, "not str"),
        (lambda client: client.put_many("ORDERS", [b"1", b"2"], dedupe_key="k"), qmgr.BadRequest, "its own"),
        (lambda client: client.put_many("SMALL", [b"1", b"2", b"3"]), qmgr.QueueFull, "capacity for 2"),
        (lambda client: client.get("ORDERS", max_count=0), qmgr.BadRequest, "max_count"),
    ],
)
def test_invalid_input_raises_descriptive_error_and_stores_nothing(hq, operation, error, pattern):
    with pytest.raises(error, match=pattern):
        operation(hq.client)
    hq.client.put("ORDERS", b"after")
    assert get_bodies(hq.consume_messages("ORDERS", 1)) == [b"after"]
    assert hq.get_status().depth == 0


def test_rejected_put_many_discards_its_uploads(hq):
    initial_used_bytes = hq.get_status().used_bytes
    with pytest.raises(qmgr.QueueFull):
        hq.client.put_many("SMALL", [bytes(500_000)] * 40)
    assert hq.get_status().used_bytes < initial_used_bytes + 500_000


def test_flush_reports_rejected_put_once_and_stores_other_puts(hq):
    with hq.connect() as client:
        first_put, rejected_put, last_put = (
            client.put_nowait(queue, b"x") for queue in ("ORDERS", "MISSING", "ORDERS")
        )
        with pytest.raises(qmgr.UnknownQueue):
            client.flush()
        client.flush()
        with pytest.raises(qmgr.UnknownQueue):
            rejected_put.result()
        assert [message.id for message in hq.consume_messages("ORDERS", 2)] == [first_put.result(), last_put.result()]


def test_late_ack_does_not_mask_rejected_put(hq):
    hq.client.put("ORDERS", b"")
    with hq.connect() as client:
        (expired_message,) = client.get("ORDERS", lease=0.01)
        (redelivered_message,) = hq.client.get("ORDERS", wait=30)
        expired_message.ack()
        client.put_nowait("MISSING", b"")
        for error in (qmgr.UnknownQueue, qmgr.LeaseLost):
            with pytest.raises(error):
                client.flush()
    hq.client.ack(redelivered_message)


def test_unknown_outcome_does_not_mask_rejected_put(hq):
    with hq.connect(timeout=0.5) as client:
        hq.process.send_signal(signal.SIGSTOP)
        try:
            wait_until(client.put_nowait("OTHER", b"").done)
        finally:
            hq.process.send_signal(signal.SIGCONT)
        client.put_nowait("MISSING", b"")
        for error in (qmgr.UnknownQueue, qmgr.OutcomeUnknown):
            with pytest.raises(error):
                client.flush()


def test_batching_preserves_order_across_queue_aliases(hq):
    names = ["ORDERS", "ALIAS", "OTHER", "ORDERS@HQ", "ORDERS", "OTHER"]
    for number in range(3000):
        hq.client.put_nowait(names[number % 6], b"%d" % number, expiry=600 if number % 7 == 0 else None)
    hq.client.flush()
    assert get_bodies(hq.consume_messages("ORDERS", 2000)) == [
        b"%d" % number for number in range(3000) if number % 3 != 2
    ]
    assert get_bodies(hq.consume_messages("OTHER", 1000)) == [
        b"%d" % number for number in range(3000) if number % 3 == 2
    ]


def test_threads_share_client_while_one_blocks_in_get(hq):
    with hq.connect() as client, ThreadPoolExecutor(9) as pool:
        pending_get = pool.submit(client.get, "OTHER", wait=40)
        ids = list(pool.map(lambda number: client.put("ORDERS", b"%d" % number), range(400)))
        client.put("OTHER", b"at last")
        assert get_bodies(pending_get.result()) == [b"at last"]
        client.ack(pending_get.result())
    assert {message.id: message.body for message in hq.consume_messages("ORDERS", 400)} == {
        message_id: b"%d" % number for number, message_id in enumerate(ids)
    }


def test_leaving_consume_releases_prefetched_messages(hq):
    hq.client.put_many("ORDERS", [b"%d" % number for number in range(500)])
    with hq.connect() as client:
        for message in client.consume("ORDERS"):
            message.ack()
            if message.body == b"99":
                break
    remaining_messages = hq.consume_messages("ORDERS", 400)
    assert get_bodies(remaining_messages) == [b"%d" % number for number in range(100, 500)]
    assert {message.attempt for message in remaining_messages} == {1}


def test_consume_ends_after_idle_timeout(hq):
    hq.client.put_many("ORDERS", [b"1", b"2", b"3"])
    received_bodies = []
    for message in hq.client.consume("ORDERS", idle=0.05):
        received_bodies.append(message.body)
        message.ack()
    hq.client.flush()
    assert (received_bodies, hq.get_queue("ORDERS").depth) == ([b"1", b"2", b"3"], 0)


def test_forked_child_opens_own_connection(hq):
    with hq.connect() as client:
        client.put_nowait("ORDERS", b"before").result()
        child_pid = os.fork()
        if child_pid == 0:
            try:
                client.put("ORDERS", b"child")
            finally:
                os._exit(0)
        os.waitpid(child_pid, 0)
        client.put("ORDERS", b"after")
    assert get_bodies(hq.consume_messages("ORDERS", 3)) == [b"before", b"child", b"after"]


@pytest.mark.parametrize("run_async", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"])
def test_async_client_works_under_trio_and_asyncio(hq, run_async):
    async def main():
        async with qmgr.connect_async(hq.network.path, "HQ") as client:
            ids = [await client.put("ORDERS", b"1"), await client.put_nowait("ORDERS", b"2").result()]
            ids += await client.put_many("ORDERS", [b"3", b"4"])
            first_messages = await client.get("ORDERS")
            await client.ack(first_messages)
            received_ids = [first_messages[0].id]
            async for message in client.consume("ORDERS"):
                received_ids.append(message.id)
                message.ack()
                if len(received_ids) == 4:
                    break
            assert received_ids == ids

    run_async(main)
    assert hq.get_queue("ORDERS").depth == 0


async def test_cancelled_get_consumes_no_message(hq):
    async with qmgr.connect_async(hq.network.path, "HQ") as client:
        with trio.move_on_after(0.01):
            await client.get("ORDERS", wait=40)
        await client.put("ORDERS", b"1")
        (message,) = await client.get("ORDERS", wait=40)
        assert message.attempt == 1
        await client.ack(message)


def test_connect_reports_stopped_node_and_waits_for_startup(network):
    node = network(ONE_NODE)["HQ"]
    with pytest.raises(qmgr.NodeNotRunning, match="HQ is not running"):
        node.connect()
    with pytest.raises(qmgr.NodeNotRunning, match="did not start"):
        node.connect(wait=0.05)
    node.launch()
    assert node.connect(wait=40).get("ORDERS") == []


def test_puts_to_suspended_node_have_unknown_outcome_and_resend_stores_them_once(network):
    node = network(ONE_NODE)["HQ"].start()
    client = node.connect(timeout=1)
    node.process.send_signal(signal.SIGSTOP)
    for number in range(3):
        client.put_nowait("ORDERS", b"%d" % number)
    with pytest.raises(qmgr.OutcomeUnknown) as raised:
        client.flush()
    node.process.send_signal(signal.SIGCONT)
    assert node.client.resend(raised.value) == raised.value.ids
    assert [message.id for message in node.consume_messages("ORDERS", 3)] == raised.value.ids
    assert node.get_queue("ORDERS").depth == 0


def test_long_get_survives_timeout_and_restart(network):
    node = network(ONE_NODE)["HQ"].start()
    with ThreadPoolExecutor() as pool:
        assert node.connect(timeout=1).get("ORDERS", wait=1.5) == []
        pending_get = pool.submit(node.connect().get, "ORDERS", wait=60)
        wait_until(lambda: node.get_queue("ORDERS").consumers == 2)
        node.kill()
        node.start().client.put("ORDERS", b"1")
        assert get_bodies(pending_get.result()) == [b"1"]


def test_client_connects_with_long_data_directory_path(network):
    node = network(ONE_NODE.replace("[nodes.HQ]", f'[nodes.HQ]\ndata = "var/{"long" * 40}"'))["HQ"].start()
    node.client.put("ORDERS", b"1")
    assert get_bodies(node.consume_messages("ORDERS", 1)) == [b"1"]
