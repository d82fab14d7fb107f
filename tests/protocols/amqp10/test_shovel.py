"""RabbitMQ's shovel moves messages into a node and out of it over AMQP 1.0."""

import pika
import pytest

from tests.harness.client_listener import LISTENING_NODE, create_login, start_listening_node
from tests.harness.rabbitmq import run_rabbitmq
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.slow

#: More than the shovel's credit, and one body is larger than a frame.
BODIES = [str(index).encode() for index in range(1500)] + [bytes(range(256)) * 8000]


@pytest.fixture(scope="module")
def node(module_network):
    return start_listening_node(module_network, LISTENING_NODE + "[nodes.HQ.queues.PRICES]\n")


@pytest.fixture(scope="module")
def rabbit(tmp_path_factory):
    with run_rabbitmq(tmp_path_factory.mktemp("rabbitmq")) as broker:
        yield broker


@pytest.fixture
def rabbit_channel(rabbit):
    with pika.BlockingConnection(pika.URLParameters(f"{rabbit.url}/%2F?heartbeat=0")) as connection:
        yield connection.channel()


def create_shovel_uri(node):
    return create_login(node).amqp_url.removesuffix("/") + "?sasl=plain"


def test_shovel_moves_messages_in(node, rabbit, rabbit_channel):
    rabbit_channel.queue_declare("orders", durable=True)
    properties = pika.BasicProperties(headers={"shop": 7}, correlation_id="request-1", delivery_mode=2)
    for body in BODIES:
        rabbit_channel.basic_publish("", "orders", body, properties)
    source = {"src-uri": rabbit.url, "src-queue": "orders"}
    destination = {"dest-protocol": "amqp10", "dest-uri": create_shovel_uri(node), "dest-address": "ORDERS"}
    rabbit.create_shovel("in", source | destination)
    messages = []
    while len(messages) < len(BODIES):
        received_messages = node.client.get("ORDERS", len(BODIES), wait=60, lease=600)
        assert received_messages, f"only {len(messages)} messages arrived"
        messages += received_messages
    assert [message.body for message in messages] == BODIES
    assert (messages[0].headers["shop"], messages[0].correlation_id) == (7, "request-1")


def test_shovel_moves_messages_out(node, rabbit, rabbit_channel):
    # With a classic queue as its destination, the shovel omits acks of its 1.0 source, and then grants no more credit.
    rabbit_channel.queue_declare("prices", durable=True, arguments={"x-queue-type": "quorum"})
    message_ids = node.client.put_many("PRICES", BODIES, headers={"shop": 7}, correlation_id="request-1")
    source = {"src-protocol": "amqp10", "src-uri": create_shovel_uri(node), "src-address": "PRICES"}
    rabbit.create_shovel("out", source | {"dest-uri": rabbit.url, "dest-queue": "prices"})
    deliveries = rabbit_channel.consume("prices", auto_ack=True, inactivity_timeout=60)
    for expected_body in BODIES:
        _, properties, body = next(deliveries)
        assert body == expected_body
    assert (properties.headers["shop"], properties.correlation_id) == (7, "request-1")
    wait_until(lambda: node.client.trace(message_ids[-1])[0].copies[0].status == "processed")
