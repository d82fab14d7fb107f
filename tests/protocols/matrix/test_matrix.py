"""A message that is put through any interface at a shop is read through every other at the head office."""

import base64
import json
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import msgspec
import pika
import pytest

from qmgr.codecs.amqp10_types import decode_value
from tests.harness import amqp_clients
from tests.harness.client_listener import create_login
from tests.harness.files import FAST_RETRIES
from tests.protocols.http.fixtures import assert_success, create_http_client, lease_messages, settle_messages

pytestmark = pytest.mark.slow

DIRECTORY = Path(__file__).parent
INTERFACES = ["python", "cli", "http", "amqp091", "amqp10"]
NETWORK = f"""insecure = true
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
http = "<HQ_http>"
client_listen = "<HQ_clients>"
queues = {{ {", ".join(f"{name} = {{}}" for name in INTERFACES)}, REQUESTS = {{}}, REPLIES = {{}} }}
[nodes.SHOP1]
address = "<SHOP1>"
http = "<SHOP1_http>"
client_listen = "<SHOP1_clients>"
"""
TARGETS = [f"{name}@HQ" for name in INTERFACES]
LABEL_NAMES = "priority", "key", "dedupe_key", "correlation_id", "reply_to"
PROPERTIES = {
    "content_type": "application/x-receipt",
    "content_encoding": "identity",
    "message_id": "receipt-17",
    "type": "Продажа",
    "timestamp": "2026-03-01T14:00:05Z",
    "app_id": "till",
    "user_id": "cashier",
}
TIME = datetime.fromisoformat(PROPERTIES["timestamp"])


def build_message(sender):
    """Return the message that the interface `sender` puts, in the JSON form of the HTTP API."""
    # The command line sets only text headers, and pika encodes no floating-point number.
    headers = {"магазин": "№ 17"} | ({} if sender == "cli" else {"count": -3, "total": 1 << 40, "urgent": True})
    # A large body exceeds an AMQP frame and gets a batch of its own. rhea's body must fit a command-line argument.
    body = sender.encode() + bytes(range(256)) * (2 if sender == "amqp10" else 1200)
    return {
        "body_base64": base64.b64encode(body).decode(),
        "headers": headers,
        "priority": 7,
        "key": f"key of {sender}",
        "dedupe_key": sender,
        "correlation_id": "request-4",
        "reply_to": "REPLIES@SHOP1",
        "properties": PROPERTIES,
    }


def select_fields(message):
    """Return the fields of the JSON `message` that `build_message` sets."""
    properties = {name: message["properties"].get(name) for name in PROPERTIES}
    return {name: message[name] for name in ("body_base64", "headers", *LABEL_NAMES)} | {"properties": properties}


def open_http_client(node):
    return create_http_client(f"http://{node.network.get_address(f'{node.name}_http')}", create_login(node).password)


def connect_pika(node):
    return pika.BlockingConnection(pika.URLParameters(create_login(node, "cashier").amqp_url))


def run_rhea(node, mode, addresses, argument):
    login_json = json.dumps(asdict(create_login(node)))
    return amqp_clients.run_node_script(DIRECTORY / "rhea_client.js", mode, login_json, json.dumps(addresses), argument)


def put_with_python(shop, message):
    labels = {name: message[name] for name in LABEL_NAMES}
    body, properties = base64.b64decode(message["body_base64"]), PROPERTIES | {"timestamp": TIME}
    for target in TARGETS:
        shop.client.put(target, body, headers=message["headers"], properties=properties, **labels)


def put_with_cli(shop, message):
    options = [f"--{name.replace('_', '-')}={message[name]}" for name in LABEL_NAMES]
    options += [f"--header={name}={value}" for name, value in message["headers"].items()]
    options += [f"--property={name}={value}" for name, value in PROPERTIES.items()]
    for target in TARGETS:
        shop.run_cli("put", target, *options, input=base64.b64decode(message["body_base64"]))


def put_with_http(shop, message):
    batch = {"messages": [{name: value for name, value in message.items() if name != "priority"}]}
    with open_http_client(shop) as client:
        for target in TARGETS:
            assert_success(client.post(f"/v1/queues/{target}/batch", json=batch, params={"priority": 7}))


def put_with_amqp091(shop, message):
    properties = pika.BasicProperties(
        headers=message["headers"] | {"qmgr_key": message["key"], "qmgr_dedupe_key": message["dedupe_key"]},
        **{name: message[name] for name in ("priority", "correlation_id", "reply_to")},
        **PROPERTIES | {"timestamp": int(TIME.timestamp())},
    )
    with connect_pika(shop) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for target in TARGETS:
            channel.basic_publish("", target, base64.b64decode(message["body_base64"]), properties, mandatory=True)


