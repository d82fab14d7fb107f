"""Callers that wait for their puts share mixed batches on one client, and each receives its own result."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import qmgr
from tests.harness import wait_until
from tests.mixed.network import CONFIG_TEXT

pytestmark = pytest.mark.slow

#: The class of each caller's message. The last does not exist.
MESSAGE_CLASSES = ["stock", "unrouted", "missing"] * 6


@pytest.fixture
def hq(network):
    (node,) = network(CONFIG_TEXT.replace("127.0.0.1:1", "<HQ>")).start("HQ")
    return node


@contextmanager
def suspend_node(node):
    node.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        node.process.send_signal(signal.SIGCONT)


def publish_message(client, index):
    return client.publish(MESSAGE_CLASSES[index], b"%d" % index, source="erp", recipient="crm", expiry=600 + index)


def check_results(hq, results):
    assert [isinstance(result, qmgr.UnknownClass) for result in results] == [False, False, True] * 6
    assert len({result[:-4] for result in results if isinstance(result, str)}) <= 2
    indexes_by_id = {message.id: int(message.body) for message in hq.consume_messages("crm", 6)}
    assert indexes_by_id == {results[index]: index for index in range(0, len(results), 3)}


def test_tasks_share_a_batch(hq):
    async def publish_all():
        async with qmgr.connect_async(hq.network.path, "HQ") as client:
            with suspend_node(hq):
                tasks = [asyncio.create_task(publish_message(client, index)) for index in range(len(MESSAGE_CLASSES))]
                await asyncio.sleep(0)
            return await asyncio.gather(*tasks, return_exceptions=True)

    check_results(hq, asyncio.run(publish_all()))


def test_threads_share_a_batch(hq):
    with hq.connect() as client, ThreadPoolExecutor(len(MESSAGE_CLASSES)) as executor:
        open_batches = client.accumulator._batches_by_subqueue
        with suspend_node(hq):
            futures = [executor.submit(publish_message, client, index) for index in range(len(MESSAGE_CLASSES))]
            wait_until(lambda: None in open_batches and len(open_batches[None].builder.bodies) == len(futures) - 1)
        results = [future.exception() or future.result() for future in futures]
    check_results(hq, results)
