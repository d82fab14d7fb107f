"""Retries, failures, lost leases and moves take little space, and are rejected without loss in a full store."""

import resource
import tracemalloc

import pytest

import qmgr
from qmgr.api.messaging import Settle, Verdict
from qmgr.api.operating import ChangeMessages, ListMessages
from qmgr.client.message import build_settlements
from qmgr.maintenance.verify import verify_directory
from qmgr.queues.compaction import COMPACTION_DELAY
from qmgr.queues.sizing import NO_SPACE_DELAY
from qmgr.queues.subqueue_moves import MAX_LATENESS
from qmgr.store.records import SubqueueKind
from tests.harness.in_process import InProcessNode

MIB = 1 << 20
CONFIG = """insecure = true
[nodes.HQ]
max_bytes = "2MiB"
[nodes.HQ.queues.Q]
max_attempts = 2
[nodes.HQ.queues.OTHER]
"""


@pytest.fixture
def node(tmp_path):
    node = InProcessNode(tmp_path, CONFIG)
    yield node
    node.broker.write_checkpoint()
    node.close()
    assert verify_directory(node.network.nodes["HQ"].data).findings == []


def create_bodies(count, size=100):
    return [(b"%d" % index).ljust(size) for index in range(count)]


def get_used_bytes(node):
    node.broker.store.capacity.measure_usage()
    return node.broker.store.capacity.used_bytes


def get_blob_bytes(node):
    return node.broker.store.db.get_tree_bytes("blobs")


def count_entries(node, kind):
    return sum(
        1 for subqueue in node.broker.queues.local_queues["Q"].list_subqueues(kind) for _ in subqueue.iter_entries()
    )


def set_store_full(node, is_full):
    node.broker.store.capacity.set_max_bytes(get_used_bytes(node) if is_full else 2 * MIB)
    node.broker.store.capacity.measure_usage()


def lose_lease(node, count=1):
    consumer = node.create_client()
    messages = consumer.get("Q", count)
    node.broker.end_session(consumer.session)
    return messages


def drain_ids(client, queue="Q"):
    message_ids = []
    while messages := client.get(queue, 1024):
        message_ids += [message.id for message in messages]
        client.ack(messages)
    return message_ids


@pytest.mark.parametrize("verdict", [Verdict.RETRY, Verdict.FAIL, Verdict.NO_HANDLER, Verdict.CANCEL])
def test_messages_settled_together_add_under_a_tenth_to_the_store(node, verdict):
    client = node.create_client()
    client.put_many("Q", create_bodies(8000))
    bytes_before = get_used_bytes(node)
    while messages := client.get("Q", 1000):
        client.settle(messages, verdict, delay=60, reason="database is down")
    node.run_until_idle(COMPACTION_DELAY)
    assert get_used_bytes(node) < 1.1 * bytes_before


def test_retries_settled_separately_share_an_entry_and_are_never_early(node):
    client = node.create_client()
    message_ids = client.put_many("Q", create_bodies(30))
    for _ in message_ids:
        node.run_until_idle(0.001)
        client.retry(client.get("Q"), delay=60)
    assert count_entries(node, SubqueueKind.RETRY) == 1
    node.run_until_idle(59.99)
    assert client.get("Q") == []
    node.run_until_idle(MAX_LATENESS / 1000)
    assert drain_ids(client) == message_ids


def test_retries_with_different_delays_keep_their_own_due_times(node):
    client = node.create_client()
    client.put_many("Q", create_bodies(3))
    first_message, second_message, third_message = client.get("Q", 3)
    for message, delay in ((first_message, 60), (second_message, 0), (third_message, 10)):
        client.retry(message, delay=delay)
    for expected, seconds in ((second_message, 0), (third_message, 10.01), (first_message, 50)):
        node.run_until_idle(seconds)
        assert drain_ids(client) == [expected.id]


def test_repeated_group_retry_does_not_grow_store(node):
    client = node.create_client()
    client.put_many("Q", create_bodies(50))
    row_counts = []
    for attempt in range(1, 21):
        messages = client.get("Q", 50)
        assert {message.attempt for message in messages} == {attempt}
        client.retry(messages)
        row_counts.append(len(node.broker.store.db.open_table("outcomes").keys()))
    assert row_counts[-1] == row_counts[0]


