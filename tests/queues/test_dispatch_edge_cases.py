"""Edge cases of dispatch and of request and reply that depend on exact times or an exact order of events."""

import tracemalloc
from contextlib import closing

import pytest

import qmgr
from qmgr.api.messaging import Get, GetAnswer, Verdict
from qmgr.api.operating import ChangeMessages, ListMessages, PingChannels
from qmgr.client.prepared import prepare_messages
from qmgr.client.targets import TargetOptions
from qmgr.queues.dispatch import SCAN_LIMIT
from qmgr.store.database import MAX_JOURNALED_BYTES
from tests.harness.in_process import InProcessNode

CONFIG = """insecure = true
routes = [
    { class = "query", source = "till", destination = "erp" },
    { class = "stock", source = "erp", destination = "till" },
]
classes = { query = {}, stock = {} }
systems = { erp = { node = "HQ" }, till = { node = "HQ" } }
[nodes.HQ.queues.Q]
"""


@pytest.fixture
def node(tmp_path):
    node = InProcessNode(tmp_path, CONFIG)
    yield node
    node.close()


def send_request(client, timeout):
    put = prepare_messages(TargetOptions(None, "query", "till", (), None, timeout, awaits=True), [b""], {}, 100)
    client.send(put)
    return put.request.batches[0].id


def send_reply(client, request_id):
    return client.send(
        prepare_messages(TargetOptions(None, "stock", "erp", (), None, None, answers=request_id), [b"7"], {}, 100)
    )


def test_late_replies_and_unrouted_and_expired_messages_are_counted(node):
    client = node.create_client()
    request_id = send_request(client, 5)
    node.run_until_idle(6)
    send_reply(client, request_id)
    client.publish_many("stock", [b"", b""], source="till")
    counters = node.broker.queues.counters
    assert (counters.late_answers, counters.unrouted, counters.expired) == (1, 2, 1)


def test_stored_reply_survives_crash(node):
    request_id = send_request(node.create_client(), 5)
    send_reply(node.create_client(), request_id)
    node.restart()
    client = node.create_client()
    assert [message.body for message in client.decode_deliveries(client.call(GetAnswer(request_id, 0)))] == [b"7"]


def test_available_reply_leaves_no_pending_call(node):
    client = node.create_client()
    request_id = send_request(client, 5)
    send_reply(client, request_id)
    assert len(client.call(GetAnswer(request_id, 5))) == 1
    assert not client.session.pending_calls


def test_immediately_failed_ping_leaves_no_pending_call(tmp_path):
    node = InProcessNode(tmp_path, 'insecure = true\nnodes = { HQ = { address = "127.0.0.1:1414" }, SHOP1 = {} }')
    with closing(node):
        client = node.create_client()
        assert [result.round_trip for result in client.call(PingChannels("*"))] == [None, None]
        assert not client.session.pending_calls


def test_request_timeout_is_not_reset_by_restart(node):
    request_id = send_request(node.create_client(), 5)
    node.run_until_idle(6)
    node.restart()
    assert node.create_client().call(GetAnswer(request_id, 5)) == []


def test_key_released_during_get_passes_to_higher_priority(node):
    client = node.create_client()
    low_priority_id = client.put("Q", b"", key="a", priority=1)
    (delivery,) = client.get("Q")
    high_priority_id = client.put("Q", b"", key="a", priority=9)
    assert client.get("Q") == []
    client.settle(delivery, Verdict.RELEASE)
    client.call(ChangeMessages("delete", ids=[low_priority_id]))
    assert [message.id for message in client.get("Q")] == [high_priority_id]


def test_key_owner_is_preserved_across_restart(node):
    client = node.create_client()
    first_id, _ = client.put_many("Q", [b"", b""], key="a")
    for _ in range(2):
        client.fail(client.get("Q"), "test failure")
    client.call(ChangeMessages("retry", "Q"))
    client.retry(client.get("Q"), delay=5)
    node.restart()
    assert node.create_client().get("Q") == []
    node.run_until_idle(6)
    assert [message.id for message in node.create_client().get("Q", 10)] == [first_id]


def test_long_run_of_blocked_key_does_not_hide_later_messages(node):
    client = node.create_client()
    client.put_many("Q", [b""] * (2 * SCAN_LIMIT), key="a")
    other_id = client.put("Q", b"", key="b")
    client.retry(client.get("Q"), delay=3600)
    assert [message.id for message in client.get("Q")] == [other_id]
    client.call(ChangeMessages("delete", "Q"))
    last_id = client.put("Q", b"", key="a")
    assert [message.id for message in client.get("Q")] == [last_id]


