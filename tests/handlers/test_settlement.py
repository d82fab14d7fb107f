"""Gets, leases and settlements on running nodes: statuses, ordering keys, lost leases and poison messages."""

import pytest

import qmgr
from tests.handlers.bus import change_messages, get_statuses, list_queue_messages, wait_for_copy
from tests.harness import wait_until


def put_keyed_messages(node, queue, keys, **options):
    return node.client.put_many(queue, [qmgr.Outgoing(b"", {"key": key}) for key in keys], **options)


def get_ids(messages):
    return [message.id for message in messages]


def test_incoming_message_passes_through_each_status(nodes):
    hq, shop, _ = nodes
    sent_id = shop.client.put("B@HQ", b"")
    wait_for_copy(shop, sent_id, "B@HQ", status="sent", remote_status=None)
    wait_for_copy(hq, sent_id, "B@HQ", status="new", reason="no consumer is attached")
    other_id = hq.client.put("B", b"")
    (message,) = hq.client.get("B")
    assert get_statuses(hq, "B") == {sent_id: "processing", other_id: "awaiting_processing"}
    hq.client.ack(message)
    wait_for_copy(hq, sent_id, "B@HQ", status="processed")
    assert wait_for_copy(shop, sent_id, "B@HQ", status="sent", remote_status="processed").updated_at


def test_delayed_retry_blocks_only_its_key(nodes):
    hq, shop, _ = nodes
    a1_id, a2_id, b1_id, b2_id = put_keyed_messages(shop, "A@HQ", "aabb")
    first_message, second_message = hq.client.get("A", 10, wait=40)
    assert get_ids([first_message, second_message]) == [a1_id, b1_id]
    hq.client.retry(first_message, delay=3600)
    hq.client.fail(second_message, "test failure")
    assert get_ids(hq.consume_messages("A", 1)) == [b2_id]
    assert hq.client.get("A", 10) == []

    assert change_messages(hq, "retry", ids=[a1_id]).count == 1
    (redelivered_message,) = hq.client.get("A", 10)
    assert (redelivered_message.id, redelivered_message.attempt) == (a1_id, 2)
    hq.client.ack(redelivered_message)
    assert get_ids(hq.consume_messages("A", 1)) == [a2_id]


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_removing_delayed_retry_releases_key(nodes, action):
    hq, _, _ = nodes
    first_id, second_id = put_keyed_messages(hq, "A", "aa")
    hq.client.retry(hq.client.get("A", 10), delay=3600)
    change_messages(hq, action, ids=[first_id])
    assert get_ids(hq.consume_messages("A", 1)) == [second_id]


def test_purge_and_expiry_release_key(nodes):
    hq, _, _ = nodes
    put_keyed_messages(hq, "A", "aaa")
    hq.client.retry(hq.client.get("A", 10), delay=3600)
    assert change_messages(hq, "delete", "A").count == 3
    expiring_id = hq.client.put("A", b"", key="a", expiry=0.2)
    hq.client.retry(hq.client.get("A"), delay=3600)
    (unexpiring_id,) = put_keyed_messages(hq, "A", "a")
    assert get_ids(hq.consume_messages("A", 1)) == [unexpiring_id]
    wait_for_copy(hq, expiring_id, "A@HQ", status="cancelled", reason="expired")


def test_lost_leases_are_redelivered_isolated_and_in_key_order(nodes):
    hq, _, _ = nodes
    a1_id, b1_id, a2_id = put_keyed_messages(hq, "A", "aba")
    consumer = hq.connect()
    assert get_ids(consumer.get("A", 10)) == [a1_id, b1_id]
    consumer.disconnect()
    for expected, attempt in [(a1_id, 2), (b1_id, 2), (a2_id, 1)]:
        (message,) = hq.client.get("A", 10, wait=40)
        assert (message.id, message.attempt) == (expected, attempt)
        hq.client.ack(message)


def test_late_ack_cannot_settle_another_lease(nodes):
    hq, _, _ = nodes
    sent_id = hq.client.put("A", b"")
    slow_consumer = hq.connect()
    (first_message,) = slow_consumer.get("A", lease=0.05)
    (second_message,) = hq.client.get("A", wait=40)
    assert (second_message.id, second_message.attempt, second_message.reason) == (
        sent_id,
        2,
        "its lease of 0.05s expired",
    )
    with pytest.raises(qmgr.LeaseLost):
        slow_consumer.ack(first_message)
    assert get_statuses(hq, "A") == {sent_id: "processing"}
    hq.client.fail(second_message, "test failure")
    with pytest.raises(qmgr.LeaseLost):
        slow_consumer.ack(first_message)
    assert get_statuses(hq, "A") == {sent_id: "error"}
    slow_consumer.close()


def test_late_ack_of_unleased_message_succeeds_and_is_idempotent(nodes):
    hq, _, _ = nodes
    sent_id = hq.client.put("A", b"")
    (message,) = hq.client.get("A", lease=0.05)
    wait_until(lambda: get_statuses(hq, "A")[sent_id] != "processing")
    hq.client.ack(message)
    hq.client.ack(message)
    assert get_statuses(hq, "A") == {}


def test_out_of_order_acks_retries_and_keys_survive_crash(nodes):
    hq, _, _ = nodes
    sent_ids = put_keyed_messages(hq, "A", [None] * 5 + ["a", "a", "b", "b"])
    messages = hq.client.get("A", 10)
    hq.client.ack([messages[3], messages[1]])
    hq.client.retry(messages[5], delay=3600)
    hq.kill()
    hq.start()
    hq.client.ack([messages[1], messages[4]])
    redelivered_messages = hq.client.get("A", 10)
    assert [(message.id, message.attempt) for message in redelivered_messages] == [
        (sent_ids[index], 2) for index in (0, 2, 7)
    ]
    hq.client.ack(redelivered_messages)
    assert get_ids(hq.consume_messages("A", 1)) == [sent_ids[8]]
    assert hq.client.get("A", 10) == []


def test_poison_message_fails_and_rest_of_batch_is_processed(nodes):
    hq, shop, _ = nodes
    sent_ids = shop.client.put_many("A@HQ", [b"ok", b"poison", b"ok", b"ok"])
    hq.wait_for_depth("A", 4)
    processed_ids, disconnect_count = [], 0
    while hq.get_queue("A").depth:
        consumer = hq.connect()
        messages = consumer.get("A", 10)
        while messages and all(message.body == b"ok" for message in messages):
            consumer.ack(messages)
            processed_ids += get_ids(messages)
            messages = consumer.get("A", 10)
        disconnect_count += bool(messages)
        consumer.disconnect()
    assert processed_ids == [sent_ids[0], *sent_ids[2:]]
    assert [(message.id, message.status, message.attempts) for message in list_queue_messages(hq, "A")] == [
        (sent_ids[1], "error", disconnect_count)
    ]
    assert "max_attempts" in wait_for_copy(shop, sent_ids[1], "A@HQ", remote_status="error").reason