def test_messages_of_one_entry_count_attempts_separately_across_restarts(node):
    client = node.create_client()
    first_id, second_id, third_id = client.put_many("Q", create_bodies(3))
    client.retry(client.get("Q", 3))
    for count in (1, 2):
        node.create_client().get("Q", count)
        node.restart()
    client = node.create_client()
    assert [info.attempts for info in client.call(ListMessages("Q")).messages] == [3, 2, 1]
    messages = client.get("Q", 3)
    assert [(message.id, message.attempt) for message in messages] == [(first_id, 4), (second_id, 3), (third_id, 2)]
    client.settle(messages[1], Verdict.RELEASE)
    assert [(message.id, message.attempt) for message in client.get("Q", 3)] == [(second_id, 3)]


def test_messages_of_one_entry_own_their_keys_across_restart(node):
    client = node.create_client()
    message_ids = client.put_many("Q", [qmgr.Outgoing(b"", {"key": key}) for key in "abab"])
    client.retry(client.get("Q", 4), delay=60)
    node.restart()
    client = node.create_client()
    assert client.get("Q", 4) == []
    client.call(ChangeMessages("delete", "Q", ids=[message_ids[1]]))
    assert drain_ids(client) == [message_ids[3]]
    node.run_until_idle(61)
    assert drain_ids(client) == [message_ids[0], message_ids[2]]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_last_failed_messages_release_batch_blob(node, is_restarted):
    client = node.create_client()
    bodies = create_bodies(400, size=1000)
    client.put_many("Q", bodies)
    client.fail(client.get("Q", 400), "test failure")
    node.run_until_idle(COMPACTION_DELAY)
    client.call(ChangeMessages("retry", "Q"))
    first_message, second_message, *other_messages = client.get("Q", 400)
    client.fail(first_message, "first reason")
    client.fail(second_message, "second reason")
    client.ack(other_messages)
    assert get_blob_bytes(node) > 400_000
    if is_restarted:
        node.restart()
    node.run_until_idle(COMPACTION_DELAY)
    assert get_blob_bytes(node) < 20_000
    client = node.create_client()
    client.call(ChangeMessages("retry", "Q"))
    assert [message.body for message in client.get("Q", 400)] == bodies[:2]


def test_failed_message_is_moved_without_rest_of_batch(node):
    client = node.create_client()
    bodies = create_bodies(400, size=1000)
    message_ids = client.put_many("Q", bodies)
    client.fail(client.get("Q", 400), "test failure")
    client.call(ChangeMessages("move", "Q", ids=[message_ids[7]], to="OTHER"))
    client.call(ChangeMessages("delete", "Q"))
    assert get_blob_bytes(node) < 20_000
    assert [message.body for message in client.get("OTHER", 400)] == [bodies[7]]


def test_full_store_rejects_retry_keeps_lease_and_applies_acks(node):
    client = node.create_client()
    message_ids = client.put_many("Q", create_bodies(3))
    first_message, second_message = client.get("Q", 2)
    set_store_full(node, True)
    with pytest.raises(qmgr.NoSpace, match="max_bytes"):
        client.call(
            Settle(build_settlements(first_message, Verdict.RETRY) + build_settlements(second_message, Verdict.ACK))
        )
    assert drain_ids(client) == message_ids[2:]
    set_store_full(node, False)
    client.retry(first_message)
    assert drain_ids(client) == [first_message.id]


def test_full_store_rejects_cancel_and_move_but_allows_retry_of_failed(node):
    client = node.create_client()
    message_ids = client.put_many("Q", create_bodies(4))
    client.fail(client.get("Q", 2), "test failure")
    set_store_full(node, True)
    for request in (ChangeMessages("cancel", "Q", ids=message_ids[2:]), ChangeMessages("move", "Q", to="OTHER")):
        with pytest.raises(qmgr.NoSpace):
            client.call(request)
    client.call(ChangeMessages("retry", "Q"))
    assert drain_ids(client) == message_ids


