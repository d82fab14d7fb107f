"""Messages that are put on one node arrive unchanged on another."""

import io
import os
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest

import qmgr
from tests.harness import wait_until
from tests.harness.files import TWO_NODES


@pytest.fixture(scope="module")
def nodes(module_network):
    return module_network(TWO_NODES).start("SHOP1", "HQ")


def test_message_keeps_id_body_and_fields(nodes):
    origin, hq = nodes
    message_id = origin.client.put("ORDERS@HQ", b"17", key="k", priority=7, correlation_id="c", reply_to="PRICES@SHOP1")
    (message,) = hq.consume_messages("ORDERS", 1)
    assert (message.id, message.body, message.key, message.priority) == (message_id, b"17", "k", 7)
    assert (message.correlation_id, message.reply_to, message.origin) == ("c", "PRICES@SHOP1", "SHOP1")
    assert (message.attempt, message.replayed, message.headers) == (1, False, {})


def test_every_header_type_round_trips(nodes):
    origin, hq = nodes
    headers = {
        "Заказ": "№1",
        "bytes": b"\xff",
        "numbers": [1, -2.5, 10**30, Decimal("19.90")],
        "flag": True,
        "times": [datetime(2027, 1, 5, tzinfo=UTC), datetime(2027, 1, 5, 9), date(2027, 1, 5), time(9, 30)],
        "zoned": datetime(2027, 1, 5, tzinfo=timezone(timedelta(hours=3))),
        "duration": timedelta(days=-1, microseconds=7),
        "map": {"none": None},
    }
    origin.client.put("ORDERS@HQ", b"", headers=headers)
    received_headers = hq.consume_messages("ORDERS", 1)[0].headers
    assert received_headers == headers
    assert received_headers["zoned"].utcoffset() == timedelta(hours=3)


@pytest.mark.parametrize("size", [0, 256 << 10, (256 << 10) + 1, 1 << 20, 9 << 20])
def test_bodies_around_every_size_threshold_arrive_intact(nodes, size):
    origin, hq = nodes
    body = os.urandom(size)
    ids = [
        origin.client.put("ORDERS@HQ", body),
        origin.client.put_nowait("ORDERS@HQ", body).result(),
        origin.client.put("ORDERS@HQ", io.BytesIO(body)),
        *origin.client.put_many("ORDERS@HQ", [b"a", body, b"b"]),
    ]
    messages = hq.consume_messages("ORDERS", 6)
    assert [message.id for message in messages] == ids
    assert [message.body for message in messages] == [body, body, body, b"a", body, b"b"]


def test_stream_of_puts_is_consumed_in_order(nodes):
    origin, hq = nodes
    pending_puts = [origin.client.put_nowait("ORDERS@HQ", b"%d" % number * 100) for number in range(30_000)]
    origin.client.flush()
    received_ids = []
    with hq.connect() as consumer:
        for message in consumer.consume("ORDERS"):
            received_ids.append(message.id)
            message.ack()
            if len(received_ids) == len(pending_puts):
                break
    assert received_ids == [put.result() for put in pending_puts]
    assert hq.get_queue("ORDERS").depth == 0


def test_repeated_dedupe_key_returns_original_id_and_stores_nothing(nodes):
    origin, hq = nodes
    first_id = origin.client.put("ORDERS@HQ", b"x", dedupe_key="order-1")
    keyed_messages = [qmgr.Outgoing(b"x", {"dedupe_key": key}) for key in ("order-1", "order-2", "order-2")]
    duplicate_id, second_id, third_id = origin.client.put_many("ORDERS@HQ", keyed_messages)
    last_id = origin.client.put("ORDERS@HQ", b"end")
    assert (duplicate_id, third_id) == (first_id, second_id)
    assert [message.id for message in hq.consume_messages("ORDERS", 3)] == [first_id, second_id, last_id]


def test_dedupe_conflict_fails_only_its_own_put_and_names_the_first_id(nodes):
    origin, hq = nodes
    client = origin.client
    first_id = client.put("ORDERS@HQ", b"monday", dedupe_key="prices.csv")
    with pytest.raises(qmgr.DedupeConflict) as raised:
        client.put_many("ORDERS@HQ", [b"tuesday"], dedupe_key="prices.csv")
    assert raised.value.original_id == first_id

    # With the lock held, no reply is handled, so the puts after the first share a batch.
    with client.accumulator.connection.lock:
        keys = ["a", "b", "prices.csv", "c", "b"]
        pending_puts = [client.put_nowait("ORDERS@HQ", b"tuesday", dedupe_key=key) for key in keys]
    assert pending_puts[1].batch is pending_puts[4].batch
    for wait_for_put in (client.flush, pending_puts.pop(2).result):
        with pytest.raises(qmgr.DedupeConflict) as raised:
            wait_for_put()
        assert raised.value.original_id == first_id
    *stored_ids, duplicate_id = (put.result() for put in pending_puts)
    assert duplicate_id == stored_ids[1]
    received_rows = [(message.id, message.dedupe_key) for message in hq.consume_messages("ORDERS", 4)]
    assert received_rows == list(zip([first_id, *stored_ids], ["prices.csv", "a", "b", "c"], strict=True))


def test_receipt_reports_ack_to_origin(nodes):
    origin, hq = nodes
    origin.client.put("ORDERS@HQ", b"1", dedupe_key="traced")
    hq.consume_messages("ORDERS", 1)
    wait_until(lambda: origin.client.trace("traced")[0].copies[0].remote_status == "processed")
