"""Which thread reads a node's replies: the waiting one wherever possible, since a thread switch delays the reply."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import qmgr
from qmgr.api.messaging import Get
from qmgr.client.prepared import PreparedRequest
from tests.harness import wait_until
from tests.harness.files import ONE_NODE

with_each_event_loop = pytest.mark.parametrize(
    "run_async", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"]
)


@pytest.fixture(scope="module")
def hq(module_network):
    return module_network(ONE_NODE)["HQ"].start()


def find_pending_get(connection):
    return next((future for request, future in connection.list_pending_requests() if isinstance(request, Get)), None)


def count_descriptors():
    return len(os.listdir("/proc/self/fd"))


@with_each_event_loop
def test_sequential_async_calls_start_no_thread(hq, run_async):
    async def main():
        threads_before = set(threading.enumerate())
        async with qmgr.connect_async(hq.network.path, "HQ") as client:
            message_id = await client.put("ORDERS", b"1")
            (message,) = await client.get("ORDERS")
            await client.ack(message)
            assert message.id == message_id
            assert set(threading.enumerate()) <= threads_before

    run_async(main)


def test_consumer_thread_takes_over_reading_after_ack(hq):
    client, reading_threads = hq.connect(), []
    connection = client.accumulator.connection
    hq.client.put("ORDERS", b"1")
    (message,) = client.get("ORDERS")
    with ThreadPoolExecutor(1) as pool:
        hq.process.send_signal(signal.SIGSTOP)
        try:
            message.ack()
            wait_until(lambda: connection._is_reading_in_background)
            result = pool.submit(lambda: (client.get("ORDERS", wait=40), threading.current_thread()))
            wait_until(lambda: connection._handover_lock)
        finally:
            hq.process.send_signal(signal.SIGCONT)
        find_pending_get(connection).add_callback(lambda reply: reading_threads.append(threading.current_thread()))
        wait_until(lambda: len(connection.list_pending_requests()) == 1)
        hq.client.put("ORDERS", b"2")
        (message,), consumer_thread = result.result()
    client.ack(message)
    assert message.body == b"2"
    assert reading_threads == [consumer_thread]


@with_each_event_loop
def test_async_get_receives_reply_that_background_reader_has_read(hq, run_async):
    async def main():
        async with qmgr.connect_async(hq.network.path, "HQ", timeout=3600) as client:

            def put_during_get():
                wait_until(lambda: client.connection._watched_socket)
                client.put_nowait("ORDERS", b"1")

            with ThreadPoolExecutor(1) as pool:
                pool.submit(put_during_get)
                (message,) = await client.get("ORDERS", wait=40)
            await client.ack(message)
            assert message.body == b"1"

    run_async(main)


@with_each_event_loop
def test_closing_connection_ends_async_wait_and_closes_its_descriptors(hq, run_async):
    async def main():
        descriptor_count = count_descriptors()
        client = await qmgr.connect_async(hq.network.path, "HQ", timeout=3600)

        def close_during_get():
            wait_until(lambda: client.connection._watched_socket)
            client.connection.close()

        with ThreadPoolExecutor(1) as pool, pytest.raises(qmgr.NodeNotRunning, match="closed"):
            pool.submit(close_during_get)
            await client.get("ORDERS", wait=40)
        assert count_descriptors() <= descriptor_count

    run_async(main)


@pytest.mark.slow
@with_each_event_loop
def test_async_put_to_suspended_node_times_out(network, run_async):
    node = network(ONE_NODE)["HQ"].start()

    async def main():
        async with qmgr.connect_async(node.network.path, "HQ", timeout=1) as client:
            node.process.send_signal(signal.SIGSTOP)
            with pytest.raises(qmgr.OutcomeUnknown, match="has not replied for 1s"):
                await client.put("ORDERS", b"1")

    try:
        run_async(main)
    finally:
        node.process.send_signal(signal.SIGCONT)


@pytest.mark.slow
@with_each_event_loop
def test_async_get_survives_restart(network, run_async):
    node = network(ONE_NODE)["HQ"].start()

    def restart_and_put():
        wait_until(lambda: node.get_queue("ORDERS").consumers == 1)
        node.kill()
        node.start().client.put("ORDERS", b"1")

    async def main():
        async with qmgr.connect_async(node.network.path, "HQ") as client:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(restart_and_put)
                (message,) = await client.get("ORDERS", wait=40)
            assert message.body == b"1"

    run_async(main)


def test_put_interrupted_while_sending_is_stored_once(hq, monkeypatch):
    def raise_interrupt(prepared):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with hq.connect() as client, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(PreparedRequest, "iter_uploads", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            client.put_nowait("ORDERS", b"interrupted")
        try:
            pool.submit(client.flush).result(timeout=20)
        finally:
            client.accumulator.connection.close()
    messages = hq.client.get("ORDERS", max_count=10)
    hq.client.ack(messages)
    assert [message.body for message in messages] == [b"interrupted"]
