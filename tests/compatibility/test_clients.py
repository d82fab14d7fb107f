"""A client of one release works with a node of the other, although only the new release has mixed batches."""

import pytest

import qmgr
from qmgr.codecs.values import Described
from tests.codecs.messages import parse_amqp091, parse_amqp10
from tests.compatibility.fleet import MixedVersionFleet

pytestmark = pytest.mark.slow

NETWORK_FILE = """insecure = true
classes = { sale = {}, refund = {} }
systems = { till = { node = "NODE" }, erp = { node = "NODE" } }
routes = [
    { class = "sale", source = "till", destination = "erp" },
    { class = "refund", source = "till", destination = "erp" },
]
[nodes.NODE]
"""
MESSAGE_CLASSES = ["sale", "sale", "refund"] * 100


def publish_messages(client):
    # With the lock held, no reply is handled, so the puts after the first may share a batch.
    with client.accumulator.connection.lock:
        puts = [
            client.publish_nowait(name, b"%d" % index, source="till", expiry=3600 + index, dedupe_key=str(index))
            for index, name in enumerate(MESSAGE_CLASSES)
        ]
    return [
        [put.result(), name, "till", index] for index, (put, name) in enumerate(zip(puts, MESSAGE_CLASSES, strict=True))
    ]


def consume_messages(client, count):
    consumed_rows = []
    for message in client.consume("erp", idle=30):
        consumed_rows.append([message.id, message.message_class, message.source, int(message.body)])
        message.ack()
        if len(consumed_rows) == count:
            break
    client.flush()
    return consumed_rows


def test_released_client_consumes_a_mixed_batch(network, release_directory):
    fleet = MixedVersionFleet(network(NETWORK_FILE.replace("NODE", "NEW")), release_directory)
    fleet.start("NEW")
    expected = fleet.call("NEW", publish_messages)
    assert len({row[0][:-4] for row in expected}) == 2
    assert fleet.call_with_released_client("NEW", consume_messages, len(expected)) == expected
    assert fleet.network["NEW"].get_queue("erp").depth == 0


def put_amqp_messages(client):
    fields_of_messages = [
        parse_amqp091(headers={"n": 1}).fields,
        parse_amqp10(Described(0x74, {"n": 2})).fields,
        {"headers": {"n": 3}, "properties": {"type": "sale"}},
    ]
    client.put_many("erp", [qmgr.Outgoing(b"", fields) for fields in fields_of_messages * 700])


def consume_headers(client, count):
    consumed_headers = []
    while len(consumed_headers) < count:
        messages = client.get("erp", count, wait=30)
        consumed_headers += [message.headers for message in messages]
        client.ack(messages)
    return consumed_headers


def test_released_client_reads_the_headers_of_amqp_messages(network, release_directory):
    fleet = MixedVersionFleet(network(NETWORK_FILE.replace("NODE", "NEW")), release_directory)
    fleet.start("NEW")
    put_amqp_messages(fleet.network["NEW"].client)
    assert fleet.call_with_released_client("NEW", consume_headers, 2100) == [{"n": 1}, {"n": 2}, {"n": 3}] * 700


def test_new_client_publishes_to_a_released_node(network, release_directory):
    fleet = MixedVersionFleet(network(NETWORK_FILE.replace("NODE", "OLD")), release_directory)
    fleet.start("OLD")
    client = fleet.network["OLD"].connect()
    expected = publish_messages(client)
    assert consume_messages(client, len(expected)) == expected
