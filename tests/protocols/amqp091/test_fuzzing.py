"""Any sequence of frames gets well-formed replies, and leaves the node consistent."""

import logging
from random import Random

import pytest
from pamqp import frame
from pamqp.commands import Basic, Channel, Confirm, Connection, Exchange, Queue, Tx

from qmgr.maintenance.verify import verify_database
from tests.protocols.amqp091.frame_client import FrameClient, encode_publish, list_bodies

ARGUMENTS = {"x-dead-letter-exchange": "events", "x-message-ttl": 5000, "x-max-length": 3}
METHODS = [
    Exchange.Declare(exchange="events", exchange_type="topic"),
    Exchange.Bind(destination="amq.fanout", source="events", routing_key="#"),
    Exchange.Delete(exchange="events"),
    Queue.Declare(queue="jobs", arguments=ARGUMENTS),
    Queue.Declare(exclusive=True, auto_delete=True),
    Queue.Bind(queue="jobs", exchange="events", routing_key="a.*"),
    Queue.Bind(exchange="amq.headers", arguments={"x-match": "any", "n": 1}),
    Queue.Unbind(queue="jobs", exchange="events", routing_key="a.*"),
    Queue.Purge(queue="jobs"),
    Queue.Delete(queue="jobs"),
    Basic.Qos(prefetch_count=2),
    Basic.Qos(prefetch_count=1, global_=True),
    Basic.Consume(queue="jobs"),
    Basic.Consume(queue="ORDERS", consumer_tag="tag", arguments={"x-selector": "n = 1"}),
    Basic.Consume(queue="amq.rabbitmq.reply-to", no_ack=True),
    Basic.Cancel("tag"),
    Basic.Get(queue="ORDERS"),
    Basic.Get(queue="jobs", no_ack=True),
    Basic.Ack(0, multiple=True),
    Basic.Ack(1),
    Basic.Nack(0, multiple=True, requeue=False),
    Basic.Reject(1, requeue=True),
    Basic.Recover(requeue=True),
    Confirm.Select(),
    Tx.Select(),
    Tx.Commit(),
    Tx.Rollback(),
    Channel.Close(200, "", 0, 0),
]
OPERATIONS = [frame.marshal(method, 1) for method in METHODS] + 3 * [
    encode_publish("ORDERS", b"order", headers={"n": 1, "list": [1.5, {"a": None}]}, priority=3, expiration="900"),
    encode_publish("a.b", b"event", exchange="events", mandatory=True, headers={"CC": ["a.c"], "x-delay": 500}),
    encode_publish("jobs", bytes(5000), reply_to="replies", headers={"qmgr_key": "k"}),
    encode_publish("", b"", exchange="amq.headers", headers={"n": 1}),
    encode_publish("SMALL", b"x"),
]


def mutate_bytes(random, data):
    """Overwrite up to three bytes, mostly after the frame header, so that the frame reaches its handler."""
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        offset = random.randrange(0 if random.random() < 0.1 else 7, min(len(data), 120))
        data[offset] = random.choice([0, 1, 0x7F, 0xFF, data[offset] ^ 1 << random.randrange(8)])
    return bytes(data)


def run_connection(node, token, random, mutation_rate):
    client = FrameClient(node, token).open()
    for _ in range(30):
        operations = random.choices(OPERATIONS, k=random.randint(1, 4))
        data = b"".join(mutate_bytes(random, item) if random.random() < mutation_rate else item for item in operations)
        client.endpoint.receive_data(data)
        node.run_until_idle(random.choice([0, 0, 0.4]))
        reply_ids = take_method_ids(client.transport.data)
        if Connection.Close.index in reply_ids:
            assert reply_ids[-1] == Connection.Close.index and client.transport.is_closed
            break
        if Channel.Close.index in reply_ids or Channel.CloseOk.index in reply_ids:
            client.endpoint.receive_data(frame.marshal(Channel.CloseOk(), 1) + frame.marshal(Channel.Open(), 1))
    client.disconnect()


def take_method_ids(data):
    """Remove the frames from `data`, check their framing, and return the ids of the methods among them."""
    method_ids = []
    while data:
        frame_size = int.from_bytes(data[3:7]) + 8
        assert data[0] in (1, 2, 3) and data[frame_size - 1] == 0xCE
        if data[0] == 1:
            method_ids.append(int.from_bytes(data[7:11]))
        del data[:frame_size]
    return method_ids


@pytest.mark.slow
@pytest.mark.parametrize(("mutation_rate", "connection_count"), [(0, 100), (0.1, 200), (0.6, 400)])
def test_node_tolerates_random_and_mutated_frames(node, caplog, mutation_rate, connection_count):
    token, random = node.create_token(), Random(connection_count)
    for _ in range(connection_count):
        run_connection(node, token, random, mutation_rate)
    assert not [record.getMessage() for record in caplog.records if record.levelno >= logging.CRITICAL]
    node.broker.write_checkpoint()
    assert not verify_database(node.broker.store.db).findings
    node.restart()
    client = FrameClient(node, token).open()
    client.publish("INVOICES", b"last")
    assert list_bodies(client.consume("INVOICES"))[-1:] == [b"last"]


@pytest.mark.slow
def test_node_tolerates_mutated_handshakes(node):
    token, random = node.create_token(), Random(0)
    start_ok = Connection.StartOk({"capabilities": {"a": True}}, response=f"\0{token.name}\0{token.token}")
    handshake = [frame.marshal(method, 0) for method in (start_ok, Connection.TuneOk(5, 8192, 0), Connection.Open())]
    last_method_ids = set()
    for iteration in range(300):
        client = FrameClient(node, token)
        for index, data in enumerate(handshake):
            client.endpoint.receive_data(mutate_bytes(random, data) if index == iteration % 3 else data)
        client.disconnect()
        last_method_ids.update(take_method_ids(client.transport.data)[-1:])
    assert last_method_ids - {Connection.Tune.index} == {Connection.Close.index, Connection.OpenOk.index}
