"""The commands, endpoints and metrics of declared objects, on running nodes with an AMQP client."""

import json
from urllib.parse import quote

import pika
import pytest

from tests.harness.client_listener import create_login
from tests.harness.waiting import wait_until
from tests.protocols.http.fixtures import assert_success, create_http_client

pytestmark = pytest.mark.slow

NETWORK = """
insecure = true
managed_by = "HQ"
routes = [{ class = "price", source = "erp", destination = "till" }]
classes = { price = {} }
systems = { erp = { node = "HQ" }, till = { node = "SHOP" } }
[nodes.HQ]
address = "<HQ>"
[nodes.SHOP]
client_listen = "<clients>"
http = "<http>"
"""


@pytest.fixture(scope="module")
def nodes(module_network):
    return module_network(NETWORK).start("HQ", "SHOP")


@pytest.fixture(scope="module")
def shop(nodes):
    return nodes[1]


@pytest.fixture
def channel(shop):
    login = create_login(shop, system="till", declare=("*",))
    with pika.BlockingConnection(pika.URLParameters(login.amqp_url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def declare_objects(channel, prefix):
    """Declare an exchange with one bound queue, and publish one routed and one unroutable message."""
    exchange, queue = f"{prefix}.events", f"{prefix}@host/[1]"
    channel.exchange_declare(exchange, "topic", durable=True)
    channel.queue_declare(queue, durable=True, arguments={"x-max-length": 5})
    channel.queue_bind(queue, exchange, "order.*")
    channel.basic_publish(exchange, "order.new", b"routed")
    channel.basic_publish(exchange, "other", b"unroutable")
    return exchange, queue


def test_commands_list_and_delete_objects(shop, channel):
    exchange, queue = declare_objects(channel, "cli")
    assert shop.run_cli("queue", "list", queue).stdout.split()[-1] == "declared"
    assert "x-max-length=5" in shop.run_cli("queue", "list", "--declared", "cli*").stdout
    exchange_row = shop.run_cli("exchange", "list", exchange).stdout.splitlines()[1]
    assert exchange_row.split()[:6] == [exchange, "topic", "1", "2", "1", "durable"]
    assert "order.*" in shop.run_cli("binding", "list", queue).stdout
    assert "There is no binding" in shop.run_cli("binding", "delete", exchange, queue, status=1).stderr
    assert "Deleted 1" in shop.run_cli("binding", "delete", exchange, queue, "--routing-key", "order.*").stdout
    shop.run_cli("exchange", "delete", exchange, "--if-unused")
    assert "is not empty" in shop.run_cli("queue", "delete", queue, "--if-empty", status=1).stderr
    shop.run_cli("queue", "delete", queue)
    assert "There is no declared queue" in shop.run_cli("queue", "delete", queue, status=1).stderr
    assert [event["count"] for event in shop.read_log_events("queue deleted") if event["queue"] == queue] == [1]


def test_manager_lists_and_deletes_a_shops_exclusive_queue(nodes, channel):
    hq, queue = nodes[0], channel.queue_declare("", exclusive=True).method.queue
    listing = hq.run_cli("queue", "list", "--declared", "amq.gen-*", "--on", "SHOP", "--json").stdout
    assert [(info["name"], info["exclusive"]) for info in json.loads(listing)] == [(queue, True)]
    hq.run_cli("queue", "delete", queue, "--on", "SHOP")
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="404"):
        channel.queue_declare(queue, passive=True)


def test_http_lists_uses_and_deletes_objects(shop, channel):
    exchange, queue = declare_objects(channel, "http")
    url, quoted_queue = f"http://{shop.network.get_address('http')}", quote(queue, safe="")
    tokens = {
        "operator": create_login(shop),
        "owner": create_login(shop, system="till", declare=("http@*",)),
        "other": create_login(shop, system="till", declare=("other*",)),
    }
    for name, expected_status in ("other", 403), ("owner", 200):
        with create_http_client(url, tokens[name].password) as http:
            assert http.post(f"/v1/queues/{quoted_queue}/get").status_code == expected_status
    with create_http_client(url, tokens["operator"].password) as http:
        exclusive_queue = channel.queue_declare("", exclusive=True).method.queue
        metrics = http.get("/metrics").text
        assert queue in metrics and exclusive_queue not in metrics
        assert f'qmgr_exchange_published_total{{exchange="{exchange}"}} 2.0' in metrics
        assert f'qmgr_exchange_unroutable_total{{exchange="{exchange}"}} 1.0' in metrics
        for path, field_name, expected_value, delete_path in [
            ("bindings", "routing_key", "order.*", f"{exchange}/{quoted_queue}?routing_key=order.*"),
            ("exchanges", "type", "topic", exchange),
            ("declared-queues", "arguments", {"x-max-length": 5}, quoted_queue),
        ]:
            assert [info[field_name] for info in http.get(f"/v1/{path}?pattern=http*").json()] == [expected_value]
            assert_success(http.delete(f"/v1/{path}/{delete_path}"))
            assert http.get(f"/v1/{path}?pattern=http*").json() == []


def test_queue_that_is_bound_to_a_class_gets_another_nodes_messages_across_a_crash(nodes):
    hq, shop = nodes
    parameters = pika.URLParameters(create_login(shop, system="till", declare=("prices",)).amqp_url)
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        channel.queue_declare("prices", durable=True)
        channel.queue_bind("prices", "price")
    shop.kill()
    message_id = hq.client.publish("price", b"1.99", source="erp")
    shop.start()
    shop.wait_for_depth("prices", 1)
    with pika.BlockingConnection(parameters) as connection:
        assert connection.channel().basic_get("prices", auto_ack=True)[2] == b"1.99"

    def has_both_receipts():
        statuses = {copy.destination: copy.remote_status for copy in hq.client.trace(message_id)[0].copies}
        return statuses == {"till": "processed", "prices@SHOP": "processed"}

    wait_until(has_both_receipts)
    assert shop.get_queue("till").depth == 0
