"""The Python client's operations over `client_listen`."""

import asyncio
import io
import os
import subprocess
import sys

import msgspec
import pytest
import trio

import qmgr
from qmgr.api.messaging import Delivery, Get, Hello, ReadBody
from qmgr.protocols.network.python_client import MAX_UNSENT_BYTES
from tests.harness import wait_until
from tests.harness.client_listener import create_login
from tests.protocols.network.fixtures import RawClient, connect_remote, list_connections

pytestmark = pytest.mark.slow

FORKING_PROGRAM = """
import os, qmgr
with qmgr.connect() as client:
    client.put("ORDERS", b"before")
    (message,) = client.get("ORDERS")
    if os.fork() == 0:
        client.put("ORDERS", b"child")
        os._exit(0)
    assert os.wait()[1] == 0
    client.extend(message)
    client.ack(message)
"""


def test_messages_of_every_size_make_a_round_trip(node):
    bodies = [b"", b"small", os.urandom(300_000), os.urandom(20 << 20)]
    with connect_remote(create_login(node)) as client:
        assert client.node == "HQ"
        message_ids = [client.put("ORDERS", body, headers={"size": len(body)}) for body in bodies[:-1]]
        message_ids.append(client.put("ORDERS", io.BytesIO(bodies[-1]), headers={"size": len(bodies[-1])}))
        messages = []
        while len(messages) < len(bodies):
            messages += client.get("ORDERS", 10, wait=40)
        client.ack(messages)
    assert [(message.id, message.body, message.headers["size"]) for message in messages] == [
        (message_id, body, len(body)) for message_id, body in zip(message_ids, bodies, strict=True)
    ]
    assert node.get_queue("ORDERS").depth == 0


@pytest.mark.parametrize("library", ["trio", "asyncio"])
def test_async_client_puts_and_consumes(node, library):
    login = create_login(node)
    bodies = [b"%d" % number for number in range(2000)]

    async def exchange_messages():
        received_bodies = []
        async with qmgr.connect_async(login.qmgr_url, token=login.password) as client:
            await client.put("ORDERS", bodies[0], key="a")
            for body in bodies[1:]:
                client.put_nowait("ORDERS", body, key="a")
            async for message in client.consume("ORDERS", idle=40):
                received_bodies.append(message.body)
                message.ack()
                if len(received_bodies) == len(bodies):
                    break
        return received_bodies

    assert (trio.run(exchange_messages) if library == "trio" else asyncio.run(exchange_messages())) == bodies


def test_node_errors_keep_their_class_and_fields(node):
    with connect_remote(create_login(node)) as client:
        original_id = client.put("ORDERS", b"a", dedupe_key="remote-1")
        with pytest.raises(qmgr.DedupeConflict) as error:
            client.put("ORDERS", b"b", dedupe_key="remote-1")
        assert error.value.original_id == original_id
        with pytest.raises(qmgr.UnknownQueue):
            client.get("ORDRES")


def test_connection_is_listed_until_it_closes(node):
    login = create_login(node)
    with connect_remote(login) as client:
        client.put_many("ORDERS", [b"a", b"b", b"c"])
        messages = client.get("ORDERS", 3)
        client.ack(messages[0])
        (info,) = list_connections(node, login)
        assert (info.protocol, info.tls, info.address.partition(":")[0]) == ("qmgr", False, "127.0.0.1")
        assert f"process {os.getpid()} on " in info.client_name
        assert (info.published, info.delivered, info.unacked) == (3, 3, 2)
    wait_until(lambda: not list_connections(node, login))


def test_forked_child_does_not_displace_its_parent(node):
    login = create_login(node)
    environment = os.environ | {"QMGR_CONFIG": login.qmgr_url, "QMGR_TOKEN": login.password}
    subprocess.run([sys.executable, "-c", FORKING_PROGRAM], env=environment, check=True, timeout=60)
    assert [message.body for message in node.consume_messages("ORDERS", 1)] == [b"child"]


def test_client_that_does_not_read_leases_a_bounded_amount_and_resumes(node):
    message_count, body = 200, bytes(200_000)
    with RawClient(create_login(node), receive_buffer_size=4096) as raw_client:
        raw_client.authenticate()
        for number in range(message_count):
            raw_client.send_request(10 + number, Get("ORDERS", wait=600, lease=600))
        raw_client.send_request(2, Hello())
        assert raw_client.read_reply().number == 2
        node.client.put_many("ORDERS", [body] * message_count)
        # The bound allows for the kernel's send buffer. Another consumer gets all the other messages.
        other_count = message_count - 4 * MAX_UNSENT_BYTES // len(body)
        node.consume_messages("ORDERS", other_count)
        node.client.put_many("ORDERS", [body] * other_count)
        replies = [raw_client.read_reply() for _ in range(message_count)]
    assert sorted(reply.number for reply in replies if reply.error is None) == list(range(10, 10 + message_count))


def test_reads_of_a_client_that_does_not_read_wait_for_it(node):
    node.client.put("ORDERS", bytes(3 << 20))
    read_count = 40
    with RawClient(create_login(node), receive_buffer_size=4096) as raw_client:
        raw_client.authenticate().send_request(2, Get("ORDERS", lease=600))
        (delivery,) = msgspec.msgpack.decode(raw_client.read_reply().result, type=list[Delivery])
        for number in range(read_count):
            raw_client.send_request(10 + number, ReadBody("ORDERS", delivery.lease, 0))
        raw_client.send_request(3, Get("SECRET", wait=600))
        raw_client.send_request(4, Hello())
        wait_until(lambda: node.get_queue("SECRET").consumers)
        numbers = [raw_client.read_reply().number for _ in range(read_count + 1)]
    assert numbers.index(4) < read_count / 2
    assert [number for number in numbers if number != 4] == list(range(10, 10 + read_count))