def put_with_amqp10(shop, message):
    run_rhea(shop, "send", TARGETS, json.dumps(message))


def read_with_python(hq, count):
    return [
        {name: getattr(message, name) for name in ("headers", *LABEL_NAMES)}
        | msgspec.to_builtins({"body_base64": message.body, "properties": message.properties})
        for message in hq.consume_messages("python", count)
    ]


def read_with_cli(hq, count):
    return [json.loads(hq.run_cli("get", "cli", "--json").stdout) for _ in range(count)]


def read_with_http(hq, count):
    messages = []
    with open_http_client(hq) as client:
        while len(messages) < count:
            leased_messages = lease_messages(client, "http")
            assert_success(settle_messages(client, "ack", leased_messages))
            messages += leased_messages
    return messages


def read_with_amqp091(hq, count):
    messages = []
    with connect_pika(hq) as connection:
        channel = connection.channel()
        for _ in range(count):
            _, properties, body = channel.basic_get("amqp091", auto_ack=True)
            values, headers = vars(properties), properties.headers
            assert properties.timestamp == TIME.timestamp()
            labels = {"key": headers.pop("qmgr_key"), "dedupe_key": headers.pop("qmgr_dedupe_key")}
            properties = values | {"timestamp": PROPERTIES["timestamp"]}
            messages.append(
                values | labels | {"body_base64": base64.b64encode(body).decode(), "properties": properties}
            )
    return messages


def read_with_amqp10(hq, count):
    return [json.loads(line) for line in run_rhea(hq, "receive", ["amqp10"], count).splitlines()]


PUT_FUNCTIONS = put_with_python, put_with_cli, put_with_http, put_with_amqp091, put_with_amqp10
READ_FUNCTIONS = read_with_python, read_with_cli, read_with_http, read_with_amqp091, read_with_amqp10


@pytest.fixture(scope="module")
def nodes(module_network):
    return module_network(NETWORK).start("HQ", "SHOP1")


@pytest.fixture(scope="module")
def hq_with_messages(nodes):
    hq, shop = nodes
    for sender, put_message in zip(INTERFACES, PUT_FUNCTIONS, strict=True):
        put_message(shop, build_message(sender))
    return hq


@pytest.mark.parametrize(
    ("reader", "read_messages"), list(zip(INTERFACES, READ_FUNCTIONS, strict=True)), ids=INTERFACES
)
def test_message_from_each_interface_is_intact(hq_with_messages, reader, read_messages):
    hq_with_messages.wait_for_depth(reader, len(INTERFACES))
    messages = [select_fields(message) for message in read_messages(hq_with_messages, len(INTERFACES))]
    assert messages == [build_message(sender) for sender in INTERFACES]


def test_jms_selects_reads_and_answers_python_messages(nodes):
    hq, shop = nodes
    options = {"headers": {"count": 3}, "key": "till-1", "reply_to": "REPLIES"}
    properties = {"type": "sale", "timestamp": TIME}
    shop.client.put("REQUESTS@HQ", b"not selected", properties={"type": "refund"})
    for message_id, content_type in ("text", "text/plain"), ("json", "application/json"), ("raw", None):
        properties |= {"message_id": message_id, "content_type": content_type}
        shop.client.put("REQUESTS@HQ", "чай".encode(), properties=properties, **options)
    login = create_login(hq)
    selector = "JMSType = 'sale' AND count = 3 AND JMSMessageID LIKE 'ID:AMQP\\_NO\\_PREFIX:%' ESCAPE '\\'"
    arguments = f"amqp://{login.host}:{login.port}", login.user, login.password, "REQUESTS", selector, 3
    output = amqp_clients.run_java_program("jms", DIRECTORY / "JmsRelay.java", *arguments)
    assert output.splitlines() == [
        f"{body}|ID:AMQP_NO_PREFIX:{message_id}|sale|{int(TIME.timestamp()) * 1000}|3|till-1"
        for body, message_id in (("text чай", "text"), ("text чай", "json"), ("bytes 6", "raw"))
    ]
    *replies, map_message = hq.consume_messages("REPLIES", 4)
    assert [reply.correlation_id for reply in replies] == ["text", "json", "raw"]
    assert (replies[0].body.decode(), replies[0].headers) == ("принято", {"total": 1 << 40})
    assert (replies[0].properties.content_type, replies[0].properties.type) == ("text/plain", "receipt")
    assert map_message.properties.content_type == "application/x-amqp-1.0-body"
    assert decode_value(map_message.body)[0].value == {"count": 3}
