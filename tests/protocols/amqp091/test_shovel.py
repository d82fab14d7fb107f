"""RabbitMQ's shovel moves messages into and out of a node, with the definition in the manual."""

import json

import pika
import pytest

from tests.harness.client_listener import create_login, start_listening_node
from tests.harness.pages import read_blocks
from tests.harness.rabbitmq import run_rabbitmq
from tests.harness.waiting import wait_until

MESSAGE_COUNT = 500
NETWORK = """
insecure = true
[nodes.HQ]
client_listen = "<clients>"
[nodes.HQ.queues.ORDERS]
[systems.erp]
node = "HQ"
"""


def read_shovel_definition():
    (block,) = (block for block in read_blocks("docs/how-to/from-rabbitmq.md") if "set_parameter shovel" in block.text)
    return json.loads(block.text.split("'")[1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
def test_shovel_moves_messages_in_and_out(network, tmp_path):
    daemon = start_listening_node(network, NETWORK)
    node_url = create_login(daemon, system="erp", put=("ORDERS",), get=("ORDERS",)).amqp_url.removesuffix("/")
    definition = read_shovel_definition()
    with (
        run_rabbitmq(tmp_path / "rabbitmq") as rabbit,
        pika.BlockingConnection(pika.URLParameters(rabbit.url)) as connection,
    ):
        channel = connection.channel()
        for queue in "orders", "returned":
            channel.queue_declare(queue, durable=True)
        for number in range(MESSAGE_COUNT):
            properties = pika.BasicProperties("text/plain", headers={"number": number}, message_id=f"m{number}")
            channel.basic_publish("", "orders", b"order %d" % number, properties)

        rabbit.create_shovel("in", definition | {"dest-uri": node_url})
        daemon.wait_for_depth("ORDERS", MESSAGE_COUNT)
        rabbit.delete_shovel("in")

        reverse_route = {"src-uri": node_url, "src-queue": "ORDERS", "dest-uri": "amqp://", "dest-queue": "returned"}
        rabbit.create_shovel("out", definition | reverse_route)
        daemon.wait_for_depth("ORDERS", 0)
        wait_until(lambda: channel.queue_declare("returned", passive=True).method.message_count == MESSAGE_COUNT)
        deliveries = [channel.basic_get("returned", auto_ack=True) for _ in range(MESSAGE_COUNT)]
    assert [
        (body, properties.content_type, properties.message_id, properties.headers["number"])
        for _, properties, body in deliveries
    ] == [(b"order %d" % number, "text/plain", f"m{number}", number) for number in range(MESSAGE_COUNT)]