def test_full_store_isolates_poison_message_and_drains_others(node):
    client = node.create_client()
    poison_id, *other_ids = client.put_many("Q", [qmgr.Outgoing(b"", {"key": key}) for key in "abca"])
    set_store_full(node, True)
    assert len(lose_lease(node, 4)) == 3
    for _ in range(2):
        assert [(message.id, message.attempt > 1) for message in lose_lease(node, 4)] == [(poison_id, True)]
    assert count_entries(node, SubqueueKind.RETRY) == count_entries(node, SubqueueKind.ERROR) == 0
    assert drain_ids(client) == other_ids[:2]

    set_store_full(node, False)
    node.run_until_idle(NO_SPACE_DELAY + 0.01)
    assert [message.id for message in lose_lease(node, 4)] == [poison_id]
    assert client.trace(poison_id)[0].copies[0].status == "error"
    assert drain_ids(client) == other_ids[2:]


@pytest.mark.slow
@pytest.mark.parametrize(("verdict", "status"), [(Verdict.ACK, "processed"), (Verdict.FAIL, "error")])
def test_individually_settled_messages_do_not_fill_store(node, verdict, status):
    client = node.create_client()
    for _ in range(12):
        client.put("OTHER", bytes(100_000))
    message_ids = client.put_many("Q", create_bodies(1000))
    bytes_before = get_used_bytes(node)
    for _ in message_ids:
        message = client.get("Q")
        client.settle(message, verdict)
    assert get_used_bytes(node) < bytes_before + 30 * len(message_ids)
    client.settle(message, verdict)
    assert {client.trace(message_id)[0].copies[0].status for message_id in message_ids[::37]} == {status}


def test_changing_single_message_entries_does_not_allocate_page_each(node):
    client, env = node.create_client(), node.broker.store.db.env
    for body in create_bodies(100):
        client.put("Q", body)
    node.broker.write_checkpoint()
    last_page = env.info()["last_pgno"]
    client.call(ChangeMessages("cancel", "Q"))
    node.broker.write_checkpoint()
    assert env.info()["last_pgno"] - last_page < 50


def test_unbatched_retries_are_delivered_when_due_and_never_early(node):
    client = node.create_client()
    for number in range(8):
        client.put("Q", bytes([number]))
    for message in client.get("Q", 8):
        client.retry(message, delay=10 + 0.41 * message.body[0])
    assert client.get("Q") == []
    node.run_until_idle(9.6)
    for number in range(8):
        node.run_until_idle(0.39)
        assert client.get("Q", 8) == []
        node.run_until_idle(0.02)
        assert [message.body[0] for message in client.get("Q", 8)] == [number]


def test_delayed_retries_take_no_memory_for_each_message(node):
    client = node.create_client()
    client.put_many("Q", [b""] * 20_000)
    while messages := client.get("Q", 1000):
        client.retry(messages, delay=60)
    node.restart()
    client = node.create_client()
    tracemalloc.start()
    assert client.get("Q") == []
    node.run_until_idle(61)
    assert len(client.get("Q")) == 1
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # A heap item for each message would take 40 bytes or more.
    assert peak_bytes < 20 * 20_000


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["max_bytes", "disk"])
def test_retries_with_distinct_reasons_fill_the_store_which_restarts_and_drains(network, limit):
    file_size = 12 * MIB
    options = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))}
    hq = network(CONFIG if limit == "max_bytes" else CONFIG.replace('max_bytes = "2MiB"\n', ""))["HQ"].start(**options)
    message_ids = hq.client.put_many("Q", create_bodies(10_000))

    def retry_all():
        while messages := hq.client.get("Q", 20):
            retries = []
            for message in messages:
                retries += build_settlements(message, Verdict.RETRY, 3600, message.id.ljust(900))
            hq.client.call(Settle(retries))

    for _ in range(2):
        with pytest.raises(qmgr.NoSpace, match=limit):
            retry_all()
        assert hq.get_status().used_bytes <= (2 * MIB if limit == "max_bytes" else file_size)
        hq.kill()
        hq.start(**options)
    drained_ids = drain_ids(hq.client)
    hq.client.call(ChangeMessages("retry", "Q"))
    assert sorted(drained_ids + drain_ids(hq.client)) == sorted(message_ids)
