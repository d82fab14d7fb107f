"""A route may change between a publish and the moment at which its message is stored."""

import pytest

from qmgr.api.objects import Bind, DeclareExchange, DeclareQueue, DeleteQueue, ExchangeType, Unbind
from qmgr.api.tokens import Scope
from qmgr.codecs.metadata import ParsedMessage
from qmgr.errors import Forbidden
from qmgr.protocols.amqp.interfaces import PublishStatus
from tests.harness.gateway import list_bodies


@pytest.mark.parametrize("case", ["binding remains", "binding is deleted", "another binding has the same target"])
def test_commit_is_refused_if_a_binding_has_lost_its_right(node, client, case):
    till = node.connect(node.create_token(Scope.SYSTEM, system="till", put=("ORDERS",), declare=("app",)))
    till.call(DeclareExchange("app", ExchangeType("direct")))
    till.call(Bind("app", "ALIAS", "till", {}))
    client.call(Bind("app", "ALIAS", "operator", {}))
    transaction = till.session.begin_transaction()
    assert transaction.publish_message("app", "till", ParsedMessage(b"1", {}))
    if case == "binding is deleted":
        till.call(Unbind("app", "ALIAS", "till"))
    elif case == "another binding has the same target":
        assert transaction.publish_message("app", "operator", ParsedMessage(b"2", {}))
    node.reload(node.config_text.replace('target = "ORDERS"', 'target = "OTHER"'))
    with pytest.raises(Forbidden):
        till.commit(transaction)
    assert list_bodies(node, "OTHER") == []


@pytest.mark.parametrize("exchange", ["", "amq.direct"])
def test_publish_whose_only_queue_is_deleted_after_routing_is_recorded_as_dropped(node, client, exchange):
    other_client = node.connect()
    client.call(DeclareQueue("temporary"))
    client.call(Bind("amq.direct", "temporary", "temporary", {}))
    client.publish("temporary", b"1", exchange=exchange)
    other_client.session.call_handler(DeleteQueue("temporary"), lambda result: None)
    node.run_until_idle()
    assert client.results == [(b"1", PublishStatus.UNROUTABLE)]
    assert node.broker.objects.catalog.exchanges[exchange].dropped_publishes.total_count == 1