def test_messages_behind_blocked_key_use_no_memory_and_keep_order(node):
    client = node.create_client()
    client.put("Q", b"", key="a")
    client.retry(client.get("Q"), delay=5)
    message_ids = client.put_many("Q", [qmgr.Outgoing(b"", {"key": "a"})] * 30_000)
    tracemalloc.start()
    assert client.get("Q") == []
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/qmgr/queues/*")])
    tracemalloc.stop()
    # Only the journal's unwritten changes remain allocated.
    assert sum(trace.size for trace in snapshot.traces) < 2 * MAX_JOURNALED_BYTES

    client.call(ChangeMessages("delete", ids=message_ids[:60] + message_ids[70:120]))
    node.run_until_idle(6)
    client.ack(client.get("Q"))
    for expected in message_ids[60:70] + message_ids[120:200]:
        (message,) = client.get("Q", 10)
        assert message.id == expected
        client.ack(message)


def test_messages_expired_behind_blocked_key_leave_no_rows(node):
    client = node.create_client()
    client.put("Q", b"", key="a")
    client.retry(client.get("Q"), delay=3600)
    row_counts = []
    for _ in range(6):
        client.put_many("Q", [b""] * 1024, key="a", expiry=5)
        assert client.get("Q") == []
        node.run_until_idle(6)
        row_counts.append(len(node.broker.store.db.open_table("notes").keys()))
    assert row_counts[-1] <= row_counts[1]


def test_moved_message_does_not_copy_rest_of_batch(node):
    client = node.create_client()
    bodies = [b"%d" % index for index in range(1024)]
    client.put_many("Q", [qmgr.Outgoing(body, {"key": body.decode()}) for body in bodies])
    client.settle(client.get("Q", 1024), Verdict.NO_HANDLER)
    assert node.broker.store.db.get_tree_bytes("blobs") < 100 * len(bodies)
    client.call(ChangeMessages("retry", "Q"))
    assert [(message.body, message.key) for message in client.get("Q", 1024)] == [
        (body, body.decode()) for body in bodies
    ]


def test_skipping_suspected_poison_message_preserves_its_position_and_key(node):
    client, failing_consumer = node.create_client(), node.create_client()
    suspected_id, same_key_id = client.put_many("Q", [b"", b""], key="a")
    failing_consumer.get("Q")
    node.broker.end_session(failing_consumer.session)
    unkeyed_id = client.put("Q", b"")
    assert [message.id for message in client.decode_deliveries(client.call(Get("Q", 10, past_suspects=True)))] == [
        unkeyed_id
    ]
    for expected in (suspected_id, same_key_id):
        (message,) = client.get("Q", 10)
        assert message.id == expected
        client.ack(message)


def test_retries_are_loaded_in_slices_after_restart_and_keep_keys(node, monkeypatch):
    client = node.create_client()
    client.put_many("Q", [qmgr.Outgoing(b"", {"key": str(index)}) for index in range(25)])
    client.retry(client.get("Q", 25), delay=3600)
    client.put("Q", b"", key="24")
    unkeyed_id = client.put("Q", b"")
    node.restart()
    monkeypatch.setattr("qmgr.queues.dispatch.SCAN_LIMIT", 10)
    result = node.broker.queues.local_queues["Q"].dispatcher.select_messages(10, is_prefetch=False, skip_suspects=False)
    assert (result.scanned_count, result.candidates) == (10, [])
    assert [message.id for message in node.create_client().get("Q", 10)] == [unkeyed_id]


def test_message_expired_under_lease_is_removed_at_restart(node):
    client = node.create_client()
    client.put("Q", b"", expiry=5)
    client.get("Q")
    node.run_until_idle(6)
    node.restart()
    node.run_until_idle()
    assert node.create_client().call(ListMessages("Q")).messages == []


def test_delivery_before_crash_counts_as_attempt(node):
    node.create_client().put("Q", b"")
    node.create_client().get("Q")
    node.restart()
    client = node.create_client()
    for action in ("cancel", "retry"):
        client.call(ChangeMessages(action, "Q"))
    assert client.get("Q")[0].attempt == 2
