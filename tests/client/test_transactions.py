"""Transactions and scheduled puts of the blocking and the async client, against a running node."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import trio

import qmgr
from qmgr.api.limits import MAX_REQUEST
from qmgr.api.operating import ChangeMessages, ListMessages
from qmgr.maintenance.salvage import salvage_store
from tests.harness import wait_until
from tests.harness.files import ONE_NODE

CONFIG = f"{ONE_NODE}\n[nodes.HQ.queues.INVOICES]\n[nodes.HQ.queues.AUDIT]\n"


@pytest.fixture(scope="module")
def shared_node(module_network):
    return module_network(CONFIG)["HQ"].start()


@pytest.fixture
def hq(shared_node):
    yield shared_node
    for queue in ("ORDERS", "INVOICES", "AUDIT"):
        shared_node.client.call(ChangeMessages("delete", queue))


def test_delayed_put_wakes_a_waiting_get_no_earlier_than_due(hq):
    started_at = time.monotonic()
    hq.client.put_nowait("ORDERS", b"next year", deliver_at=datetime.now(UTC) + timedelta(days=365))
    message_id = hq.client.put_nowait("ORDERS", b"soon", delay=0.05).result()
    assert [message.id for message in hq.consume_messages("ORDERS", 1)] == [message_id]
    assert time.monotonic() - started_at >= 0.049
    assert hq.get_queue("ORDERS").scheduled == 1


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"])
def test_async_transaction_commits_or_rolls_back(hq, run):
    async def process_order():
        async with qmgr.connect_async(hq.network.path, "HQ") as client:
            (order,) = await client.get("ORDERS", wait=60)
            with pytest.raises(KeyError):
                async with client.transaction() as transaction:
                    transaction.put("INVOICES", b"rolled back")
                    raise KeyError
            async with client.transaction() as transaction:
                transaction.ack(order)
                transaction.put("INVOICES", order.body)

    hq.client.put("ORDERS", b"17")
    run(process_order)
    assert ([message.body for message in hq.consume_messages("INVOICES", 1)], hq.get_queue("ORDERS").depth) == (
        [b"17"],
        0,
    )


def test_commit_advances_the_run_of_an_ordering_key(hq):
    bodies = [b"%d" % index for index in range(5)]
    hq.client.put_many("ORDERS", bodies, key="k")
    for order in hq.client.consume("ORDERS", idle=60):
        with hq.client.transaction() as transaction:
            transaction.ack(order)
            transaction.put("INVOICES", order.body)
        if order.body == bodies[-1]:
            break
    assert [message.body for message in hq.consume_messages("INVOICES", 5)] == bodies


@pytest.mark.slow
def test_transaction_can_exceed_the_size_of_a_request(hq):
    bodies = [b"%06d" % index * 20_000 for index in range(2 * MAX_REQUEST // 120_000)] + [b"x" * (3 << 20)]

    def commit_bodies(last_queue):
        with hq.client.transaction() as transaction:
            for index, body in enumerate(bodies):
                transaction.put(("INVOICES", "AUDIT")[index % 2], body, expiry=3600 + index % 3)
            transaction.put(last_queue, b"last")

    with pytest.raises(qmgr.UnknownQueue):
        commit_bodies("MISSING")
    assert hq.get_queue("INVOICES").depth == 0
    commit_bodies("ORDERS")
    for queue, expected_bodies in ("INVOICES", bodies[::2]), ("AUDIT", bodies[1::2]):
        assert [message.body for message in hq.consume_messages(queue, len(expected_bodies))] == expected_bodies


@pytest.mark.slow
@pytest.mark.parametrize("put_count", [0, 2])
def test_unknown_outcome_can_be_resent(hq, put_count):
    hq.client.put("ORDERS", b"17")
    (order,) = hq.client.get("ORDERS")
    with hq.connect(timeout=1) as client:
        hq.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(qmgr.OutcomeUnknown, match="transaction") as raised, client.transaction() as transaction:
                transaction.ack(order)
                message_ids = transaction.put_many("INVOICES", [b""] * put_count)
        finally:
            hq.process.send_signal(signal.SIGCONT)
    assert hq.client.resend(raised.value) == hq.client.resend(raised.value) == message_ids
    assert (hq.get_queue("ORDERS").depth, hq.get_queue("INVOICES").depth) == (0, put_count)


@pytest.mark.slow
def test_killed_node_applies_each_transaction_wholly_and_once(network):
    node, bodies = network(CONFIG)["HQ"].start(), [b"%d" % index for index in range(200)]
    node.client.put_many("ORDERS", bodies)
    committed_bodies = []

    def process_orders():
        with node.connect(timeout=120) as client:
            while len(committed_bodies) < len(bodies):
                for order in client.get("ORDERS", wait=1):
                    with client.transaction() as transaction:
                        transaction.put("INVOICES", order.body)
                        transaction.ack(order)
                        transaction.put("AUDIT", order.body)
                    committed_bodies.append(order.body)

    with ThreadPoolExecutor() as pool:
        result = pool.submit(process_orders)
        for count in (20, 110):
            wait_until(lambda count=count: result.done() or len(committed_bodies) >= count)
            node.kill()
            node.start()
        result.result()
    assert sorted(committed_bodies) == sorted(bodies)
    for queue in ("INVOICES", "AUDIT"):
        assert node.get_queue(queue).depth == len(bodies)
        assert [message.body for message in node.consume_messages(queue, len(bodies))] == committed_bodies


@pytest.mark.slow
def test_salvage_keeps_the_due_times(network):
    node = network(CONFIG)["HQ"].start()
    node.client.put("ORDERS", b"delay", delay=3600)
    node.client.put("ORDERS", b"time", deliver_at=time.time() + 7200)
    expected_times = [info.deliver_at.timestamp() for info in node.client.call(ListMessages("ORDERS")).messages]
    node.stop()
    old_directory = node.data.rename(node.data.with_name("old"))
    node.start()
    assert salvage_store(node.client, old_directory).salvaged == 2
    actual_times = [info.deliver_at.timestamp() for info in node.client.call(ListMessages("ORDERS")).messages]
    assert (actual_times, node.get_queue("ORDERS").scheduled) == (pytest.approx(expected_times, abs=300), 2)
