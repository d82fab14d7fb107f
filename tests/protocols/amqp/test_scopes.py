"""Each token scope against each operation, over both AMQP versions, on a real node."""

from contextlib import closing
from dataclasses import replace

import pytest

from qmgr.api.objects import DeclareExchange, DeclareQueue
from qmgr.api.tokens import RevokeToken
from tests.harness.client_listener import create_login, start_listening_node
from tests.protocols.amqp.blocking_clients import CLIENT_CLASSES, Amqp091Client, Amqp10Client, RefusedError

pytestmark = pytest.mark.slow

CONFIG = """
insecure = true
[nodes.HQ]
address = "<HQ>"
client_listen = "<clients>"
[nodes.HQ.queues]
ORDERS = {}
PRIVATE = {}
ORDERS_ALIAS = { target = "ORDERS" }
"app.alias" = { target = "PRIVATE" }
[nodes.SHOP1]
[nodes.SHOP1.queues.PRICES]

[systems]
till = { node = "HQ" }
erp = { node = "HQ" }
[classes.order]
[[routes]]
class = "order"
source = "till"
destination = "erp"
"""
#: The options of each token.
TOKENS = {
    "system": {"system": "till"},
    "put": {"system": "till", "put": ("ORDERS", "PRICES@SHOP1")},
    "get": {"system": "till", "get": ("ORDERS",)},
    "declare": {"system": "till", "declare": ("app.*",)},
    "operate": {},
}
SYSTEMS = {"system", "put", "get", "declare"}
ALL_TOKENS = set(TOKENS)


def send_to(queue):
    return lambda client: client.send_message(queue, b"x")


def consume_from(queue):
    return lambda client: client.open_consumer(queue)


def call_channel(method_name, *arguments):
    return lambda client: client.call_channel(method_name, *arguments)


#: By description: an operation, and the tokens that may perform it.
OPERATIONS = {
    "send to a plain queue": (send_to("ORDERS"), {"put", "operate"}),
    "send through an alias": (send_to("ORDERS_ALIAS"), {"put", "operate"}),
    "send to a remote queue": (send_to("PRICES@SHOP1"), {"put", "operate"}),
    "send to a queue with no grant": (send_to("PRIVATE"), {"operate"}),
    "send to an alias that matches the pattern": (send_to("app.alias"), {"operate"}),
    "send to another system's inbox": (send_to("erp"), {"operate"}),
    "send to a declared queue": (send_to("app.queue"), {"declare", "operate"}),
    "send to a declared queue outside the pattern": (send_to("other.queue"), {"operate"}),
    "consume from a plain queue": (consume_from("ORDERS"), {"get", "operate"}),
    "consume through an alias": (consume_from("ORDERS_ALIAS"), {"get", "operate"}),
    "consume from the own inbox": (consume_from("till"), ALL_TOKENS),
    "consume from another system's inbox": (consume_from("erp"), {"operate"}),
    "consume from an alias that matches the pattern": (consume_from("app.alias"), {"operate"}),
    "consume from DEAD": (consume_from("DEAD"), {"operate"}),
    "consume from a reserved queue": (consume_from("QMGR.RECEIPTS"), set()),
    "consume from a declared queue": (consume_from("app.queue"), {"declare", "operate"}),
    "consume from a declared queue outside the pattern": (consume_from("other.queue"), {"operate"}),
    "publish a class": (lambda client: client.publish_message("order", b"x", is_class=True), SYSTEMS),
    "subscribe to a class": (lambda client: client.subscribe("order", is_class=True), SYSTEMS),
    "publish to a topic": (lambda client: client.publish_message("app.news", b"x"), {"declare", "operate"}),
    "publish to a topic outside the pattern": (lambda client: client.publish_message("other.news", b"x"), {"operate"}),
    "subscribe to a topic": (lambda client: client.subscribe("app.news"), {"declare", "operate"}),
    "subscribe to a topic outside the pattern": (lambda client: client.subscribe("other.news"), {"operate"}),
    "use a temporary queue": (lambda client: client.send_message(client.create_temporary_queue(), b"x"), ALL_TOKENS),
}
VERSION_OPERATIONS = {
    Amqp091Client: {
        "get from a plain queue": (call_channel("basic_get", "ORDERS"), {"get", "operate"}),
        "purge a plain queue": (call_channel("queue_purge", "ORDERS"), {"get", "operate"}),
        "purge a declared queue": (call_channel("queue_purge", "app.queue"), {"declare", "operate"}),
        "declare a plain queue": (call_channel("queue_declare", "ORDERS"), {"put", "get", "operate"}),
        "declare a new queue": (call_channel("queue_declare", "app.new"), {"declare", "operate"}),
        "declare a queue outside the pattern": (call_channel("queue_declare", "other.new"), {"operate"}),
        "delete a declared queue": (call_channel("queue_delete", "app.deleted"), {"declare", "operate"}),
        "declare an exchange": (call_channel("exchange_declare", "app.exchange"), {"declare", "operate"}),
        "delete an exchange": (call_channel("exchange_delete", "other.deleted"), {"operate"}),
        "publish to an exchange": (call_channel("basic_publish", "app.exchange", "", b"x"), {"declare", "operate"}),
        "bind a declared queue": (call_channel("queue_bind", "app.queue", "app.exchange"), {"declare", "operate"}),
        "bind a queue with no grant": (call_channel("queue_bind", "PRIVATE", "app.exchange"), {"operate"}),
    },
    Amqp10Client: {
        "browse a plain queue": (lambda client: client.open_browser("ORDERS"), {"get", "operate"}),
        "browse another system's inbox": (lambda client: client.open_browser("erp"), {"operate"}),
    },
}


