"""The transactions of an AMQP session apply everything or nothing."""

import pytest

from qmgr.api.connections import ListConnections
from qmgr.api.limits import MAX_BATCHED
from qmgr.api.tokens import Scope
from qmgr.codecs.metadata import ParsedMessage
from qmgr.errors import BadRequest, Forbidden, QueueFull, QuotaExceeded, TooLarge
from qmgr.protocols.amqp import transaction as transaction_module
from qmgr.protocols.amqp.interfaces import Outcome
from qmgr.protocols.amqp.limits import Resource
from qmgr.protocols.amqp.prefetch import PrefetchLimit
from tests.harness.gateway import create_bodies, list_bodies


def begin_transaction(client, queue, *bodies):
    transaction = client.session.begin_transaction()
    for body in bodies:
        assert transaction.publish_message("", queue, ParsedMessage(body, {}))
    return transaction


def assert_no_transaction_resources(node):
    assert node.registry.quotas[Resource.TRANSACTIONS].total == node.registry.quotas[Resource.BUFFERED_BYTES].total == 0


def test_commit_applies_publishes_and_settlements_together(node, client):
    client.publish("ORDERS", *create_bodies(3))
    sink = client.consume("ORDERS", prefetch_limits=[PrefetchLimit(2)])
    transaction = begin_transaction(client, "OTHER", b"a", b"b")
    assert not transaction.publish_message("", "MISSING", ParsedMessage(b"c", {}))
    for message in sink.messages:
        transaction.settle_messages([message], Outcome.ACCEPT)
    transaction.settle_messages(sink.messages, Outcome.REQUEUE)
    node.run_until_idle()
    assert (len(sink.bodies), list_bodies(node, "OTHER")) == (2, [])
    client.commit(transaction)
    assert sink.bodies == create_bodies(3)
    assert_no_transaction_resources(node)
    node.restart()
    assert (list_bodies(node, "ORDERS"), list_bodies(node, "OTHER")) == ([b"2"], [b"a", b"b"])


@pytest.mark.parametrize("ending", ["rejected commit", "rollback", "lost connection"])
def test_transaction_that_does_not_commit_changes_nothing(node, client, ending):
    client.publish("ORDERS", b"input")
    messages = client.consume("ORDERS").messages
    transaction = begin_transaction(client, "SMALL", *create_bodies(4))
    transaction.publish_message("", "OTHER", ParsedMessage(bytes(MAX_BATCHED + 1), {}))
    transaction.settle_messages(messages, Outcome.ACCEPT)
    if ending == "rejected commit":
        with pytest.raises(QueueFull):
            client.commit(transaction)
    elif ending == "rollback":
        transaction.roll_back()
    assert [info.unacked for info in node.call(ListConnections())] == [1]
    client.close(is_clean=False)
    assert_no_transaction_resources(node)
    assert [list_bodies(node, queue) for queue in ("ORDERS", "SMALL", "OTHER")] == [[b"input"], [], []]


def test_large_transaction_keeps_its_order_and_is_invisible_until_its_last_step(node, client):
    bodies = [bytes([number]) * (MAX_BATCHED + 1 if number % 10 == 5 else 100_000) for number in range(40)]
    sink, results = node.connect().consume("ORDERS"), []
    begin_transaction(client, "ORDERS", *bodies).commit(results.append)
    iteration_count = 0
    while client.session.is_waiting:
        assert sink.bodies == []
        node.broker.run_iteration()
        iteration_count += 1
    node.run_until_idle()
    assert iteration_count > 1 and results == [None] and sink.bodies == bodies


def test_connection_closed_during_the_uploads_commits_nothing(node, client):
    results = []
    begin_transaction(client, "ORDERS", b"small", *[bytes(MAX_BATCHED + 1)] * 3).commit(results.append)
    node.broker.run_iteration()
    client.close()
    assert (results, list_bodies(node, "ORDERS")) == ([], [])


def test_commit_follows_earlier_publishes(node, client):
    transaction = begin_transaction(client, "ORDERS", b"second")
    client.publish("ORDERS", b"first")
    client.commit(transaction)
    assert list_bodies(node, "ORDERS") == [b"first", b"second"]
    with pytest.raises(BadRequest):
        client.commit(transaction)


def test_commit_after_a_reload_is_authorized_again(node):
    client = node.connect(node.create_token(Scope.SYSTEM, system="till", put=("ORDERS",)))
    transaction = begin_transaction(client, "ALIAS", b"1")
    node.reload(node.config_text.replace('target = "ORDERS"', 'target = "OTHER"'))
    with pytest.raises(Forbidden):
        client.commit(transaction)
    assert list_bodies(node, "OTHER") == []


def test_transaction_is_limited_in_messages_and_bytes(node, client, monkeypatch):
    monkeypatch.setattr(transaction_module, "MAX_TRANSACTION_MESSAGES", 20)
    with pytest.raises(TooLarge, match="Commit more often"):
        begin_transaction(client, "ORDERS", *create_bodies(21))
    node.registry.quotas[Resource.BUFFERED_BYTES].capacity = 65 << 20
    with pytest.raises(QuotaExceeded, match="buffered bytes"):
        begin_transaction(client, "ORDERS", *[bytes(200_000)] * 20)
    other_client = node.connect()
    other_client.commit(begin_transaction(other_client, "ORDERS", b"1"))
    client.close()
    assert_no_transaction_resources(node)
