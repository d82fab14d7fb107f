"""The console's pages for client connections, consumers and declared objects, with real clients."""

from contextlib import suppress

import pika
import pytest

import qmgr
from qmgr.api.connections import ListConnections
from qmgr.api.objects import ListObjects, ObjectList
from tests.harness.client_listener import create_login
from tests.harness.files import FAST_RETRIES
from tests.protocols.http.console.browser import PHONE

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

NETWORK = f"""insecure = true
managed_by = "HQ"
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
http = "<http>"
client_listen = "<clients>"
[nodes.HQ.queues.ORDERS]
[nodes.SHOP1]
client_listen = "<shop_clients>"
"""
MARKUP = "<img src=x onerror=alert(1)>/%2F #?* заказы" + "W" * 80


@pytest.fixture(scope="module")
def nodes(module_network):
    return module_network(NETWORK).start("HQ", "SHOP1")


@pytest.fixture
def open_channel():
    """Return a channel of a new AMQP 0-9-1 connection, which is closed after the test."""
    connections = []

    def open_amqp_channel(login, name):
        parameters = pika.URLParameters(f"{login.amqp_url}?heartbeat=0")
        parameters.client_properties = {"connection_name": name}
        connections.append(pika.BlockingConnection(parameters))
        return connections[-1].channel()

    yield open_amqp_channel
    for connection in connections:
        with suppress(pika.exceptions.AMQPError):
            connection.close()


def test_connections_and_consumers_are_listed_filtered_and_closed(nodes, open_channel, open_console):
    hq, _ = nodes
    tab, reader_tab = open_console(hq), open_console(hq, "read")
    tab.get_link("Clients").click()
    expect(tab.main).to_contain_text("No client is connected")
    hq.client.put_many("ORDERS", [b"a", b"b", b"c"])
    channel = open_channel(create_login(hq, "billing"), "invoice printer")
    channel.basic_qos(prefetch_count=2)
    channel.basic_consume("ORDERS", lambda *_: None, consumer_tag="printer-1")
    login = create_login(hq, "reports")
    with qmgr.connect(login.qmgr_url, token=login.password):
        connections, consumers = tab.get_card("Connections"), tab.get_card("AMQP consumers")
        expect(connections.locator("td[data-label=Protocol]")).to_have_text(["AMQP 0-9-1", "Python"])
        expect(connections.locator("td[data-label=Unacked]")).to_have_text(["2", ""])
        expect(connections).to_contain_text("invoice printer at 127.0.0.1:")
        for text in ("ORDERS", "printer-1", "manual ack", "paused"):
            expect(consumers).to_contain_text(text)
        reader_tab.navigate("clients")
        expect(reader_tab.main).to_contain_text("invoice printer")
        assert reader_tab.main.get_by_role("button").count() == 0

        tab.page.get_by_label("Filter clients").fill("BILLING")
        expect(connections.locator("tbody tr")).to_have_count(1)
        connections.get_by_role("button").click()
        expect(tab.page.get_by_role("dialog")).to_contain_text("Its 2 unacked messages will be redelivered")
        tab.confirm_dialog()
        expect(consumers).to_contain_text("No AMQP client consumes")
        assert [info.token for info in hq.client.call(ListConnections())] == ["reports"]
    assert len(hq.consume_messages("ORDERS", 3)) == 3


@pytest.mark.parametrize(("node_index", "device"), [(0, {}), (1, PHONE)], ids=["desktop", "phone, managed node"])
def test_declared_objects_are_shown_as_text_and_deleted(nodes, open_channel, open_console, node_index, device):
    node, queue, exchange = nodes[node_index], f"q {MARKUP}", f"x {MARKUP}"
    channel = open_channel(create_login(node), MARKUP)
    channel.exchange_declare(exchange, "topic", durable=True)
    channel.queue_declare(queue, durable=True, arguments={"x-max-length": 10})
    channel.queue_bind(queue, exchange, "orders.#")
    channel.confirm_delivery()
    for routing_key in ("orders.new", "prices.new"):
        channel.basic_publish(exchange, routing_key, b"x")
    channel.basic_consume(queue, lambda *_: None, consumer_tag=MARKUP)
    tab = open_console(nodes[0], **device)
    for section in ("clients", "objects"):
        tab.navigate(f"{section}?on={node.name}")
        expect(tab.main).to_contain_text(queue)
        assert tab.main.locator("img").count() == 0
        assert tab.fits_viewport(), section
    expect(tab.get_card("Declared queues")).to_contain_text("durable, x-max-length=10")
    expect(tab.get_card("Bindings")).to_contain_text("orders.#")
    expect(tab.get_row("(default)").get_by_role("button")).to_have_count(0)
    exchange_row = tab.get_card("Exchanges").locator("tbody tr").filter(has_text=exchange)
    expect(exchange_row.locator("td[data-label=Unroutable]")).to_have_text("1")

    for label in (f"Unbind {queue} from {exchange}", f"Delete exchange {exchange}", f"Delete queue {queue}"):
        button = tab.get_button(label)
        if device:
            button.tap()
        else:
            button.click()
        tab.confirm_dialog()
        expect(button).to_have_count(0)
        expect(tab.notification).to_contain_text("Deleted")
    assert node.client.call(ListObjects("*WWW*")) == ObjectList([], [], [])