@pytest.fixture(scope="module")
def hq(module_network):
    hq = start_listening_node(module_network, CONFIG)
    for request in (
        *map(DeclareQueue, ("app.queue", "app.deleted", "other.queue")),
        *map(DeclareExchange, ("app.exchange", "other.deleted")),
    ):
        hq.client.call(request)
    return hq


def is_allowed(client, operation):
    with closing(client):
        try:
            operation(client)
        except RefusedError as error:
            assert error.is_forbidden, error
            return False
    return True


@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
@pytest.mark.parametrize("token_kind", TOKENS)
def test_token_may_perform_exactly_the_operations_of_its_scope(hq, client_class, token_kind):
    login, operations = create_login(hq, **TOKENS[token_kind]), OPERATIONS | VERSION_OPERATIONS[client_class]
    results = {name: is_allowed(client_class(login), operation) for name, (operation, _) in operations.items()}
    assert results == {name: token_kind in token_kinds for name, (_, token_kinds) in operations.items()}


@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_transaction_has_no_more_rights_than_its_token(hq, client_class):
    def send_in_transaction(client):
        client.send_message("ORDERS", b"x")
        client.commit()

    results = {
        token_kind: is_allowed(client_class(create_login(hq, **options), is_transactional=True), send_in_transaction)
        for token_kind, options in TOKENS.items()
    }
    assert {token_kind for token_kind, result in results.items() if result} == {"put", "operate"}


@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_read_token_and_wrong_credentials_cannot_connect(hq, client_class):
    login = create_login(hq)
    for refused_login in create_login(hq, scope="read"), replace(login, password="qmgr_x"), replace(login, user="x"):
        with pytest.raises(RefusedError) as error:
            client_class(refused_login)
        assert error.value.is_forbidden


@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_revocation_closes_the_tokens_connection(hq, client_class):
    login = create_login(hq)
    with closing(client_class(login)) as client:
        queue = client.create_temporary_queue()
        client.open_consumer(queue)
        hq.client.call(RevokeToken(login.user))
        with pytest.raises(RefusedError, match="has been revoked"):
            client.receive_message(queue)
    with pytest.raises(RefusedError):
        client_class(login)
