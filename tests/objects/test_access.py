"""What a system's token may do with declared objects."""

import pytest

from qmgr.api.address import Address
from qmgr.api.objects import (
    Bind,
    DeclareExchange,
    DeclareQueue,
    DeleteExchange,
    DeleteQueue,
    PurgeQueue,
    RemoveBindings,
    Subscribe,
    Unbind,
)
from qmgr.errors import Forbidden
from tests.objects.node import CONFIG_TEXT


def may_get(node, client, queue):
    return node.broker.objects.access.may_get(client.session.token, Address(queue, "HQ"))


def test_token_can_use_only_the_names_that_match_its_patterns(node, client):
    client.declare_queue("theirs")
    client.declare_exchange("theirs")
    client.bind("theirs", "theirs")
    limited_client = node.connect("limited", declare=("app.*",))
    limited_client.declare_queue("app.q")
    limited_client.declare_exchange("app.e")
    client.bind("app.e", "theirs", "key")
    client.bind("app.e", "theirs", to_exchange=True)
    objects_before = node.list_objects()
    for request in [
        DeclareQueue("other"),
        DeclareQueue("theirs"),
        DeclareQueue("theirs", passive=True),
        DeclareQueue("app.r", arguments={"x-dead-letter-exchange": "theirs"}),
        DeclareQueue("app.r", arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "theirs"}),
        DeclareQueue("app.r", arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "PRIVATE"}),
        DeleteQueue("theirs"),
        PurgeQueue("theirs"),
        DeclareExchange("other"),
        DeclareExchange("theirs", passive=True),
        DeclareExchange("app.f", arguments={"alternate-exchange": "theirs"}),
        DeleteExchange("theirs"),
        Bind("theirs", "app.q"),
        Bind("amq.fanout", "app.q"),
        Bind("app.e", "theirs"),
        Bind("app.e", "theirs", to_exchange=True),
        Unbind("theirs", "theirs"),
        Unbind("app.e", "theirs", "key"),
        Unbind("app.e", "theirs", to_exchange=True),
        Subscribe("theirs"),
        Subscribe("other.topic"),
    ]:
        with pytest.raises(Forbidden, match="The token limited"):
            limited_client.call(request)
    assert node.list_objects() == objects_before
    for exchange, routing_key in ("", "theirs"), ("theirs", ""), ("amq.direct", "app.q"), ("amq.topic", "other"):
        with pytest.raises(Forbidden):
            limited_client.publish_to(exchange, routing_key, b"x")
    assert (may_get(node, limited_client, "app.q"), may_get(node, limited_client, "theirs")) == (True, False)


def test_pattern_gives_no_access_to_a_queue_of_the_network_file(node, client):
    for name in "PRIVATE", "crm", "crm.OUTBOX", "DEAD", "TO_SHOP", "PRIVATE@HQ":
        for request in DeclareQueue(name), Bind("amq.fanout", name), DeleteQueue(name):
            with pytest.raises(Forbidden):
                client.call(request)
        with pytest.raises(Forbidden):
            client.publish_to("", name, b"x")
        assert not may_get(node, client, name)
    with pytest.raises(Forbidden):
        client.call(PurgeQueue("PRIVATE"))
    with pytest.raises(Forbidden):
        node.operator.bind("amq.fanout", "QMGR.RECEIPTS")


def test_right_to_a_topic_does_not_cover_a_wildcard(node):
    client = node.connect(declare=("*.news",))
    client.call(Subscribe("shop.news"))
    for topic in "#.news", "*.news":
        with pytest.raises(Forbidden):
            client.call(Subscribe(topic))


def test_any_token_may_put_to_a_generated_queue_but_only_its_own_may_read(node):
    requester, replier = node.connect("requester", declare=()), node.connect("replier", "crm", declare=())
    with pytest.raises(Forbidden, match="must be exclusive"):
        requester.declare_queue()
    name = requester.declare_queue(exclusive=True)
    replier.publish_to("", name, b"reply")
    assert (may_get(node, requester, name), may_get(node, replier, name)) == (True, False)
    assert requester.drain_bodies(name) == [b"reply"]


def test_binding_is_authorized_again_when_its_alias_changes(node):
    client = node.connect(put=("PRICES@SHOP",))
    client.bind("amq.fanout", "TO_SHOP")
    client.publish_to("amq.fanout", "", b"allowed")
    node.reconfigure(CONFIG_TEXT.replace("PRICES@SHOP", "PRIVATE"))
    with pytest.raises(Forbidden, match=r"binding from amq\.fanout to TO_SHOP cannot be used"):
        client.publish_to("amq.fanout", "", b"forbidden")
    assert node.operator.drain_bodies("PRIVATE") == []
    assert any("qmgr binding delete amq.fanout TO_SHOP --routing-key ''" in text for text in node.list_problems())
    assert node.operator.call(RemoveBindings("amq.fanout", "TO_SHOP")) == 1
    assert not any("binding" in text for text in node.list_problems())


def test_binding_of_a_revoked_token_needs_the_publishers_right_or_another_bind(node, client):
    node.connect("setup", put=("ORDERS@HQ",)).bind("amq.fanout", "ORDERS")
    client.publish_to("amq.fanout", "", b"1")
    node.revoke_token("setup")
    with pytest.raises(Forbidden, match="setup, which declared it, has been revoked"):
        client.publish_to("amq.fanout", "", b"rejected")
    successor = node.connect("successor", put=("ORDERS@HQ",))
    successor.publish_to("amq.fanout", "", b"2")
    successor.bind("amq.fanout", "ORDERS")
    client.publish_to("amq.fanout", "", b"3")
    assert node.operator.drain_bodies("ORDERS") == [b"1", b"2", b"3"]
    assert [(binding.token, binding.problem) for binding in node.list_objects().bindings] == [("successor", None)]


def test_queue_that_is_bound_to_a_class_is_closed_to_other_systems(node, client):
    other_client = node.connect("web", "web")
    client.declare_queue("sales", durable=True)
    assert may_get(node, other_client, "sales")
    client.bind("sale", "sales")
    node.restart()
    assert (may_get(node, client, "sales"), may_get(node, other_client, "sales")) == (True, False)
    for request in Bind("note", "sales"), DeleteQueue("sales"):
        with pytest.raises(Forbidden):
            other_client.call(request)
