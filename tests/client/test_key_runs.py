"""How `consume` exposes, releases and abandons the runs of an ordering key, against a running node."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import trio

import qmgr
from qmgr.api.operating import ChangeMessages
from tests.harness import wait_until
from tests.harness.files import ONE_NODE


@pytest.fixture(scope="module")
def shared_node(module_network):
    return module_network(ONE_NODE)["HQ"].start()


@pytest.fixture
def hq(shared_node):
    yield shared_node
    wait_until(lambda: not shared_node.client.call(ChangeMessages("delete", "ORDERS")).too_late)


@pytest.fixture
def client(hq):
    with hq.connect() as client:
        yield client


@pytest.fixture
def no_run_timeout(monkeypatch):
    """Keep successors for the whole test, and make the size of a get independent of the machine's speed."""
    monkeypatch.setattr("qmgr.client.run_buffer.BUFFER_TIMEOUT", 60)
    monkeypatch.setattr("qmgr.client.subscription.Subscription._adjust_max_count", request_max_prefetch)


def request_max_prefetch(subscription):
    subscription._max_count = subscription._max_prefetch


def put_keyed_messages(hq, count, key="ledger"):
    return hq.client.put_many("ORDERS", [b""] * count, key=key)


def list_attempts(messages):
    return [(message.id, message.attempt) for message in messages]


def count_leases(messages):
    return len({message.received.delivery.lease for message in messages})


@pytest.mark.usefixtures("no_run_timeout")
@pytest.mark.parametrize("style", ["message", "client", "thread"])
def test_hot_key_needs_few_leases(hq, client, style):
    sent_ids, messages = put_keyed_messages(hq, 100), []
    with ThreadPoolExecutor(2) as pool:
        ack_message = {
            "message": qmgr.Message.ack,
            "client": client.ack,
            "thread": lambda message: pool.submit(message.ack),
        }[style]
        for message in islice(client.consume("ORDERS"), 100):
            messages.append(message)
            ack_message(message)
    assert [message.id for message in messages] == sent_ids
    assert count_leases(messages) == 2


@pytest.mark.usefixtures("no_run_timeout")
@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_async_consumer_continues_a_run_when_another_task_acks(hq, library):
    sent_ids, messages = put_keyed_messages(hq, 50), []

    async def ack_message(message):
        message.ack()

    async def consume_messages(start_task):
        async with qmgr.connect_async(hq.network.path, "HQ") as client:
            async for message in client.consume("ORDERS"):
                messages.append(message)
                if len(messages) == len(sent_ids):
                    await client.ack(message)
                    return
                start_task(ack_message, message)

    async def run_under_asyncio():
        async with asyncio.TaskGroup() as tasks:
            await consume_messages(lambda function, message: tasks.create_task(function(message)))

    async def run_under_trio():
        async with trio.open_nursery() as nursery:
            await consume_messages(nursery.start_soon)

    asyncio.run(run_under_asyncio()) if library == "asyncio" else trio.run(run_under_trio)
    assert [message.id for message in messages] == sent_ids
    assert count_leases(messages) == 2


def test_get_returns_one_message_of_each_key(hq, client):
    sent_ids = put_keyed_messages(hq, 5)
    assert [message.id for message in client.get("ORDERS", 5)] == sent_ids[:1]


@pytest.mark.usefixtures("no_run_timeout")
def test_unsettled_message_blocks_only_its_own_key(hq, client):
    first_id, second_id = put_keyed_messages(hq, 2)
    consumer = client.consume("ORDERS")
    first_message = next(consumer)
    other_id = hq.client.put("ORDERS", b"", key="other")
    assert (first_message.id, next(consumer).id) == (first_id, other_id)
    first_message.ack()
    assert next(consumer).id == second_id


@pytest.mark.usefixtures("no_run_timeout")
@pytest.mark.parametrize("idle", [0, 0.05])
def test_iteration_without_acks_ends_after_idle_and_releases_the_run(hq, client, idle):
    sent_ids = put_keyed_messages(hq, 5)
    (message,) = client.consume("ORDERS", idle=idle)
    client.ack(message)
    assert list_attempts(hq.consume_messages("ORDERS", 4)) == [(message_id, 1) for message_id in sent_ids[1:]]


@pytest.mark.usefixtures("no_run_timeout")
@pytest.mark.parametrize("verdict", ["retry", "fail", "extend", "close"])
def test_interrupted_run_is_released_without_counting_an_attempt(hq, client, verdict):
    sent_ids, consumer = put_keyed_messages(hq, 10), client.consume("ORDERS")
    next(consumer).ack()
    message = next(consumer)
    expected = [(message_id, 1) for message_id in sent_ids[2:]]
    if verdict == "retry":
        client.retry(message)
        expected.insert(0, (message.id, 2))
    elif verdict == "fail":
        client.fail(message, "test failure")
    elif verdict == "extend":
        client.extend(message)
        client.ack(message)
    else:
        message.ack()
        client.close()
    assert list_attempts(hq.consume_messages("ORDERS", len(expected))) == expected


@pytest.mark.slow
def test_stalled_application_releases_its_run_for_operators_and_other_consumers(hq, client, monkeypatch):
    monkeypatch.setattr("qmgr.client.subscription.Subscription._adjust_max_count", request_max_prefetch)
    sent_ids, consumer = put_keyed_messages(hq, 5), client.consume("ORDERS", lease=2, idle=0)
    assert next(consumer).received.run_controller
    wait_until(lambda: hq.get_queue("ORDERS").processing == 1)
    assert hq.client.call(ChangeMessages("cancel", ids=sent_ids[1:2])).count == 1
    expected = [(sent_ids[0], 2), *((message_id, 1) for message_id in sent_ids[2:])]
    assert list_attempts(hq.consume_messages("ORDERS", 4)) == expected
    assert list(consumer) == []


@pytest.mark.slow
@pytest.mark.usefixtures("no_run_timeout")
@pytest.mark.parametrize("cause", ["lease expiry", "restart"])
def test_successor_is_not_exposed_after_its_lease_is_lost(hq, client, cause, monkeypatch):
    # As in a frozen process, no timer releases the run.
    monkeypatch.setattr("qmgr.client.subscription.Subscription._start_timer", lambda subscription: None)
    sent_ids = put_keyed_messages(hq, 3)
    consumer = client.consume("ORDERS", lease=60 if cause == "restart" else 0.5, idle=0)
    message = next(consumer)
    assert hq.get_queue("ORDERS").processing == 3 or cause == "lease expiry"
    if cause == "restart":
        hq.kill()
        hq.start()
    assert list_attempts(hq.consume_messages("ORDERS", 3)) == [(message_id, 2) for message_id in sent_ids]
    message.ack()
    assert list(consumer) == []
    with pytest.raises(qmgr.LeaseLost):
        client.flush()
