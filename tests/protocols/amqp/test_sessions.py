"""Authentication, quotas, listings and the closing of AMQP sessions."""

import pytest
import trio

from qmgr.api.connections import CloseConnections, ListConnections, ListConsumers
from qmgr.api.objects import DeclareQueue, ListObjects
from qmgr.api.tokens import RevokeToken, Scope
from qmgr.errors import BadRequest, Conflict, Forbidden, NotFound, QuotaExceeded, Unauthorized
from qmgr.protocols.amqp.interfaces import Outcome
from qmgr.protocols.amqp.limits import Resource
from qmgr.protocols.amqp.prefetch import PrefetchLimit
from tests.harness.gateway import create_bodies, list_bodies


def test_authentication_needs_the_name_and_the_secret_of_one_token(node):
    token, other_token = node.create_token(), node.create_token()
    assert node.gateway.authenticate(token.name, token.token.encode()).token.name == token.name
    for user_name, password in (other_token.name, token.token), (token.name, "qmgr_wrong"), ("", ""):
        with pytest.raises(Unauthorized):
            node.gateway.authenticate(user_name, password.encode())


def test_read_token_opens_no_session(node):
    with pytest.raises(Forbidden):
        node.connect(node.create_token(Scope.READ))
    assert node.call(ListConnections()) == []


def test_system_token_cannot_make_an_operators_request(node):
    with pytest.raises(Forbidden):
        node.connect(node.create_token(Scope.SYSTEM, system="till")).call(ListObjects())


@pytest.mark.parametrize("cause", ["revoked", "operator", "shutdown"])
def test_node_closes_a_connection_and_requeues_its_messages(node, cause):
    token = node.create_token()
    client = node.connect(token)
    client.publish("ORDERS", b"1")
    client.consume("ORDERS")
    sink = client.consume(client.call(DeclareQueue(exclusive=True)).name)
    if cause == "shutdown":
        trio.run(node.registry.stop)
    else:
        node.call(RevokeToken(token.name) if cause == "revoked" else CloseConnections(token=token.name))
    assert (client.close_cause, sink.error) == (cause, None)
    assert node.call(ListConnections()) == node.call(ListObjects()).queues == []
    assert [quota.total for quota in node.registry.quotas.values()] == [0] * len(Resource)
    assert list_bodies(node, "ORDERS") == [b"1"]


def test_close_request_selects_one_connection(node):
    clients = [node.connect(), node.connect()]
    connection_id = node.call(ListConnections())[1].id
    assert [info.id for info in node.call(CloseConnections(connection_id))] == [connection_id]
    assert [client.close_cause for client in clients] == [None, "operator"]
    with pytest.raises(NotFound):
        node.call(CloseConnections(connection_id))
    with pytest.raises(BadRequest):
        node.call(CloseConnections())


@pytest.mark.parametrize("resource", Resource)
def test_token_at_its_quota_does_not_lock_out_another(node, resource):
    client, quota = node.connect(), node.registry.quotas[resource]
    amount = quota.capacity
    while amount:
        try:
            client.session.acquire_resource(resource, amount)
        except QuotaExceeded:
            amount //= 2
    assert "exhausted" in next(node.registry.quota_monitor.get_problems()).text
    node.connect().session.acquire_resource(resource)
    client.close()
    assert quota.total <= 2


def test_client_id_is_unique_within_a_token(node):
    token = node.create_token()
    first_client, second_client = node.connect(token), node.connect(token)
    first_client.session.set_client_name("billing", is_unique=True)
    node.connect().session.set_client_name("billing", is_unique=True)
    with pytest.raises(Conflict):
        second_client.session.set_client_name("billing", is_unique=True)
    first_client.close()
    second_client.session.set_client_name("billing", is_unique=True)


def test_listings_and_metrics_count_messages(node, client):
    client.session.set_client_name("billing")
    client.publish("ORDERS", *create_bodies(5))
    sink = client.consume("ORDERS", prefetch_limits=[PrefetchLimit(2)])
    client.settle(sink.messages[:1], Outcome.ACCEPT)
    (connection,) = node.call(ListConnections())
    assert (connection.client_name, connection.published, connection.delivered, connection.unacked) == (
        "billing",
        5,
        3,
        2,
    )
    (consumer,) = node.call(ListConsumers("ORD*"))
    assert (consumer.connection, consumer.prefetch, consumer.unacked) == (connection.id, 2, 2)
    assert consumer.paused == "the prefetch limit is reached, with 2 unacked"
    assert node.call(ListConsumers("OTHER")) == []
    node.connect()
    client.close()
    totals = {family.name: sum(sample.value for sample in family.samples) for family in node.registry.get_metrics()}
    assert (totals["qmgr_client_connections"], totals["qmgr_client_connections_opened"]) == (1, 2)
    assert (totals["qmgr_amqp_published"], totals["qmgr_amqp_unacked_messages"]) == (5, 0)


def test_connection_does_not_retain_its_deleted_queues(client):
    for _ in range(70):
        client.consume(client.call(DeclareQueue(exclusive=True, auto_delete=True)).name).consumer.cancel()
    assert len(client.session._context.session.queues) < 64
